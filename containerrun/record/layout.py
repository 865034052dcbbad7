"""Names every file in a run directory."""

import os
from functools import cached_property
from pathlib import Path

import msgspec

from containerrun.config.schema import BUILD
from containerrun.config.spelling import to_json
from containerrun.errors import Error
from containerrun.plan.bind import Facts
from containerrun.plan.data.shards import PINNED
from containerrun.plan.model import Plan
from containerrun.plan.paths import CODE
from containerrun.record.formats import decode_plan
from containerrun.trainers.in_rank import channel

PRIVATE = ".containerrun"


class _File:
    """A path under the run directory, made only when asked for: `ps` opens thousands of runs."""

    def __init__(self, *parts: str) -> None:
        self._parts = parts

    def __get__(self, run: "RunDir", _: object) -> Path:
        return run.path.joinpath(*self._parts)


class TaskFolder:
    """One node's share of one stage in one attempt: the supervisor's folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.script, self.spec, self.meta = path / "job.sh", path / "job.json", path / "meta"
        self.journal, self.supervisor_log = path / "journal", path / "supervisor.log"
        self.saves = path / "saves"
        self.lease = path / "lease"
        self.stop = path.parent / "stop"


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path)
        self.id = path.name

    plan_file = _File("plan.json")
    events = _File("events.jsonl")
    private = _File(PRIVATE)
    host_meta = _File("host_launch_meta.txt")
    run_meta = _File("run_meta.txt")
    build_log = _File("build.log")
    build = _File("build")
    code = _File(CODE)
    set_aside = _File("set_aside")
    diverted = _File("diverted")
    code_manifest = _File(PRIVATE, "code.json")
    code_hashes = _File(PRIVATE, "code_hashes.json")
    shards = _File("shards.tsv")
    seen_shards = _File("seen_shards.jsonl")
    git_diff = _File("git.diff")
    git_ignore = _File(".gitignore")
    pinned = _File(PINNED)
    supervisor = _File(PRIVATE, "supervise.sh")
    build_script = _File(PRIVATE, "build.sh")
    python = _File(PRIVATE, "python")
    batch_script = _File(PRIVATE, "job.sbatch")
    slurm_log = _File(PRIVATE, "slurm.log")
    driver_log = _File(PRIVATE, "driver.log")
    activity_log = _File(PRIVATE, "activity.log")
    hook_log = _File(PRIVATE, "hooks.log")
    progress = _File(PRIVATE, "progress.json")
    steps = _File(PRIVATE, "steps.tsv")
    heartbeat = _File(PRIVATE, "heartbeat")
    search_paths = _File(PRIVATE, "search_paths.json")
    stop_request = _File(PRIVATE, "stop")
    closing_lock = _File(PRIVATE, "closing.lock")
    reserve = _File(PRIVATE, "reserve")

    @cached_property
    def plan(self) -> Plan:
        try:
            return decode_plan(self.plan_file.read_bytes(), str(self.path))
        except OSError as error:
            raise Error(f"cannot read {self.plan_file}: {error.strerror}. Is it a run directory?") from None
        except msgspec.DecodeError as error:
            raise Error(f"{self.plan_file} is not a containerrun plan, or is damaged: {error}.") from None

    @property
    def label(self) -> str:
        """Return the name that selects exactly this run."""
        return f"{self.plan.identity}/{self.id}"

    @property
    def working_folder(self) -> str:
        """Return the folder in which the run's commands start, as the host names it."""
        return str(self.code) if self.plan.config.snapshot else self.plan.config.workspace

    @property
    def data_folder(self) -> str:
        """Return the folder that the shards' paths are relative to. A stage makes them in its own working directory."""
        data = self.plan.config.data
        return self.working_folder if data and data.after else self.plan.config.workspace

    def last_written(self) -> float:
        """Return the time at which the driver or a rank last wrote."""
        logs = [*self.path.glob("rank*.log"), *self.path.glob("stages/*/rank*.log")]
        return max(
            path.stat().st_mtime for path in (self.plan_file, self.events, self.heartbeat, *logs) if path.exists()
        )

    def stage_folder(self, stage: str) -> Path:
        return self.path / "stages" / stage if self.plan.pipeline and stage != BUILD else self.path

    def rank_log(self, stage: str, rank: int) -> Path:
        return self.build_log if stage == BUILD else self.stage_folder(stage) / f"rank{rank}.log"

    def reports(self, attempt: int, stage: str, rank: int) -> Path:
        """Name the file in which a rank's hooks report."""
        return self.private / f"attempt{attempt}" / stage / channel.file_name(rank)

    def logged_ranks(self, stage: str) -> list[int]:
        logs = [] if stage == BUILD else self.stage_folder(stage).glob("rank*.log")
        names = (path.stem.removeprefix("rank") for path in logs)
        return sorted(int(name) for name in names if name.isdecimal())

    def val_losses(self, stage: str) -> Path:
        return self.private / f"val_losses.{stage}"

    def metrics(self, stage: str, attempt: int, rank: int) -> Path:
        """Name the file that sums up what has been read of that attempt's part of the rank's log."""
        return self.private / f"metrics.{stage}.attempt{attempt}.rank{rank}.json"

    def refusal(self, stage: str) -> Path:
        """Name the file in which a rank says that it was about to change another's checkpoint."""
        return self.private / f"refusal.{stage}"

    def command_file(self, stage: str, rank: int) -> Path:
        return self.stage_folder(stage) / f"command_rank{rank}.txt"

    def packages(self, stage: str, attempt: int | None = None) -> Path:
        """Name the list of packages. An attempt whose list differs from the first has its own."""
        return self.stage_folder(stage) / (f"packages_attempt{attempt}.txt" if attempt else "packages.txt")

    def failure_lines(self, attempt: int) -> Path:
        return self.private / f"failure_lines{attempt}.json"

    def attempt_diff(self, attempt: int) -> Path:
        return self.path / f"git_attempt{attempt}.diff"

    def earlier(self, number: int) -> Path:
        """Name the folder that keeps what a resume with changes replaced."""
        return self.private / f"before_change{number}"

    def launcher_log(self, stage: str, node: int) -> Path:
        return self.stage_folder(stage) / f"launcher_node{node}.log"

    def gpu_metrics(self, node: int) -> Path:
        return self.path / ("gpu_metrics.csv" if node == self.plan.nodes[0] else f"gpu_metrics_node{node}.csv")

    def gpu_notices(self, attempt: int, node: int) -> Path:
        return self.private / f"attempt{attempt}" / f".gpus{node}.jsonl"

    def task(self, attempt: int, stage: str, node: int) -> TaskFolder:
        return TaskFolder(self.private / f"attempt{attempt}" / stage / f"node{node}")

    def facts(self, attempt: int, stage: str) -> Facts:
        """Return the values of the placeholders that depend on the run directory."""
        sync_dir = self.private / f"attempt{attempt}" / stage / "sync"
        return Facts(self.id, str(self.path), str(self.build), str(sync_dir), attempt)


def write_plan(run: RunDir, plan: Plan) -> None:
    write_whole(run.plan_file, msgspec.json.format(to_json(plan)) + b"\n")
    del run.plan  # from here on, the plan is the one that any reader gets


def write_whole(path: Path, data: str | bytes) -> None:
    """Write so that a reader sees the old content or the new, never a part."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(os.fsencode(data))
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def text_of(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def example_run_dir(plan: Plan) -> RunDir:
    """Make up a run directory for checks, with a path at least as long as the real one will be."""
    return RunDir(Path(plan.config.run_root, "00000000_000000_00" + (f"_{plan.tag}" if plan.tag else "")))
