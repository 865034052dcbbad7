"""Runs tasks in enroot containers.

An image is unpacked before it is started, as pyxis does. Started as a file, it would be served by FUSE processes
that end at the SIGCONT and SIGTERM with which Slurm resumes or pre-empts a job, while the ranks still need them.

Each node unpacks an image once, in ENROOT_DATA_PATH, and later runs use that copy. Its entry point is skipped. The
user's home is mounted unless ENROOT_MOUNT_HOME=n is set.
"""

import os
import re
from collections.abc import Iterator
from functools import partial
from shlex import join, quote

from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings, Unreachable
from containerrun.machines.base import Machine
from containerrun.nodes.probes import Finding, ask
from containerrun.nodes.runtimes.base import SEES_ALL_CARDS, Image, WrappingRuntime, missing_file
from containerrun.nodes.task import Task
from containerrun.plan.bind import Binding
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan, digest
from containerrun.plan.paths import Mount

_SETUP = "CONTAINERRUN_SETUP"
# The start script, in the place of the image's entry point.
_RC = f'eval "$(printf %b "${_SETUP}")" || exit; unset {_SETUP}; exec "$@"'
_INFINIBAND = Mount("/dev/infiniband", "/dev/infiniband")
_HOURS = 6 * 3600


def _fstab(mount: Mount) -> str:
    if ":" in mount.source + mount.target:
        raise Error(f"mounts: enroot cannot mount {mount.source} at {mount.target}, as one has a colon. Rename it.")
    paths = [re.sub(r"[ \t\n\\]", lambda found: f"\\{ord(found[0]):03o}", path) for path in mount[:2]]
    return ":".join([*paths, "none", f"x-create=auto,rbind,{'ro' if mount.read_only else 'rw'}"])


def _options(mounts: list[Mount], uuids: list[str]) -> list[str]:
    # Without "void", a CUDA image's own NVIDIA_VISIBLE_DEVICES=all would bring in every card.
    variables = [_SETUP, f"NVIDIA_VISIBLE_DEVICES={','.join(uuids) or 'void'}"]
    variables += ["NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"] * bool(uuids)
    options = [word for variable in variables for word in ("--env", variable)]
    return options + [word for mount in mounts for word in ("--mount", _fstab(mount))]


def _uri(image: str) -> str:
    """Spell an image's name for enroot, which puts # after the registry where Docker puts a slash."""
    return image if "#" in image else re.sub(r"^(docker://(?:[^/]*[.:][^/]*|localhost))/", r"\1#", image)


def _version(machine: Machine) -> str:
    if not machine.has_program("enroot"):
        raise Error("there is no enroot on the PATH. Install it, or load its module.")
    return f"enroot {machine.sh('enroot version').strip()}"


class EnrootRuntime(WrappingRuntime):
    @classmethod
    def describe(cls, binding: Binding, uuids: list[str]) -> list[str]:
        return ["enroot", "start", *_options(binding.view.mounts, uuids), binding.stage.image]

    @classmethod
    def shows_only_its_gpus(cls, plan: Plan) -> bool:
        return True

    @classmethod
    def doctor(cls, machine: Machine, plans: list[Plan], *, has_gpus: bool, no_file: bool) -> Iterator[Finding]:
        if plans:
            yield ask("enroot", partial(_version, machine), plans)

    @property
    def _folder(self) -> str:
        return os.path.join(self.plan.config.run_root, ".images")

    def _file(self, stage: Stage) -> str:
        return os.path.join(self._folder, f"{digest(stage.image)}.sqsh") if "://" in stage.image else stage.image

    def _version_of(self, stage: Stage) -> str:
        """Return the file's size and time, which tell when it has been replaced. Empty if there is no file."""
        return self.machine.sh(f"stat -L -c %s-%Y {quote(self._file(stage))} 2>/dev/null || true").strip()

    def _prefix(self, stage: Stage, version: str) -> str:
        return f"containerrun-{digest(self._file(stage) + version)[:12]}-"

    def _list_whole(self, prefix: str) -> str:
        """Make shell lines that list the whole containers: those with our start script, which are never replaced."""
        is_whole = f'[ ! -s {quote(self._folder)}/"$name" ] || echo "$name"'
        return f"for name in $(enroot list | grep '^{prefix}'); do {is_whole}; done"

    def _container(self, stage: Stage, version: str) -> str:
        prefix = self._prefix(stage, version)
        return next((name for name in self.machine.sh(self._list_whole(prefix)).split() if name.startswith(prefix)), "")

    def check(self, stage: Stage, findings: Findings) -> None:
        if not self.machine.has_program("enroot"):
            raise Unreachable("runtime: there is no enroot on the PATH. Install it or load its module, then try again.")
        if "://" not in stage.image and not self._version_of(stage):
            findings.add(missing_file(stage.image))

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image | None:
        version = pinned_id or self._version_of(stage)
        is_here = version and self._container(stage, version)
        return Image(stage.image, version, None, version.partition("-")[0]) if is_here else None

    def _run(self, script: str, failing: str, fix: str) -> None:
        try:
            self.machine.sh(f"mkdir -p {quote(self._folder)} || exit\n{script}", timeout=_HOURS)
        except Error as error:
            raise error.reworded(f"image: {failing}: {str(error).splitlines()[-1]}. {fix}") from None

    def fetch_image(self, stage: Stage, progress: Progress) -> None:
        file, suffix = self._file(stage), os.urandom(4).hex()
        if not self._version_of(stage):
            if "://" not in stage.image:
                raise Error(missing_file(stage.image))
            progress(f"pulling {stage.image}")
            part = f"{file}.{suffix}"
            steps = [["enroot", "import", "--output", part, _uri(stage.image)], ["mv", "-n", part, file]]
            script = f"trap {quote(join(['rm', '-f', part]))} EXIT; {' </dev/null && '.join(map(join, steps))}"
            self._run(script, f"cannot pull {stage.image}", "Check its name, and your login.")
        progress(f"unpacking {stage.image}")
        prefix = self._prefix(stage, self._version_of(stage))
        name, folder = prefix + suffix, quote(self._folder)
        lines = [
            f'exec 9>>{folder}/"$(uname -n).lock"; flock 9',  # it only saves a second copy, so it may fail
            f'[ -z "$({self._list_whole(prefix)})" ] || exit 0',
            f"enroot create --name {name} {quote(file)} </dev/null && echo {quote(_RC)} >{folder}/{name} && exit",
            f"enroot remove --force {name} >/dev/null 2>&1; exit 1",
        ]
        self._run("\n".join(lines), f"cannot unpack {stage.image}", "Check the file, and room in ENROOT_DATA_PATH.")

    def wrap(self, task: Task, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        stage, uuids = self.plan.stage(task.stage), [gpu.uuid for gpu in task.gpus]
        if not (container := self._container(stage, task.image or self._version_of(stage))):
            raise Error(f"image: {stage.image} is no longer unpacked here, or was replaced. Start or resume the run.")
        # It shows all of /dev, and so every card, unless told not to. To make a /dev of its own it needs the first two.
        devices = self.machine.sh("cd /dev; ls -dL log mqueue infiniband 2>/dev/null; true").split() if uuids else []
        hides = {"log", "mqueue"} <= set(devices)
        mounts = task.mounts + [_INFINIBAND] * (hides and "infiniband" in devices)
        env = env | {SEES_ALL_CARDS: "1"} if uuids and not hides else env
        # enroot passes variables through a file of lines, which loses line breaks and outer quotes.
        setup = [join(["cd", task.mounts[0].target]), *(f"export {name}={quote(value)}" for name, value in env.items())]
        outer = {_SETUP: "".join(f"\\0{byte:03o}" for byte in os.fsencode(" && ".join(setup)))}
        # Its hook believes the host's variable first. A login shell would replace the image's PATH.
        outer |= {"NVIDIA_VISIBLE_DEVICES": ",".join(uuids) or "void", "ENROOT_LOGIN_SHELL": "n"}
        outer |= {"ENROOT_UNSHARE_PID": "n", "ENROOT_MOUNT_HOME": os.environ.get("ENROOT_MOUNT_HOME", "y")}
        outer |= {"ENROOT_RESTRICT_DEV": "y"} if hides else {}
        start = ["enroot", "start", "--rc", os.path.join(self._folder, container)]
        return [*start, *_options(mounts, uuids), container, *argv], outer
