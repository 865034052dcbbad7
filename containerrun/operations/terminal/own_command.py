"""Puts the user's own command under a run's environment, for `shell`, `debug` and `exec`."""

import os
from collections.abc import Callable
from shlex import quote

from containerrun.config.placeholders import Late
from containerrun.config.words import exec_line, shell_words
from containerrun.errors import Findings
from containerrun.gpu.cards import Gpu
from containerrun.nodes.python_choice import python_lines
from containerrun.nodes.task_files import rank_environment, ranks_secrets
from containerrun.plan.bind import BASH, Binding
from containerrun.plan.model import Plan
from containerrun.plan.secrets import load_secrets, unknown_variables
from containerrun.secrets.references import Secrets, labels_in, shell_word

Say = Callable[[str], None]
_ANY_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]


def command_argv(
    binding: Binding,
    node: int,
    gpus: list[Gpu],
    command: tuple[str, ...],
    place: dict[str, str] | None = None,
    *,
    has_prelude: bool = False,
) -> list[str]:
    """Wrap the command in the node's environment. Without a `place` it is no rank, and cannot pass for one."""
    env, defaults = rank_environment(binding, gpus)
    env |= place or {}
    first = (binding.plan.ranks_of(binding.stage, node) or [0])[0]
    env |= binding.environment(binding.scope(rank=first, local_rank=0, node_rank=node), node)
    exports = [f"export {name}={shell_word(value)}" for name, value in env.items() if not isinstance(value, Late)]
    own_shell = not (binding.stage.runtime_kind.is_container or binding.plan.is_remote) and os.environ.get("SHELL")
    words = list(command) or ([own_shell] if own_shell else _ANY_SHELL)
    words = words if has_prelude else binding.with_prelude(words)
    lines = [f"cd {quote(binding.view.workspace)} || exit", *defaults, *exports, *python_lines(binding)]
    if labels_in(words):
        lines, words = [*lines, f"set -- {shell_words(words)}"], []
    if binding.stage.prelude.strip():
        lines.append(f'command -v bash >/dev/null || {{ shift {len(BASH)}; set -- sh -ec "$@"; }}')
    return ["sh", "-c", "\n".join([*lines, exec_line(words)]), "containerrun", *words]


def checked_secrets(plan: Plan, warn: Say) -> Secrets:
    findings = Findings()
    secrets = load_secrets(plan, findings)
    secrets = Secrets(dict.fromkeys(unknown_variables(plan, secrets, findings), "") | secrets)
    findings.refuse()
    for warning in findings.warnings:
        warn(warning)
    return ranks_secrets(plan.config, secrets)
