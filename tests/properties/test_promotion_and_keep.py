"""Over any series of nights, the promoted model is the one that the rule picks, and `keep` loses nothing of worth."""

import tempfile
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from hypothesis import example, given
from hypothesis import strategies as st
from support.examples import planned, recorded, seeded

from containerrun.finish import finalize
from containerrun.record import event_log, events, index, links
from containerrun.record.states import SUCCEEDED, Failure, Outcome, State
from containerrun.secrets.references import Secrets

ENDS = {
    "succeeded": SUCCEEDED,
    "failed": Outcome(State.FAILED, Failure("exit", "no")),
    "stopped": Outcome(State.STOPPED),
}
NAN, UNKNOWN = "nan", "unknown"
EDGES = [("2.0", False), ("2.21", False), ("2.2", True), (UNKNOWN, True), ("2.2", False), ("2.2", True)]


class Night(NamedTuple):
    end: str
    has_model: bool
    value: str
    """Its last validation loss, or its accuracy."""
    is_early: bool
    upload_failed: bool

    @property
    def number(self):
        return None if self.value in (NAN, UNKNOWN) else Fraction(self.value)


mostly, seldom = st.sampled_from([True, True, True, False]), st.sampled_from([False] * 4 + [True])
values = st.sampled_from(["2.0", "2.2", "2.21", "1.8", "1.79", "3.3", "3.0", "0", "-2.0", "-1.8", "-2.2", NAN, UNKNOWN])
nights = st.lists(
    st.builds(Night, st.sampled_from(["succeeded"] * 3 + list(ENDS)), mostly, values, seldom, seldom), max_size=6
)


def live_through(folder, keys, number, night, maximize):
    """Records what a driver would have, and ends the run as it does."""
    keys += '\ncommand = "train"\nobjective = "max accuracy"' if maximize else '\ncommand = "train"'
    run = recorded(planned(Path(folder), keys), number)
    stage, step = run.plan.main_stage.name, 30 if night.is_early else 100
    index.register(run)
    links.point(links.LATEST, run)
    (log := run.rank_log(stage, 0)).parent.mkdir(exist_ok=True)
    log.write_text("".join(f"step {n}/100 loss 1.0\n" for n in (step - 1, step)))
    value = None if night.value == NAN else float(night.number or 0)
    measured = {} if night.value == UNKNOWN else {"metrics": {"accuracy": value}} if maximize else {"val_loss": value}
    progress = {"stage": stage, "rank": 0, "step": step, "total": 100, "loss": 1.0} | measured
    happened = [events.AttemptStarted(1, "start", State.RUNNING), events.StageStarted(stage, {0: 0}, None, [])]
    if night.has_model:
        (model := run.path / "model.pt").write_text(str(number))
        happened.append(events.CheckpointSaved(stage, str(model), None, model.stat().st_mtime, True))
    happened.append(events.StageEnded(stage, night.end == "succeeded", progress=progress, checkpoints=[]))
    if night.upload_failed and night.end == "succeeded":
        happened += [events.HookStarted("on_success"), events.HookEnded("on_success", "it exited 1")]
    for event in happened:
        event_log.append(run, event)
    finalize.close(run, ENDS[night.end], Secrets())
    return run


def replaces(night, promoted, maximize):
    """States the default rule as the manual does."""
    if night.end != "succeeded" or (night.value == NAN and not maximize):
        return False
    if not promoted:
        return True
    if (promoted.has_model and not night.has_model) or (maximize and night.number is None):
        return False
    if night.number is None or promoted.number is None:
        return not night.is_early
    worse_by = (promoted.number - night.number) if maximize else (night.number - promoted.number)
    return worse_by <= (0 if night.is_early else abs(promoted.number) / 10)


@seeded(20)
@given(nights, st.booleans())
@example([Night("succeeded", True, value, early, False) for value, early in EDGES], False)
def test_the_promoted_model_is_the_one_that_the_rule_picks(nights, maximize):
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", XDG_STATE_HOME=f"{folder}/state"):
        expected, runs = None, []
        for number, night in enumerate(nights):
            runs.append(live_through(folder, "", number, night, maximize))
            if replaces(night, None if expected is None else nights[expected], maximize):
                expected = number
            assert [n for n, run in enumerate(runs) if links.is_promoted(run)] == [expected] * (expected is not None)
            models = [link.read_text() for link in runs[0].path.parent.glob("promoted_model*")]
            assert models == [str(expected)] * (expected is not None and nights[expected].has_model)


@seeded(20)
@given(nights, st.booleans(), st.integers(0, 2))
def test_keep_spares_what_is_of_worth_and_nothing_else(nights, maximize, keep):
    with tempfile.TemporaryDirectory() as folder, patch.dict("os.environ", XDG_STATE_HOME=f"{folder}/state"):
        runs, promoted = [], None
        for number, night in enumerate(nights):
            runs.append(live_through(folder, f"keep = {keep}", number, night, maximize))
            promoted = number if replaces(night, None if promoted is None else nights[promoted], maximize) else promoted
            so_far, left = dict(enumerate(nights[: number + 1])), {n for n, run in enumerate(runs) if run.path.exists()}

            successes = [n for n, one in so_far.items() if one.end == "succeeded"]
            models = [n for n, one in so_far.items() if one.has_model]
            spared = {*list(so_far)[-max(1, keep) :], *successes[-1:], *models[-1:], promoted} - {None}
            spared |= {n for n in successes if so_far[n].upload_failed}
            assert spared <= left
            scores = {n: so_far[n].number for n in {*successes, *models} if so_far[n].number is not None}
            best = {n for n in scores if scores[n] == (max if maximize else min)(scores.values())}
            assert best & left or not best
            if best or not maximize:  # while no run gives the objective, none is removed
                assert left - spared <= best and len(left - spared) <= 1
