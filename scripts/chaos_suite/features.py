"""The features that are combined in pairs: how a user brings each into a case, and what it promises."""

import math
import shutil
import signal
import subprocess
from pathlib import Path

from support.paths import VENV_BIN

from chaos_suite import checks, story
from chaos_suite.cases import pick
from chaos_suite.drawing import VALIDATION_LOSSES
from chaos_suite.faults import STOPPED, Blow
from chaos_suite.group import Feature, Group
from chaos_suite.trial import NAME, Trial, run_key

checks.CHECKS["features"] = "A sweep, a service, an evaluation, `--after`, `continue` and `--cron` did what they say."
_SERVER = ["sleep", "9999"]


def _names_its_checkpoints(group: Group) -> None:
    habits = group.setup.habits
    habits.saving = "series" if habits.saving == "never" else habits.saving
    habits.out = "relative" if habits.out == "unmounted" else habits.out
    habits.resume, group.setup.says_how_to_resume = "flag", True


def _add_stage(group: Group, stage: dict[str, object], *, is_first: bool) -> None:
    stages = group.setup.keys.setdefault("stages", [{"name": "train", "launcher": "per-rank"}])
    stages.insert(0 if is_first else len(stages), stage)


def _note_hashes(group: Group, path: str, name: str) -> str:
    """A shell line that notes the run, and the hash of each file of a checkpoint."""
    hashes = f'$(find -L "{path}" -type f -exec sha256sum {{}} +)'
    return f"echo $CR_NAME/$CR_RUN_ID {hashes} >>{group.trial.ledger.folder}/{name}"


def _last_hash(trial: Trial, run: str) -> str:
    return next((line.hash for line in reversed(trial.ledger.lines(run=run, kind="saved"))), "none")


def _has_trained(trial: Trial, run: str) -> bool:
    return any(map(story.is_done, story.attempts(trial.ledger.lines(run=run)).values()))


def _may_wait(group: Group) -> None:
    """Add the faults that need a run which waits."""

    def waiting(victim: Trial) -> Trial | None:
        members = [victim.member(tag) for tag in group.order[max(1, group.at_once) :]]
        found = [one for one in members if one.events("queued") and not one.events("driver", "ended")]
        return found[-1] if found else None

    def kill_waiter(victim: Trial) -> None:
        if (one := waiting(victim)) and (waiter := one.waiter()):
            one.strike(Blow())
            waiter.send(signal.SIGKILL)

    def take_out(victim: Trial) -> None:
        if one := waiting(victim):
            one.strike(Blow([STOPPED], lethal=True))
            group.start("down", f"{NAME}:{one.tag}")

    group.add_fault("waiter", 2, kill_waiter)
    group.add_fault("down-in-line", 1, take_out)


class Queue(Feature):
    def prepare(self) -> None:
        self.group.tags, self.group.at_once = ["a", "b", "c"][: self.dice.choice([2, 3])], 1
        _may_wait(self.group)


class Sweep(Feature):
    count = 3

    def prepare(self) -> None:
        group = self.group
        self.values = self.dice.sample(["1.0", "0.5", "1.50", "2e-1"], self.count) if self.count < 5 else []
        group.tags = group.tags[:2] if group.at_once else []
        group.trials = [f"sweep.{number + 1}" for number in range(self.count)]
        group.at_once = group.at_once or self.dice.choice([1, 2])
        group.faults["cli"] = 1.5
        _may_wait(group)

    def words(self, *flags: str) -> list[str]:
        return ["sweep", NAME, f"val={','.join(self.values)}", *flags, *self.setup.words]

    def expect(self) -> None:
        for tag, value in zip(self.group.trials, self.values, strict=True):
            self.trial.expect(tag, val=value)

    def start(self) -> None:
        self.expect()
        if not self.group.may_watch or self.habits.out == "absolute":
            self.group.start(*self.words("-d"))
            return
        self.group.watcher = self.trial.up = self.trial.start(*self.words())
        last = self.trial.member(self.group.trials[-1])
        has_begun = self.trial.watch_for(lambda: last.events("queued") and "queued" in self.trial.up.stderr)
        self.trial.require("healthy", has_begun, f"`sweep` has ended: {self.trial.up.stderr[-400:]}")

    def go_on(self) -> None:
        """The same command finishes the sweep, unless the code has changed since."""
        trial, group = self.trial, self.group
        if "edited" in trial.facts or not group.newest(group.trials[0]) or self.habits.out == "absolute":
            return
        done = [tag for tag in group.trials if tag not in group.unfinished]
        before = [trial.member(tag).lines() for tag in done]
        group.start(*self.words(), codes=(0, 1))
        is_left_alone = before == [trial.member(tag).lines() for tag in done]
        trial.require("features", is_left_alone, "the sweep has trained a trial again that had succeeded")
        for tag in (tag for tag in group.trials if tag not in done):
            was_tried = _has_trained(trial, group.newest(tag)) or trial.member(tag).attempt() > 1
            trial.require("features", was_tried, f"the sweep was run again, and did not go on with {tag}")
            group.unfinished.remove(tag)


class Search(Sweep):
    _VALUES = (1.0, 0.5, 1.5, 1.05, 0.25, 2.5)

    def prepare(self) -> None:
        # The fifth trial is the first that learns from the others.
        sampler, self.count = ("tpe", 5) if self.dice.random() < 0.4 else ("random", 2)
        super().prepare()
        self.setup.keys["sweep"] = {"search": sampler, "count": self.count, "space": {"val": list(self._VALUES)}}
        # The installation has no Optuna, and the Python that runs this has.
        self.trial.project.program = VENV_BIN / "containerrun"
        self.trial.project.env["PYTHONPATH"] = str(self.trial.rig.installation.package.parent)

    def words(self, *flags: str) -> list[str]:
        return ["sweep", NAME, *flags, *self.setup.words]

    def expect(self) -> None:
        for tag in self.group.trials:
            self.trial.expect(tag, val=set(map(str, self._VALUES)))


class SharedCards(Feature):
    def prepare(self) -> None:
        group = self.group
        group.tags = group.tags if group.trials else ["a", "b", "c"]
        group.at_once = group.runs_per_gpu = self.setup.keys["runs_per_gpu"] = 2
        _may_wait(group)

    def meanwhile(self) -> None:
        if self.habits.out != "absolute":
            is_shared = self.trial.watch_for(lambda: len(self.group.held()) == 2, 90)
            self.trial.require("cards", is_shared, f"two runs may share the cards, and {self.group.held()} train")


class After(Feature):
    def prepare(self) -> None:
        _names_its_checkpoints(self.group)
        self.habits.out = "relative" if self.habits.out == "absolute" else self.habits.out
        self.group.later = ["z"]
        _may_wait(self.group)

    def start(self) -> None:
        self.first = self.group.order[0]
        prelude = _note_hashes(self.group, "${after.checkpoint}", "given")
        flags = ["-d", "--tag", "z", "--after", f"{NAME}:{self.first}", "--set", f"prelude={prelude}"]
        self.origin = self.group.newest(self.first)
        self.group.start(*self.trial.up_words(*flags))

    def ended(self, statuses: dict[str, checks.Status]) -> None:
        if statuses[self.first]["state"] != "succeeded":
            self.group.strike(self.trial.member("z"), lambda z: z.strike(Blow([STOPPED])))

    def go_on(self) -> None:
        group = self.group
        if self.first in group.unfinished:
            self.trial.require(
                "features", not self.trial.member("z").lines(), f"z ran, and {self.first} did not succeed"
            )
            group.unfinished.remove(self.first)
            group.resume(self.first)
        if "z" in group.unfinished and group.statuses()[self.first]["state"] != "succeeded":
            group.unfinished.remove("z")

    def check(self) -> None:
        lines, wanted = self.trial.ledger.lines(), _last_hash(self.trial, self.origin)
        for number in [number for number, line in enumerate(lines) if line.tag == "z"][:1]:
            is_later = all(line.run != self.origin for line in lines[number:]) and _has_trained(self.trial, self.origin)
            self.trial.require("features", is_later, f"z started before {self.origin} had ended")
            given = self.group.notes("given")
            is_right = given and all(wanted in words for words in given)
            self.trial.require("features", is_right, f"z was given {given}, and not the last save of {self.origin}")


class Continue(Feature):
    def prepare(self) -> None:
        _names_its_checkpoints(self.group)

    def go_on(self) -> None:
        trial, group = self.trial, self.group
        tag = group.victim.tag if group.victim else group.order[0]
        if not (origin := group.newest(tag)):
            return
        saves = [line.step for line in story.whole(trial.ledger.lines(run=origin))]
        trial.edit_source()
        result = group.start("continue", f"{NAME}:{tag}", *self.setup.words, codes=(0, 1) if saves else (0, 1, 2))
        if run := group.newest("continued"):
            trial.origins[run], trial.intents[run] = origin, trial.intents[origin]
            began = [line.step for line in trial.ledger.lines(run=run, kind="resumed")][:1]
            is_right = began == [max(saves)] if saves and result.code == 0 else True
            trial.require("features", is_right, f"{origin} had saved {saves}, and `continue` began at {began}")
        if tag in group.unfinished and tag not in group.trials and not group.later:
            group.unfinished.remove(tag)


def _earlier_run(group: Group, *flags: str) -> str:
    """Returns what it printed, or nothing if it was skipped or refused."""
    trial, value = group.trial, pick(group.dice, VALIDATION_LOSSES)
    trial.expect("a", val=value)
    result = group.start(*trial.up_words("--tag", "a", "--set", f"val={value}", *flags), codes=(0, 1))
    trial.expect("a")
    made = trial.member("a").run_dirs()
    trial.finished.update(path.name for path in made)
    return (result.stderr or "\n") if made and result.code == 0 else ""


class Nights(Feature):
    """Promotion over several runs of `--cron`, which tells of one that it passes over."""

    def earlier(self) -> None:
        link = self.trial.run_root / "promoted.a"
        for _ in range(2):
            before = link.resolve()
            if (said := _earlier_run(self.group, "--cron")) and link.resolve() == before:
                self.trial.require("features", "promoted" in said, f"`--cron` passed a run over, and said {said!r}")


class Keep(Feature):
    def prepare(self) -> None:
        self.setup.keys["keep"] = self.dice.choice([0, 1, 1])

    def earlier(self) -> None:
        for _ in range(2 * bool(self.group.tags) - len(self.trial.finished)):
            _earlier_run(self.group)

    def meanwhile(self) -> None:
        self.trial.fix_intents()
        if self.dice.random() < 0.5:
            self.group.start("prune")

    def check(self) -> None:
        """A tag's newest run, best, last with a model and last success must stay. Promotion has its own check."""
        trial, runs = self.trial, story.by_run(self.trial.ledger.lines())
        left = set(map(run_key, trial.all_run_dirs()))
        for tag in {lines[0].tag for lines in runs.values()}:
            mine = [story.Outcome.of(lines) for lines in runs.values() if lines[0].tag == tag]
            sound = [one for one in mine if one.val_loss is None or math.isfinite(one.val_loss)]
            done = [one for one in sound if _has_trained(trial, one.run)]
            spared = {one.run for one in (mine[-1], *done[-1:], *[one for one in mine if one.has_model][-1:])}
            losses = {one.run: one.val_loss for one in done if one.val_loss is not None}
            best = {run for run, loss in losses.items() if loss == min(losses.values())}
            for run in {one.run for one in mine} - left:
                is_needed = run in spared or (run in best and left.isdisjoint(best))
                trial.require("checkpoints", not is_needed, f"`keep` has removed {run}")
                trial.may_remove(run)
                trial.facts.add("pruned")


class Service(Feature):
    def prepare(self) -> None:
        folder, mark = self.trial.ledger.folder, '"$CR_RUN_DIR/ready$CR_ATTEMPT"'
        note = f"echo $CR_NAME/$CR_RUN_ID $CR_ATTEMPT $(wc -l <{folder}/ledger.log) >>{folder}/ready"
        shell = f"sleep 0.3; {note}; touch {mark}; exec {' '.join(_SERVER)}"
        server = {"name": "server", "service": True, "shell": shell, "ready": f"test -e {mark}"}
        _add_stage(self.group, server, is_first=True)
        self.group.add_fault("service", 5, self._kill)

    def _kill(self, victim: Trial) -> None:
        for server in victim.processes(victim.nodes[0]):
            if server.argv == _SERVER and server.has(f"CR_TAG={victim.tag}"):
                victim.strike(Blow([{"state": "failed", "stage": "server"}], lethal=True, killed=1))
                server.send(signal.SIGKILL)
                victim.pending.append(lambda: victim.watch_for(lambda: victim.events("attempt_ended")))

    def check(self) -> None:
        ready = {(run, int(attempt)): int(count) for run, attempt, count in self.group.notes("ready")}
        for number, line in enumerate(self.trial.ledger.lines()):
            is_served = line.kind != "start" or ready.get((line.run, line.attempt), math.inf) <= number
            self.trial.require("features", is_served, f"attempt {line.attempt} of {line.run} began with no service")


class Evaluation(Feature):
    def prepare(self) -> None:
        _names_its_checkpoints(self.group)
        shell = f"{_note_hashes(self.group, '${checkpoint}', 'evaluated')}; echo accuracy 0.5"
        _add_stage(self.group, {"name": "score", "on_checkpoint": True, "shell": shell}, is_first=False)

    def check(self) -> None:
        for status in self.group.statuses().values():
            run, notes = f"{NAME}/{status['id']}", self.group.notes("evaluated")
            if status["state"] == "succeeded" and (wanted := _last_hash(self.trial, run)) != "none":
                was_seen = any(words[0] == run and wanted in words for words in notes)
                self.trial.require("features", was_seen, f"the last checkpoint of {run} was not evaluated")


class Retries(Feature):
    def prepare(self) -> None:
        self.setup.keys |= {"retries": 2, "retry_delay": "0.2s"}
        self.group.faults["rank"] *= 2


class Upgrade(Feature):
    """The runs start from a copy of the installation, which is then replaced by one that cannot be imported."""

    def prepare(self) -> None:
        self.group.may_watch = False

    def earlier(self) -> None:
        rig, env = self.trial.rig, self.trial.project.env
        self.package = Path(f"{rig.root}-release", "containerrun")
        self.package.parent.mkdir()
        self.trial.mounts.callback(shutil.rmtree, self.package.parent)
        subprocess.run(["cp", "-al", rig.installation.package, self.package], check=True)
        env["PYTHONPATH"] = str(self.package.parent)

    def before_watching(self) -> None:
        shutil.rmtree(self.package)
        self.package.mkdir()
        (self.package / "__init__.py").write_text("raise ImportError('the upgrade has reached a run')\n")
        self.trial.project.env["PYTHONPATH"] = str(self.trial.rig.installation.package.parent)


FEATURES: dict[str, type[Feature]] = {
    "queue": Queue,
    "sweep": Sweep,
    "search": Search,
    "runs_per_gpu": SharedCards,
    "after": After,
    "continue": Continue,
    "cron": Nights,
    "keep": Keep,
    "service": Service,
    "on_checkpoint": Evaluation,
    "retries": Retries,
    "upgrade": Upgrade,
}
"""Of a pair, the one that is listed first acts first, and goes on last."""
