"""Sets up scripts/ranks.sh, which starts a node's ranks in torchrun's place wherever its options allow that."""

from shlex import join

from containerrun.config.words import shell_words
from containerrun.nodes.scripts import script_text
from containerrun.plan.bind import Binding, Process

_SCRIPT = script_text("ranks.sh")


def launcher_process(
    binding: Binding, node: int, launcher: Process, supervise: list[str], job: str
) -> tuple[Process, str]:
    """Return the process that starts the node's ranks, and the text that job.sh needs for it."""
    whole = [*launcher.argv, *supervise, "worker", job]
    if not (variables := binding.torchrun_variables(node)):
        return launcher._replace(argv=whole), ""
    start = len(binding.with_prelude(["torchrun"])) - 1
    lines = [
        _SCRIPT,
        f"cr_has_prelude={'1' if start else ''}",
        f"cr_torchrun() {{ exec {shell_words(whole[start:])}; }}",
        f"cr_torchrun_variables() {{ export {join(f'{name}={value}' for name, value in variables.items())}; }}",
    ]
    return launcher._replace(argv=[*whole[:start], *supervise, "ranks", job]), "\n".join([*lines, ""])
