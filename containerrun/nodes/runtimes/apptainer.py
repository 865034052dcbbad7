"""Runs tasks in Apptainer containers.

A container gets `--cleanenv`, and with cards `--nv`. Only Slurm's device cgroups hide the other cards from it.
`apptainer` must be on the PATH of `up`, since `prelude` runs inside the container.
"""

import os
from collections.abc import Iterator
from functools import partial
from shlex import join, quote

from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings, Unreachable
from containerrun.machines.base import Machine
from containerrun.nodes.probes import Finding, ask
from containerrun.nodes.runtimes.base import Image, WrappingRuntime, missing_file
from containerrun.nodes.task import Task
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan, digest
from containerrun.plan.paths import Mount
from containerrun.secrets.references import revealed


def _bind(mount: Mount) -> str:
    """Make the flags for one mount. --mount takes CSV, so unlike --bind it can name any path."""
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}", *["ro"] * mount.read_only]
    return ",".join('"' + field.replace('"', '""') + '"' if set(field) & set(',"\n') else field for field in fields)


def _exec_argv(plan: Plan, mounts: list[Mount], image: str, *, gpus: bool, root: bool) -> list[str]:
    """Make the argv up to the command. --no-eval keeps Apptainer from reading arguments and variables as shell."""
    scope = Binding(plan, None, Facts()).scope()
    argv = ["apptainer", "exec", "--cleanenv", "--no-eval", *["--nv"] * gpus, *["--no-privs"] * root]
    argv += [word for mount in mounts for word in ("--mount", _bind(mount))]
    options = [scope.text(word, "apptainer.options") for word in plan.config.apptainer.options]
    return [*argv, "--pwd", mounts[0].target, *options, image]


def _version(machine: Machine) -> str:
    if not machine.has_program("apptainer"):
        raise Error("there is no apptainer on the PATH. Install it, or load its module.")
    return machine.sh("apptainer --version").strip()


class ApptainerRuntime(WrappingRuntime):
    @classmethod
    def describe(cls, binding: Binding, uuids: list[str]) -> list[str]:
        stage = binding.stage
        return _exec_argv(binding.plan, binding.view.mounts, stage.image, gpus=bool(stage.gpus), root=os.getuid() == 0)

    @classmethod
    def discards_writes(cls, plan: Plan) -> bool:
        """Look for the flags that allow writes. Without them the image is read-only, and /tmp is the host's."""
        flags = {"--writable-tmpfs", "--compat", "--contain", "--containall", "-c", "-C"}
        return not flags.isdisjoint(plan.config.apptainer.options)

    @classmethod
    def doctor(cls, machine: Machine, plans: list[Plan], *, has_gpus: bool, no_file: bool) -> Iterator[Finding]:
        if plans:
            yield ask("Apptainer", partial(_version, machine), plans)

    def image_file(self, stage: Stage) -> str:
        """Return the image's file. A name is pulled once to beside the runs, where every node finds it."""
        pulled = os.path.join(self.plan.config.run_root, ".images", f"{digest(stage.image)}.sif")
        return pulled if "://" in stage.image else stage.image

    def check(self, stage: Stage, findings: Findings) -> None:
        if not self.machine.has_program("apptainer"):
            raise Unreachable(
                "runtime: there is no apptainer on the PATH. Install it or load its module, then try again."
            )
        if "://" not in stage.image and not self.find_image(stage):
            findings.add(missing_file(stage.image))

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image | None:
        found = self.machine.sh(f"stat -L -c '%s %Y' {quote(self.image_file(stage))} 2>/dev/null || true").split()
        # Hashing gigabytes at every start would be slow. Its size and time tell when the file has been replaced.
        return Image(stage.image, "-".join(found), None, found[0]) if found else None

    def fetch_image(self, stage: Stage, progress: Progress) -> None:
        if "://" not in stage.image:
            raise Error(missing_file(stage.image))
        progress(f"pulling {stage.image}")
        path = self.image_file(stage)
        partial = f"{path}.{os.urandom(4).hex()}"
        steps = [
            ["mkdir", "-p", os.path.dirname(path)],
            ["apptainer", "pull", partial, stage.image],
            ["mv", "-n", partial, path],  # another run may have pulled it meanwhile, and be using it
        ]
        try:
            tidy = f"trap {quote(join(['rm', '-f', partial]))} EXIT"
            self.machine.sh(f"{tidy}; {' && '.join(map(join, steps))}", timeout=6 * 3600)
        except Error as error:
            said = str(error).splitlines()[-1]
            raise error.reworded(f"image: cannot pull {stage.image}: {said}. Check its name, and your login.") from None

    def wrap(self, task: Task, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        image, root = self.image_file(self.plan.stage(task.stage)), self.machine.user_ids()[0] == 0
        prefix = _exec_argv(self.plan, task.mounts, image, gpus=bool(task.gpus), root=root)
        return revealed(prefix, env) + argv, {f"APPTAINERENV_{name}": value for name, value in env.items()}
