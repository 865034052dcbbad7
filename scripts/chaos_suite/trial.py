"""One case while it runs: its commands, what its user meant, and a look at it that does not go through containerrun."""

import copy
import hashlib
import json
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from support import Host, Project, Result, Running
from support.mounts import FileServer

from chaos_suite import leftovers, victims, workspace
from chaos_suite.cases import PLACES, Case
from chaos_suite.drawing import draw_setup
from chaos_suite.ledger import Ledger, Line
from chaos_suite.rig import Rig
from chaos_suite.victims import Process
from chaos_suite.workspace import NAME

T = TypeVar("T")
PATIENCE_S = 240

Ending = dict[str, Any]
"""What `status --json` and its `failure` must hold. `none` is the state where there is no run, with `up`'s `code`."""


@dataclass
class Blow:
    """What a fault makes true. Without one, a run must do all that its trainer would do alone."""

    endings: list[Ending] = field(default_factory=list)
    """Other than a success, which only the ledger can make true."""
    lethal: bool = False
    """It may end the attempt."""
    killed: int | None = None
    """The attempt of which it has certainly killed a rank."""
    cuts_saves: bool = False
    """A save that is under way may be cut short through no fault of containerrun's."""
    spoils_logs: bool = False
    away: list[str] = field(default_factory=list)
    """Nodes that nothing can reach or tidy until the fault is mended."""
    mend: Callable[[], object] = lambda: None
    tag: str = ""
    attempts: range = range(0)
    spared: frozenset[str] = frozenset()
    """The runs that had ended before it."""


class Intent(NamedTuple):
    code: str
    values: dict[str, set[str]]


def run_key(run_dir: Path) -> str:
    """The run's name in the ledger."""
    return f"{json.loads((run_dir / 'plan.json').read_text())['name']}/{run_dir.name}"


class Trial:
    """A case on one node. Other places override the first group of methods."""

    unshared = False
    takes_turns = False
    """The place is one for all jobs, so one job has its cases, in a row."""
    file_server: FileServer | None = None

    def __init__(self, case: Case, rig: Rig) -> None:
        self.case, self.rig, self.bed, self.dice = case, rig, rig.bed, case.dice()
        self.setup = draw_setup(self.dice, case)
        self.nodes = [self.bed.host(name) for name in self.bed.nodes[: PLACES[case.place].nodes]]
        self.mounts = ExitStack()
        self.project = self.make_project()
        self.project.program = rig.installation.bin / "containerrun"
        self.run_root = self.project.dir / f"log_{NAME}_runs"
        self.store = rig.root / "store"
        """Where absolute outputs go."""
        self.ledger = Ledger(rig.root / "ledger")
        self.up: Running
        self.tag = ""
        self.blows: list[Blow] = []
        self.pending: list[Callable[[], object]] = []
        """Each waits for a command that a fault has started, and checks what it did."""
        self.finished: set[str] = set()
        """The ids of earlier runs, at which no fault is aimed."""
        self.guarded: dict[Path, str] = {}
        """Files that must stay as they are, with their hashes."""
        self.removable: set[str] = set()
        self.origins: dict[str, str] = {}
        """For a run that `continue` has started, the run that it is to go on from."""
        self.intents: dict[str, Intent] = {}
        self.commands: list[Running] = []
        self.violations: list[tuple[str, str]] = []
        self.diary: list[str] = []
        self.facts: set[str] = set()
        """What came to pass, for the table."""
        self._values: dict[str, dict[str, set[str]]] = {}
        self._began = time.monotonic()

    # The place

    def make_project(self) -> Project:
        return Project(self.rig.root, self.nodes[0], self.bed)

    def place_keys(self) -> dict[str, Any]:
        if self.case.runtime != "docker":
            return {"runtime": "host"}
        mounts = [f"{folder}:{folder}" for folder in (self.ledger.folder, self.store)]
        mounts += [f"{venv}:{venv}:ro" for venv in workspace.environments(self)]
        return {"image": self.rig.image("python"), "mounts": mounts}

    def prepare(self) -> None:
        """Called once the workspace is written."""

    @property
    def ledger_for_ranks(self) -> Path:
        return self.ledger.folder

    def run_roots(self) -> list[Path]:
        return list(dict.fromkeys([self.run_root, *self.project.dir.glob("log_*_runs")]))

    def folders(self) -> list[Path]:
        """Where checkpoints and secrets are looked for."""
        return [self.rig.root]

    def processes(self, node: Host) -> list[Process]:
        return list(victims.processes(node))

    def leftovers(self, away: list[str] | None = None) -> list[str]:
        return leftovers.on_nodes(self, away or [])

    def status_of(self, run_dir: Path) -> dict[str, Any]:
        """With no state directory and no runs.toml: the run directory is the whole record."""
        return self.run("status", run_dir, "--json", cwd="/", env={"XDG_STATE_HOME": str(self.project.bin)}).json()

    def start(self, *words: str | Path, **options: Any) -> Running:
        self.note(f"$ containerrun {' '.join(map(str, words))}")
        self.commands.append(self.project.start(*words, **options))
        return self.commands[-1]

    def afterwards(self) -> None:
        """Called once the scenario has been played and checked."""

    def close(self) -> None:
        self.mounts.close()

    # Commands

    def set_up(self, **keys: Any) -> None:
        self.setup.keys |= keys
        self.ledger.create()
        workspace.write(self)
        self.prepare()

    def up_words(self, *flags: str) -> list[str]:
        return ["up", NAME, *flags, *self.setup.words]

    def finish(self, command: Running) -> Result:
        result = command.wait(PATIENCE_S)
        self.note(repr(result))
        return result

    def run(self, *words: str | Path, **options: Any) -> Result:
        return self.finish(self.start(*words, **options))

    def finish_pending(self) -> None:
        while self.pending:
            self.pending.pop(0)()

    def watch_for(self, find: Callable[[], T], seconds: float = PATIENCE_S, during: Running | None = None) -> T | None:
        """The first thing found; None once the time is up, or `up` (or another command) has ended."""
        began, spent = time.monotonic(), time.thread_time()
        while not (found := find()):
            waited, cost = time.monotonic() - began, time.thread_time() - spent
            if (during or self.up).done or waited >= seconds:
                return None
            # Dear looks and long waits are repeated less often, or looking would cost as much as the runs.
            time.sleep(min(seconds - waited, 0.2, max(0.015, 30 * cost, waited / 30)))
            spent = time.thread_time()
        return found

    # What the user did and meant

    def member(self, tag: str) -> "Trial":
        """The same case, with eyes only for the runs of one tag."""
        member = copy.copy(self)
        member.tag = tag
        return member

    def note(self, what: object) -> None:
        self.diary.append(f"[{time.monotonic() - self._began:6.2f} s] {what}")

    def require(self, check: str, condition: object, message: str) -> None:
        if not condition and (check, message) not in self.violations:
            self.violations.append((check, message))
            self.note(f"VIOLATION of {check}: {message}")

    def strike(self, blow: Blow) -> Blow:
        """Record a blow. It accounts for the attempt that it killed, or else for the present one and the next."""
        now = blow.killed or self.attempt()
        blow.tag, blow.spared = self.tag, frozenset(self.finished)
        blow.attempts = range(now, now + 1 + (not blow.killed))
        self.blows.append(blow)
        return blow

    def mend(self) -> None:
        """Undo the faults, which then account for no later attempt."""
        for blow in (blow for blow in self.blows if self.tag in ("", blow.tag)):
            blow.mend()
            blow.mend, blow.away = lambda: None, []
            blow.attempts = range(blow.attempts.start, min(blow.attempts.stop, self.attempt() + 1))

    def fix_intents(self) -> None:
        """Hold the runs that exist to the source and values of now, before those change."""
        for run_dir in self.all_run_dirs():
            with suppress(FileNotFoundError):  # it is being removed
                plan = json.loads((run_dir / "plan.json").read_text())
                self.intents.setdefault(f"{plan['name']}/{run_dir.name}", self.intent(plan["tag"] or ""))

    def intent(self, tag: str) -> Intent:
        values = {name: {typed.arrives} for name, typed in self.setup.params.items()}
        values |= self._values.get("", {}) | self._values.get(tag, {})
        return Intent(workspace.source_hash(self, self.project.dir), values)

    def expect(self, tag: str = "", **values: str | set[str]) -> None:
        """Say what later runs of a tag, or of any, must be given in place of the drawn params."""
        self.fix_intents()
        self._values[tag] = {name: text if isinstance(text, set) else {text} for name, text in values.items()}

    def edit_source(self) -> None:
        self.fix_intents()
        workspace.edit(self)
        self.facts.add("edited")

    def may_remove(self, run: str) -> None:
        self.fix_intents()
        self.removable.add(run)

    def guard(self, path: Path) -> None:
        self.guarded[path] = hashlib.sha256(path.read_bytes()).hexdigest()

    # The files. The record is read only to time a fault, and to find its victim.

    def all_run_dirs(self) -> list[Path]:
        return sorted(path.parent for root in self.run_roots() for path in root.glob("[0-9]*/plan.json"))

    def run_dirs(self) -> list[Path]:
        mine = re.compile(rf".*_{re.escape(self.tag)}(_\d+)?" if self.tag else ".*")
        return [path for path in self.all_run_dirs() if mine.fullmatch(path.name) and path.name not in self.finished]

    def path(self, name: str, node: Host | None = None) -> Path:
        """A file of the newest run, as `up`'s host has it or as a node does."""
        path = ([self.run_root / "none", *self.run_dirs()])[-1] / name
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

    def attempt(self) -> int:
        return max([len(self.events("attempt")), *(line.attempt for line in self.lines(kind="start"))])

    def lines(self, **wanted: object) -> list[Line]:
        """What the ledger has of the runs that this trial has eyes for."""
        found = self.ledger.lines(**wanted | ({"tag": self.tag} if self.tag else {}))
        return [line for line in found if line.run.partition("/")[2] not in self.finished]

    # The processes

    @property
    def ranks(self) -> range:
        return range(self.setup.ranks)

    def node_of(self, rank: int) -> int:
        return rank * len(self.nodes) // len(self.ranks)

    def _mine(self, node: int, wanted: Callable[[list[str]], bool]) -> list[Process]:
        """Those that no other of them has started come first."""
        found = [one for one in self.processes(self.nodes[node]) if len(one.argv) > 1 and wanted(one.argv)]
        plan = self.read("plan.json") if found else ""
        found = [one for one in found if plan and one.has(f"CONTAINERRUN_RUN={json.loads(plan)['uid']}")]
        pids = {one.pid for one in found}
        return sorted(found, key=lambda one: (one.parent in pids, one.pid))

    def rank(self, rank: int) -> Process | None:
        found = self._mine(self.node_of(rank), lambda argv: argv[1].endswith(("train.py", "train.sh")))
        return next((one for one in found if one.has(f"RANK={rank}")), None)

    def supervisor(self, node: int) -> list[Process]:
        """Its first process, and then its subshells."""
        return self._mine(node, lambda argv: argv[1].endswith("supervise.sh"))

    def driver(self) -> Process | None:
        return self._named_by("driver")

    def waiter(self) -> Process | None:
        return self._named_by("queued")

    def _named_by(self, kind: str) -> Process | None:
        for named in [event["process"] for event in self.events(kind) if event.get("process")][-1:]:
            found = victims.process(self.bed.host(named["host"]), named["pid"])
            return found if found and found.start == named["start"] else None
        return None
