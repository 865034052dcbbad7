"""The runs of a case that has several, and the moments at which a feature takes part in it."""

from collections.abc import Callable

from support import Result, Running

from chaos_suite import checks
from chaos_suite.trial import NAME, Trial, run_key


class Group:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.dice, self.setup = trial, trial.dice, trial.setup
        self.tags = ["a"]
        """Each is started by an `up`."""
        self.trials: list[str] = []
        self.later: list[str] = []
        """The tags that wait for another run."""
        self.at_once = 0
        """How many runs the cards suffice for. With 0, nothing is queued."""
        self.runs_per_gpu = 1
        self.faults = {"rank": 5.0, "supervisor": 1.0, "driver": 2.0, "down": 2.5}
        self.own_faults: dict[str, Callable[[Trial], None]] = {}
        self.fault = ""
        self.victim: Trial | None = None
        self.aimed_at: dict[int, set[str]] = {}
        """By each blow's identity, the ids of its runs. A later run of that tag is not struck."""
        self.watcher: Running | None = None
        self.may_watch = True
        self.unfinished: list[str] = []
        """The tags that did not succeed, and that nothing has gone on with."""

    @property
    def order(self) -> list[str]:
        return self.tags + self.trials + self.later

    def add_fault(self, name: str, weight: float, strike: Callable[[Trial], None]) -> None:
        self.faults[name], self.own_faults[name] = weight, strike

    def start(self, *words: str, codes: tuple[int, ...] = (0,)) -> Result:
        """Run a command that starts runs. It is right to refuse or fail those that would save in one folder."""
        result = self.trial.run(*words)
        is_due = result.code in codes or (result.code in (1, 2) and self.setup.habits.out == "absolute")
        self.trial.require("healthy", is_due, f"`{' '.join(words[:6])}` exits {result.code}: {result.stderr[-400:]}")
        return result

    def strike(self, victim: Trial, fault: Callable[[Trial], object]) -> None:
        fault(victim)
        for blow in self.trial.blows:
            self.aimed_at.setdefault(id(blow), {path.name for path in self.trial.member(blow.tag).run_dirs()})

    def held(self) -> list[str]:
        members = (self.trial.member(tag) for tag in self.order)
        held = (one for one in members if one.lines(kind="held", attempt=1) and not one.lines(kind="exit"))
        return [one.tag for one in held if len(one.lines(kind="start")) == len(one.ranks)]

    def statuses(self) -> dict[str, checks.Status]:
        """Those of each tag's newest run."""
        listed = self.trial.run("ps", "-a", "--json").json()
        return {status["tag"]: status for status in sorted(listed, key=lambda status: status["id"])}

    def newest(self, tag: str) -> str:
        return next(map(run_key, reversed(self.trial.member(tag).run_dirs())), "")

    def resume(self, tag: str) -> None:
        member = self.trial.member(tag)
        before = member.status_of(member.run_dirs()[-1])
        member.up = member.start("up", f"{NAME}:{tag}", "--resume", *self.setup.words)
        code = member.finish(member.up).code
        if checks.resume_was_taken(member, before, code, was_struck=False) is not None:
            checks.exit_code_fits(member, code, member.status_of(member.run_dirs()[-1]))

    def notes(self, name: str) -> list[list[str]]:
        """The lines that a stage of the case's own has written beside the ledger."""
        file = self.trial.ledger.folder / name
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []


class Feature:
    """Its methods are called in this order. The fault comes after `meanwhile`."""

    def __init__(self, group: Group) -> None:
        self.group, self.trial, self.dice = group, group.trial, group.dice
        self.setup, self.habits = group.setup, group.setup.habits

    def prepare(self) -> None:
        """Change the setup before it is written."""

    def earlier(self) -> None:
        """Make the runs of earlier days."""

    def start(self) -> None:
        """Start runs, besides those of the group's tags."""

    def before_watching(self) -> None:
        """All runs have been started or queued, and no command follows them yet."""

    def meanwhile(self) -> None:
        """A run is held in its training."""

    def ended(self, statuses: dict[str, checks.Status]) -> None:
        """Account for the endings that this feature makes true. `statuses` are by tag."""

    def go_on(self) -> None:
        """Deal with the ended runs. Those that are still `unfinished` after this are resumed."""

    def check(self) -> None:
        """Check what this feature promises, beyond what holds for any run."""
