"""One case while it runs: its workspace, its moments, and a look at it that does not go through containerrun."""

import copy
import json
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from support import Host, Project, Result, Running
from support.mounts import FileServer, whole_seconds

from chaos_suite import trainer, victims
from chaos_suite.cases import Case
from chaos_suite.rig import Rig
from chaos_suite.trainer import PROGRAM, STEPS, TORCH_SCRIPT, Trainer
from chaos_suite.victims import Process

T = TypeVar("T")
NAME = "job"
PATIENCE_S = 300
_BUILD_S = 0.2
_KEYS_BY_FAULT = {
    "lose-node": {"node_timeout": "10s"},
    "offline": {"node_timeout": "15s"},
}


class Trial:
    def __init__(self, case: Case, rig: Rig, reference: Trainer) -> None:
        self.case, self.rig, self.bed, self.reference = case, rig, rig.bed, reference
        self.dice, self.ranks, self.is_torch = case.dice(), range(reference.ranks), case.trainer == "torch"
        names = ["node1"] if case.place in ("host", "docker") else ["node1", "node2"]
        self.nodes = [self.bed.host(name) for name in names]
        self.project = Project(rig.root, self.nodes[0] if len(names) == 1 else self.bed.host("login"), self.bed)
        # A copy, so that an edit to the checkout disturbs no case. The system's Python also starts faster than most.
        self.project.program = self.bed.public_bin / "containerrun"
        self.run_root = (rig.disk if case.fault == "disk" else self.project.dir) / "runs"
        self.unshared = case.place == "ssh-unshared"
        self.diary: list[str] = []
        self.up: Running
        self.mounts = ExitStack()
        self.file_server: FileServer | None = None
        self.tag = ""
        self._began = time.monotonic()
        self._run_dir: Path | None = None

    def member(self, tag: str) -> "Trial":
        """The same case, with eyes only for one run of its queue or sweep."""
        member = copy.copy(self)
        member.tag, member._run_dir = tag, None
        return member

    def note(self, what: object) -> None:
        self.diary.append(f"[{time.monotonic() - self._began:6.2f} s] {what}")

    # The workspace

    def _trainer_settings(self, program: str) -> dict[str, Any]:
        env = {"DEMO_STEP_MS": str(trainer.STEP_MS)}
        if not self.is_torch:
            # Ranks that meet through files would be hidden from each other by the cache.
            flags = trainer.FLAGS + " -pi tcp" * (self.case.fault == "caching")
            return {
                "launcher": "llmc",
                "command": f"{program} {flags} -i ${{train_pattern}} -j ${{val_pattern}} -o ${{run_dir}}",
                "data": {"train": trainer.TRAIN, "val": trainer.VAL, "total_batch_size": 64},
                "env": env,
            }
        python = self.reference.program
        venv = python.parents[1]
        return {
            "command": f"{python} {program} ${{run_dir}}" + " --ddp" * (self.case.number % 50 == 0),
            "checkpoint_glob": "${run_dir}/step_*.pt",
            "resume_args": "--resume ${checkpoint}",
            "env": env | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0" if len(self.nodes) > 1 else "lo"},
        } | ({"mounts": [f"{venv}:{venv}:ro"]} if self.case.runtime == "docker" else {})

    def settings(self) -> dict[str, Any]:
        case = self.case
        keys = self._trainer_settings(f"${{build_dir}}/{PROGRAM}" if case.builds else f"compiled/{PROGRAM}") | {
            "runtime": case.runtime,
            "requires": ["vocabulary.txt"],
            "gpus": len(self.ranks) // len(self.nodes),
            "run_root": self.run_root,
            "grace": "0.3s",
        }
        if case.runtime == "docker":
            keys["image"] = self.rig.image("python" if self.is_torch else "gcc")
        if case.fault == "hang":
            keys["stall_timeout"] = "40s" if self.is_torch else "20s"
        if case.builds:
            script = f"echo building; sleep {_BUILD_S}; cp compiled/{PROGRAM} ."
            keys["build"] = {"shell": script, "inputs": ["compiled/*"], "outputs": [PROGRAM]}
        if case.place == "slurm":
            keys |= {"nodes": 2, "slurm": {"requeue": False}}
        elif len(self.nodes) > 1:
            keys["hosts"] = [node.name for node in self.nodes]
        return keys | _KEYS_BY_FAULT.get(case.fault, {})

    def _mount_run_root(self) -> None:
        """The hosts get a site's file system, and this process a plain view of it at the same path."""
        if self.case.fault == "whole-seconds":
            mount = self.mounts.enter_context(whole_seconds(self.bed, self.rig.root / "coarse"))
            source = ["--", self.nodes[0].output("findmnt", "-no", "SOURCE", mount).strip()]
        else:
            seconds = 60 if self.case.fault == "caching" else 1
            self.file_server = self.mounts.enter_context(FileServer(self.bed, self.rig.root / "nfs", seconds))
            mount, source = self.file_server.mount, ["--bind", self.file_server.export]
        subprocess.run(["mount", *source, mount], check=True)
        self.mounts.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
        self.run_root = mount / "runs"

    def set_up(self, **keys: Any) -> None:
        project = self.project
        if self.case.fault in ("whole-seconds", "file-server", "caching"):
            self._mount_run_root()
        shutil.copytree(trainer.DEMO / "data", project.dir / "data")
        source = TORCH_SCRIPT if self.is_torch else self.reference.program
        project.write(f"compiled/{PROGRAM}", source.read_bytes()).chmod(0o755)
        project.write("vocabulary.txt")
        project.add_run(NAME, **self.settings() | keys)
        for node in self.nodes if self.unshared else ():
            for folder in {project.dir, self.run_root.parent}:
                self.bed.make_private(node.name, folder)

    # Commands

    def finish(self, command: Running) -> Result:
        result = command.wait(PATIENCE_S)
        self.note(repr(result))
        return result

    def run(self, *words: str | Path, **options: Any) -> Result:
        return self.finish(self.project.start(*words, **options))

    # The files

    def run_dirs(self) -> list[Path]:
        return sorted(path.parent for path in self.run_root.glob(f"[0-9]*{self.tag and f'_{self.tag}*'}/plan.json"))

    def path(self, name: str, node: Host | None = None) -> Path:
        """A file of the first run, or of a member's newest, as `up`'s host has it or as a node does."""
        if self.tag or not (self._run_dir and self._run_dir.exists()):
            found = self.run_dirs()
            self._run_dir = found[-1 if self.tag else 0] if found else None
        path = (self._run_dir or self.run_root / "none") / name
        # A look through a node's own mount would fill its cache of missing names.
        return node.path(path) if node and self.unshared else path

    def read(self, name: str, node: Host | None = None) -> str:
        with suppress(FileNotFoundError):
            return self.path(name, node).read_text(errors="replace")
        return ""

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        found = []
        for line in self.read("events.jsonl").splitlines():
            with suppress(ValueError):  # a full disk tears lines
                found.append(json.loads(line))
        return [event for event in found if event["event"] in kinds]

    def node_of(self, rank: int) -> int:
        return rank * len(self.nodes) // len(self.ranks)

    def printed(self, rank: int) -> str:
        """A rank's log where the rank writes it."""
        return self.read(f"rank{rank}.log", self.nodes[self.node_of(rank)])

    # The processes

    def _mine(self, node: int, wanted: Callable[[list[str]], bool]) -> list[Process]:
        found = [one for one in victims.processes(self.nodes[node]) if wanted(one.argv)]
        plan = self.read("plan.json") if found else ""
        return [one for one in found if plan and one.has(f"CONTAINERRUN_RUN={json.loads(plan)['uid']}")]

    def rank(self, rank: int) -> Process | None:
        def is_trainer(argv: list[str]) -> bool:
            if self.is_torch:
                return argv[0].endswith("python") and argv[1].endswith(PROGRAM)
            return argv[0].endswith(PROGRAM)

        return next((one for one in self._mine(self.node_of(rank), is_trainer) if one.has(f"RANK={rank}")), None)

    def compiler(self) -> Process | None:
        return next(iter(self._mine(0, lambda argv: argv == ["sleep", str(_BUILD_S)])), None)

    def supervisor(self, node: int) -> list[Process]:
        """Its first process, and then its subshells."""
        found = self._mine(node, lambda argv: len(argv) > 2 and argv[1].endswith("supervise.sh"))
        return sorted(found, key=lambda one: one.parent in {other.pid for other in found})

    def has_slurm_steps(self) -> bool:
        return any(one.argv[0].startswith("slurmstepd") for node in self.nodes for one in victims.processes(node))

    def driver(self) -> Process | None:
        return self._named_by("driver")

    def waiter(self) -> Process | None:
        return self._named_by("queued")

    def _named_by(self, kind: str) -> Process | None:
        for named in [event["process"] for event in self.events(kind) if event.get("process")][-1:]:
            found = victims.process(self.bed.host(named["host"]), named["pid"])
            return found if found and found.start == named["start"] else None
        return None

    # The moments

    def watch_for(self, find: Callable[[], T], seconds: float = PATIENCE_S, during: Running | None = None) -> T | None:
        """The first thing found; None once the time is up, or `up` (or another command) has ended."""
        began, spent = time.monotonic(), time.thread_time()
        while not (found := find()):
            waited, cost = time.monotonic() - began, time.thread_time() - spent
            if (during or self.up).done or waited >= seconds:
                return None
            # Dear looks and long waits are repeated less often, or looking would cost as much as the runs.
            time.sleep(min(seconds - waited, 0.1, max(0.01, 20 * cost, waited / 40)))
            spent = time.thread_time()
        return found

    def start(self) -> None:
        """Start an attached `up`, and return at the case's moment."""
        case, began = self.case, time.monotonic()
        self.up = self.project.start("up", NAME)
        if case.moment == "start-up":
            self.watch_for(self.run_root.exists, case.fraction * self.rig.start_up_s.get(case.place, 0.3))
        elif self.watch_for(self.run_root.exists):
            self.rig.start_up_s[case.place] = time.monotonic() - began
            self.await_moment(case.moment, case.fraction)
        self.note(f"the moment has come: {case.moment}")

    def await_moment(self, moment: str, fraction: float) -> None:
        # Each is counted from something that the run does, so it is the same moment on a slow machine.
        if moment in ("training", "teardown"):
            self.watch_for(lambda: "step " in self.printed(0))
        if moment == "launch" and self.is_torch and fraction > 0.7:  # while torch loads
            self.watch_for(lambda: self.printed(0))
            self.watch_for(lambda: "step " in self.printed(0), (fraction - 0.7) * 20)
        elif moment == "launch":
            self.watch_for(lambda: self.printed(0), fraction**2 * (2 if self.case.place == "slurm" else 0.4))
        elif moment == "build":
            self.watch_for(lambda: self.read("build.log", self.nodes[0]))
            time.sleep(fraction * _BUILD_S)
        elif moment == "training":
            step, part = divmod(fraction * (STEPS - 3), 1)
            self.watch_for(lambda: f"step {int(step) + 1:4}/" in self.printed(0))
            time.sleep(part * trainer.STEP_MS / 1000)
        else:
            self.watch_for(lambda: f"step {STEPS - 1:4}/" in self.printed(0))
            time.sleep(fraction**2 * 0.25)
