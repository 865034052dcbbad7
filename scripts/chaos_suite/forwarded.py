"""The places to which commands are forwarded: another host by `--on`, and Kubernetes from outside."""

import atexit
import hashlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from support import Host, Project, processes
from support.kubernetes import PYTHON_IMAGE, Cluster, Namespace

from chaos_suite import story, victims
from chaos_suite.cases import Case, fault, place
from chaos_suite.ledger import Ledger
from chaos_suite.rig import Rig
from chaos_suite.trial import NAME, Blow, Trial, run_key
from chaos_suite.victims import Process

_ON_FAULTS = ("none", "crash", "rank", "supervisor", "driver", "cli", "down", "interrupt", "second-up", "connection")
_IDLE_S = 15


class _Forwarded(Trial):
    def afterwards(self) -> None:
        """Fetch the newest run's model, which must be one that it has saved whole, and its last if it succeeded."""
        if not (run_dirs := self.run_dirs()):
            return
        lines, target = self.ledger.lines(run=run_key(run_dirs[-1])), self.project.root / "fetched"
        result = self.run("fetch", NAME, "--to", target)
        got = {hashlib.sha256(path.read_bytes()).hexdigest() for path in target.rglob("*") if path.is_file()}
        saved, attempts = story.of_kind(lines, "saved"), [*story.attempts(lines).values()]
        is_named = self.setup.habits.out != "absolute" or "checkpoint_glob" in self.setup.keys
        if saved and story.is_done(attempts[-1]) and (is_named or not result.code):
            self.require("checkpoints", saved[-1].hash in got, f"`fetch` did not bring the last save: {result!r}")
        elif result.code == 0 and self.setup.habits.form != "ckpt":
            whole = {line.hash for line in story.of_kind(lines, "saved", "written")}
            self.require("checkpoints", got & whole, f"`fetch` brought no whole save of the run: {result!r}")
        self.facts.update(["fetched"] * bool(got))


@place("on", 2.2, faults=_ON_FAULTS, programs=("python", "sh"))
class FromALaptop(_Forwarded):
    """The bed's login host is the laptop, and node1 the machine with the cards."""

    def make_project(self) -> Project:
        self.sent = self.bed.folder / "home/.local/share/containerrun/sent"
        for folder in (self.sent, self.bed.folder / "home/.local/state/containerrun"):
            self.mounts.callback(shutil.rmtree, folder, ignore_errors=True)
        self.has_the_key = self.dice.random() < 0.5
        return Project(self.rig.root, self.bed.host("login"), self.bed)

    def place_keys(self) -> dict[str, Any]:
        keys = super().place_keys() | ({"on": "node1"} if self.has_the_key else {})
        if self.dice.random() < 0.5:
            keys["remote_workspace"] = self.rig.root / "box"
            keys["remote_workspace"].mkdir()
        return keys

    def up_words(self, *flags: str) -> list[str]:
        return super().up_words(*flags, *["--on", "node1"] * (not self.has_the_key))

    def run_roots(self) -> list[Path]:
        below = f"*{self.project.dir}/log_{NAME}_runs"
        return [self.rig.root / f"box/log_{NAME}_runs", *self.sent.glob(below)]

    def folders(self) -> list[Path]:
        return [*super().folders(), self.bed.folder / "home/.local"]

    def status_of(self, run_dir: Path) -> dict[str, Any]:
        return self.run("status", f"{NAME}/{run_dir.name}", "--json").json()

    def leftovers(self, away: list[str] | None = None) -> list[str]:
        return super().leftovers(away) or [f"process: {command}" for command in self.project.processes().values()]


@fault("connection", 8, ("loading", "training", "saving", "ending"), ("on",), comes_second=("in-retry", "in-resume"))
def connection(trial: Trial) -> None:
    """The laptop's ssh dies, which harms no run, and after which `up` goes on watching."""
    for pid, command in processes.carrying([f"TEST_PROJECT={trial.project.root}"]).items():
        if command.startswith("ssh ") and trial.lines(kind="start") and (ssh := victims.process(Host(), pid)):
            trial.strike(Blow())
            ssh.send(signal.SIGKILL)


class _SharedCluster:
    """One for the whole pass. It goes down once no case has used it for a while, as even an idle one takes CPU."""

    def __init__(self) -> None:
        self._cluster = Cluster(Path(os.environ.get("KBED_DIR") or f"/tmp/kbed-chaos-{os.getpid()}").resolve())
        self._lock, self._timer = threading.Lock(), threading.Timer(0, self._stop)
        atexit.register(self._stop)

    def _stop(self) -> None:
        with self._lock:
            self._cluster.stop()

    @contextmanager
    def namespace(self) -> Iterator[Namespace]:
        self._timer.cancel()
        try:
            with self._lock:
                self._cluster.start()
            with closing(Namespace(self._cluster)) as namespace:
                yield namespace
        finally:
            self._timer = threading.Timer(_IDLE_S, self._stop)
            self._timer.daemon = True
            self._timer.start()


_CLUSTER = _SharedCluster()


@place("kubernetes", 0.7, nodes=2, faults=("crash", "rank", "down", "drain"), programs=("python", "sh"))
class OnKubernetes(_Forwarded):
    """The user's machine has the bed's kubectl, and does not mount the volume."""

    takes_turns = True
    ledger_for_ranks = Path("/shared/ledger")

    def __init__(self, case: Case, rig: Rig) -> None:
        super().__init__(case, rig)
        self.ledger = Ledger(self.kube.volume / "ledger")
        habits = self.setup.habits
        habits.out = "relative" if habits.out == "absolute" else habits.out  # the store is not on the volume
        habits.pause = min(habits.pause, 3)

    def make_project(self) -> Project:
        self.kube = self.mounts.enter_context(_CLUSTER.namespace())
        project, folder = Project(self.rig.root, Host()), self.kube.cluster.folder
        (project.bin / "kubectl").symlink_to((folder / "bin/kubectl").resolve(strict=True))
        project.env["KUBECONFIG"] = str(folder / "alice.conf")
        return project

    def place_keys(self) -> dict[str, Any]:
        return {"image": PYTHON_IMAGE, "nodes": len(self.nodes), "kubernetes": self.kube.table}

    def run_roots(self) -> list[Path]:
        return list(
            self.kube.volume.glob(f"containerrun-*/.local/share/containerrun/sent/*{self.project.dir}/log_{NAME}_runs")
        )

    def folders(self) -> list[Path]:
        return [*super().folders(), self.kube.volume]

    def status_of(self, run_dir: Path) -> dict[str, Any]:
        return self.run("status", f"{NAME}/{run_dir.name}", "--json").json()

    def processes(self, node: Host) -> list[Process]:
        """Those of both of the cluster's nodes, since a pod may be on either."""
        nodes = (Host(name, state_dir=self.kube.cluster.folder / name) for name in ("node1", "node2"))
        return [one for node in nodes for one in victims.processes(node)]

    def leftovers(self, away: list[str] | None = None) -> list[str]:
        pods = (pod for pod in self.kube.pods() if pod["status"]["phase"] not in ("Succeeded", "Failed"))
        return [f"pod {pod['metadata']['name']}, {pod['status']['phase']}" for pod in pods]

    def afterwards(self) -> None:
        super().afterwards()
        self.run("down", NAME)
        left = [name for name in self.kube.objects() if name != "configmap/kube-root-ca.crt"]
        self.require("nothing-left", not left, f"after `down`, the namespace has {left}")


@fault("drain", 12, ("training", "saving"), ("kubernetes",))
def drain(trial: OnKubernetes) -> None:
    """The run goes on in new pods, and uses no retry."""
    node = trial.dice.choice(trial.kube.pods())["spec"]["nodeName"]
    trial.strike(Blow(lethal=True)).attempts = range(trial.attempt(), trial.attempt() + 1)
    (draining := threading.Thread(target=trial.kube.drain, args=[node])).start()
    trial.watch_for(lambda: any("deletionTimestamp" in pod["metadata"] for pod in trial.kube.pods()))
    trial.pending.append(draining.join)
