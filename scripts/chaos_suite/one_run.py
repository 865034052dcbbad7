"""The commonest case: one run, a fault, perhaps a second while the first is being handled, and a resume."""

import re
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from chaos_suite import checks, workspace
from chaos_suite.cases import FAULTS, ONE_RUN, pick, scenario
from chaos_suite.drawing import SAVE_EVERY, STEPS, VALIDATION_LOSSES
from chaos_suite.trial import NAME, Trial

_PAST_THE_GRACE_S = 12
_POINTS_THAT_BLOCK_A_STOP = ("save", "asked", "term", "start")


def _prepare(trial: Trial) -> None:
    case, setup, habits = trial.case, trial.setup, trial.setup.habits
    if case.second_moment == "in-teardown":
        habits.on_term = trial.dice.choice(["tidies", "saves"])
        if case.fault == "rank" and setup.ranks == 1 and not habits.torch:
            setup.ranks, setup.keys["gpus"] = 2, 2
    elif case.second_moment == "in-asked-save":
        habits.listens = True
    elif case.second_moment == "in-retry":
        setup.keys |= {"retries": 2, "retry_delay": "0.2s"}
    if habits.saving == "never" and (case.moment == "saving" or case.second_moment == "in-asked-save"):
        habits.saving = "in-place"
    for name in dict.fromkeys(filter(None, [case.fault, case.second])):
        FAULTS[name].prepare(trial)
    trial.set_up()


def _earlier_run(trial: Trial) -> None:
    """Yesterday's run of the same file, after which the user has changed the script."""
    dice, habits = trial.dice, trial.setup.habits
    earlier = replace(habits, crashes_at=0, pause=0, step_seconds=0, slow_saves=False, last_step=STEPS)
    if habits.saving == "never" or dice.random() < 0.1:
        earlier.saving = "series" if habits.saving == "never" else "never"
    workspace.write_source(trial, earlier)
    trial.expect(val=(val := pick(dice, VALIDATION_LOSSES)))
    trial.up = trial.start(*trial.up_words("--set", f"val={val}"))
    checks.exit_code_fits(trial, trial.finish(trial.up).code)
    trial.expect()
    for run_dir in trial.run_dirs():
        trial.finished.add(run_dir.name)
    for path in checks.files_of(trial, {line.hash for line in trial.ledger.lines(kind="saved")}):
        trial.guard(path)
    workspace.write_source(trial, habits)


def _point(trial: Trial, moment: str, since: int = 0) -> str | None:
    """Where the trainer is to wait for the fault, after step `since`. None for a moment that is a matter of time."""
    last = trial.setup.habits.last_step
    if moment == "training":
        return f"step-{trial.dice.randint(min(since + 1, last), last)}"
    if moment == "saving":
        steps = [step for step in range(SAVE_EVERY, last, SAVE_EVERY) if step > since]
        return f"save-{trial.dice.choice([*steps, last])}"
    return "start" if moment == "loading" else None


def _is_held(trial: Trial, point: str, attempt: int) -> bool:
    def has_come() -> bool:
        is_there = any(line.fields == [point] for line in trial.lines(kind="held", attempt=attempt))
        return is_there and len(trial.lines(kind="start", attempt=attempt)) == len(trial.ranks)

    def has_passed() -> bool:
        starts = trial.lines(kind="start")
        return any(line.attempt > attempt for line in starts) or bool(
            trial.lines(kind="held", fields=["end"], attempt=attempt)
        )

    return bool(trial.watch_for(lambda: has_come() or has_passed())) and has_come()


def _await_time(trial: Trial, moment: str) -> None:
    """Each is counted from something that the run does, so it is about the same moment on a slow machine."""
    share, began, place = trial.dice.random(), time.monotonic(), trial.case.place
    if moment == "start-up":
        trial.watch_for(trial.run_dirs, share * trial.rig.start_up_s.get(place, 0.3))
    elif moment == "launch" and trial.watch_for(trial.run_dirs):
        trial.rig.start_up_s[place] = time.monotonic() - began
        trial.watch_for(lambda: trial.lines(kind="start"), share**2 * (2 if place == "slurm" else 0.4))
    elif moment == "ending":
        trial.watch_for(lambda: trial.lines(kind="step", fields=[str(trial.setup.habits.last_step)]))
        time.sleep(share**2 * 0.25)


def _strike(trial: Trial, name: str, fact: str) -> None:
    before = len(trial.blows)
    FAULTS[name](trial)
    if len(trial.blows) > before:
        trial.facts.add(fact)


def _edit(trial: Trial) -> None:
    if trial.setup.edits and trial.events("driver", "submitted"):
        trial.edit_source()


def _let_go(trial: Trial, attempt: int) -> None:
    """A save goes on for a while after the fault. The run cannot finish until the fault's commands have."""
    points = {line.fields[0].partition("-")[0] for line in trial.lines(kind="held", attempt=attempt)}
    if points & {"save", "asked"} and any(blow.lethal for blow in trial.blows):
        # A stop takes its time to arrive.
        trial.watch_for(lambda: not trial.pending or checks.is_being_stopped(trial), 20)
        trial.watch_for(
            lambda: False, _PAST_THE_GRACE_S if trial.dice.random() < 0.06 else trial.dice.uniform(0.2, 1.5)
        )
    for point in _POINTS_THAT_BLOCK_A_STOP:
        trial.ledger.release(point, attempt)
    trial.finish_pending()
    trial.ledger.release(attempt=attempt)


def _hold(trial: Trial, point: str | None, attempt: int) -> None:
    for name in [point, "end"] if point else []:
        trial.ledger.hold(name, attempt)


def _second_point(trial: Trial) -> str | None:
    reached = max([0, *(int(line.fields[0]) for line in trial.lines(kind="step"))])
    return _point(trial, trial.dice.choice(["launch", "loading", "loading", "training", "saving"]), reached)


def _strike_next_attempt(trial: Trial, point: str | None, attempt: int) -> None:
    if point:
        has_come = _is_held(trial, point, attempt)
    else:
        has_come = bool(trial.watch_for(lambda: trial.attempt() >= attempt or trial.events("resumed")))
        time.sleep(trial.dice.random() ** 2 * 0.3)
    if has_come:
        _strike(trial, trial.case.second, "second")
    _let_go(trial, attempt)


def _first_start(trial: Trial) -> None:
    case, second_point = trial.case, None
    _hold(trial, point := _point(trial, case.moment, 2 * bool(case.second)), 1)
    trial.up = trial.start(*trial.up_words())
    if not point:
        _await_time(trial, case.moment)
    elif not _is_held(trial, point, 1):
        return trial.ledger.release()
    _edit(trial)

    inner = {"in-teardown": "term", "in-asked-save": "asked"}.get(case.second_moment)
    if inner:
        trial.ledger.hold(inner, 1)
    elif case.second_moment == "in-retry":
        _hold(trial, second_point := _second_point(trial), 2)
    _strike(trial, case.fault, "first")
    if inner:
        trial.ledger.release("save", 1)
        ends = trial.commands[-1]  # `save` ends at once if nobody listens
        if trial.watch_for(lambda: trial.lines(kind="held", fields=[inner]), 30, during=ends):
            _strike(trial, case.second, "second")
    _let_go(trial, 1)
    if case.second_moment == "in-retry":
        _strike_next_attempt(trial, second_point, 2)


def _resume(trial: Trial, *, with_a_fault: bool) -> None:
    trial.mend()
    _edit(trial)
    attempt, point = trial.attempt() + 1, _second_point(trial) if with_a_fault else None
    _hold(trial, point, attempt)
    trial.up = trial.start(*trial.up_words("--resume"))
    if with_a_fault:
        _strike_next_attempt(trial, point, attempt)


def _await_end(trial: Trial) -> int | None:
    """The exit code that the user sees: that of `up` or, if that was killed, of `wait`."""
    trial.ledger.release()
    code = trial.finish(trial.up).code
    if code < 0 and trial.run_dirs():
        return trial.run("wait", NAME).code
    return code if code >= 0 else None


def _copies_as_told(trial: Trial) -> bool:
    """Where hosts share no files, a resume is refused until the user has copied the checkpoint to each."""
    told = re.search(r"node2 cannot see the checkpoint (\S+)\. Copy it", trial.up.stderr)
    if not (told and trial.unshared):
        return False
    source, target = (node.path(Path(told[1])) for node in trial.nodes)
    trial.require("resume", source.exists(), f"--resume asked for a copy of {told[1]}, which node1 does not have")
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-aT", source, target], check=True)
    return True


@scenario(ONE_RUN, 100)
def one_run(trial: Trial) -> None:
    _prepare(trial)
    if trial.setup.in_the_way == "earlier-run":
        _earlier_run(trial)
    _first_start(trial)
    code = _await_end(trial)
    second_is_due = trial.case.second_moment == "in-resume"
    # Loading torch is most of a case's cost, so fewer of those are resumed.
    goes_on = second_is_due or trial.dice.random() < (0.05 if code == 0 else 0.35 if trial.setup.habits.torch else 0.75)
    trial.facts.add(f"exit {code}")
    while goes_on and trial.run_dirs():
        before = checks.between_starts(trial, code)
        blows = len(trial.blows)
        _resume(trial, with_a_fault=second_is_due)
        code = _await_end(trial)
        if code == 2 and _copies_as_told(trial):
            _resume(trial, with_a_fault=False)
            code = _await_end(trial)
        if len(trial.blows) == blows or code == 2:
            code = checks.resume_was_taken(trial, before, code, was_struck=len(trial.blows) > blows)
        goes_on, second_is_due = second_is_due and code != 0 and not trial.setup.habits.torch, False
    checks.everything(trial, code)
