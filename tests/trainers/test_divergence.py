"""Divergence, and what the user is told when it cannot be seen."""

import pytest
from support import wait_until
from support.ranks import UNTIL_GO

from containerrun.diagnosis.progress import Tracker
from containerrun.logs.divergence import Divergence
from containerrun.logs.lines import ProgressParser
from containerrun.record.layout import RunDir


def steps(*losses, first=1, line="step {} loss {}\n"):
    return "".join(line.format(step, loss) for step, loss in enumerate(losses, first))


def dicts(*pairs):
    return "".join(f"{{'loss': {loss}, 'grad_norm': {norm}, 'epoch': 0.5}}\n" for loss, norm in pairs)


BAR = "\r 1%|#| {}/9999 [00:01<00:01, 25.00it/s, train_loss={}, val_loss=1.5]"
FALLING = [9 - step / 1000 for step in range(3000)]
NEVER, AT_THE_END, AT_ONCE = (False, False), (False, True), (True, True)
LOGS = {
    "one NaN": (steps(3, "nan", 2), NEVER),
    "four, again and again": (steps(*[3, *["nan"] * 4] * 9, 2), NEVER),
    "five": (steps(3, *["nan"] * 5), AT_ONCE),
    "five, and then a recovery": (steps(3, *["-inf"] * 5, 2), AT_ONCE),
    "the last reading": (steps(3, "nan"), AT_THE_END),
    "the last batch, before a sound validation": (steps(3, "nan") + "val loss 2\n", NEVER),
    "a validation loss that is only shown again": ("val loss 2\n" + steps(3, "nan") + "val loss 2\n", AT_THE_END),
    "every training loss, between sound validations": (
        steps(*["nan"] * 5, line="step {0} loss {1}\nval loss {0}\n"),
        AT_ONCE,
    ),
    "one step, drawn many times": (BAR.format(1, 3) + BAR.format(2, "nan") * 99 + BAR.format(3, 2), NEVER),
    "a bar that stays NaN": (steps(3, *["nan"] * 5, line=BAR), AT_ONCE),
    "a bar that is refreshed every 20 steps": (steps(*[4] * 20, *[3] * 20, *["nan"] * 20, 2, line=BAR), NEVER),
    "such a bar that stays NaN": (steps(*[4] * 20, *[3] * 20, *["nan"] * 60, line=BAR), AT_ONCE),
    "short epochs": (steps(3, 2, 1, line=BAR) + steps("nan", "nan", "nan", line=BAR) * 2, AT_ONCE),
    "eight ranks in one log": (steps(3) * 8 + steps("nan", first=2) * 8 + steps(2, first=3) * 8, NEVER),
    "NaN validations amid healthy training": (("val loss nan\n" + steps(3)) * 9, NEVER),
    "a last validation": (steps(3) + "val loss nan\n", AT_THE_END),
    "only validations": (steps(3, *["nan"] * 5, line="step:{}/9 val_loss:{}\n"), AT_ONCE),
    "fp16's norms": (dicts(*[(3, "nan")] * 20, (2, 1), (2, "inf")), NEVER),
    "a loss that has reached 0": (dicts(*[(0.0, 0.0)] * 20), NEVER),
    "one masked batch": (dicts((3, 1), (0.0, "nan"), (2, 1)), NEVER),
    "NaN behind a loss of 0": (dicts((3, 1), *[(0.0, "nan")] * 5), AT_ONCE),
    "the same, quoted, at the end": (dicts(("'3'", "'1'"), ("'0'", "'nan'")), AT_THE_END),
    "lone NaNs in a flood": (steps(*[*FALLING[:300], "nan"] * 9, 2), NEVER),
    "five deep in a flood": (steps(*FALLING, *["nan"] * 5, *FALLING), AT_ONCE),
}


@pytest.mark.parametrize("way", ["read_all", "skim"])
@pytest.mark.parametrize("name", LOGS)
def test_what_is_divergence(name, way):
    (log, expected), divergence = LOGS[name], Divergence()
    for reading in getattr(ProgressParser(), way)(log.encode()):
        divergence.add(reading, reading.step)
    assert (bool(divergence.verdict(ended=False)), bool(divergence.verdict(ended=True))) == expected


def test_one_nan_does_not_end_a_live_run(project):
    project.write("before", (BAR.format(11, 3) + BAR.format(12, "nan") * 9).encode())
    project.add_run("job", shell=f"cat before; {UNTIL_GO}; echo; echo step 9999/9999 loss 2")
    project.ok("up", "job", "-d")
    saved = RunDir(project.run_dirs()[0]).progress
    wait_until(lambda: saved.exists() and '"step": 12' in saved.read_text(), "the driver to read the NaN")
    assert project.ok("metrics", "--json").json()["stages"][0]["diverged_at_step"] is None
    project.write("go")
    project.ok("wait", "job")
    assert project.ok("metrics", "--json").json()["stages"][0]["diverged_at_step"] is None


def test_nan_behind_a_loss_of_0_is_not_promoted(project):
    project.write("log", dicts(*[(3, "nan")] * 3, (2, 1.25)) + "{'eval_loss': 1.5}\n")
    project.add_run("job", command="cat log", promote_if="val_loss <= previous_val_loss")
    project.ok("up", "job")
    assert (project.status()["promoted"], project.status()["progress"]["metrics"]) == (True, {"grad_norm": 1.25})
    project.write("log", dicts((2, 1.25)) + "{'eval_loss': 1.5}\n" + dicts(*[(0.0, "nan")] * 9))
    project.run("up", "job").expect(1)
    status = project.status()
    assert (status["failure"]["kind"], status["promoted"]) == ("nan", False)
    assert "gradient norm" in status["failure"]["message"]


@pytest.mark.parametrize(
    ("other", "diverged_at"),
    [
        (steps(3, 3, "nan", "nan", "nan", "nan", "nan"), 3),
        (steps(*["nan"] * 6, line="skipping step {}, loss {}\n"), None),
    ],
    ids=["diverges", "only tells of skipped batches"],
)
def test_another_rank(project, other, diverged_at):
    project.write("log0", steps(*range(20, 10, -1)))
    project.write("log1", other)
    shell = '[ "$RANK" = 0 ] || until [ -e printed ]; do sleep 0.02; done; cat "log$RANK"; touch printed'
    project.add_run("job", shell=shell, launcher="per-rank", ranks_per_node=2)
    project.run("up", "job").expect(1 if diverged_at else 0)
    assert project.ok("metrics", "--json").json()["stages"][0]["diverged_at_step"] == diverged_at


def follow(project, log, earlier=None, **keys):
    """A tracker that has read this as a new attempt of a real run."""
    if not project.run_dirs():
        project.add_run("job", command="true", **keys)
        project.ok("up", "job")
    run = RunDir(project.run_dirs()[0])
    stage = run.plan.stages[0].name
    tracker = Tracker(run, stage, 1, {0: run.rank_log(stage, 0).stat().st_size}, earlier)
    with run.rank_log(stage, 0).open("a") as file:
        file.write(log)
    tracker.look(final=True)
    return tracker


def test_closing_warnings(project):
    unread = steps(*FALLING[:20], line="round {} cost {}\n")
    for log, expected in {
        unread: "read no loss",
        "hello\n" * 99: None,
        "03:04:05.678 got numpy-1.26.4, 17.95 MB in 0.51s\n" * 99: None,
        unread + "val loss 2\n": None,
        steps(3, 2, 1, first=0, line="step {}/3 loss {}\n"): None,
        " 10%|#| 1/10 [00:01<00:09, 1it/s]\n": None,
    }.items():
        assert [expected in warning for warning in follow(project, log).closing_warnings()] == [True] * bool(expected)


@pytest.mark.parametrize("guarded", [True, False])
def test_a_blind_guard_says_so_once(project, guarded):
    project.write("log", steps(*FALLING[:20], line="round {} cost {}\n"))
    project.add_run("job", command="cat log", fail_on_nan=guarded)
    project.ok("up", "job")
    assert ["progress_regex" in event["message"] for event in project.events("warning")] == [True] * guarded


def test_the_steps_of_a_resumed_attempt(project):
    earlier = follow(project, steps(*FALLING, line="step {}/3000 loss {}\n"))
    assert (earlier.lowest_step, earlier.log_step) == (1, 3000)
    bar = "\r 1%|#| {}/{} [00:01<00:01, 1it/s]\n"
    loading = bar.format(1, 4) + bar.format(0, 5000)
    waiting = follow(project, loading, earlier.snapshot())
    assert (waiting.advanced, waiting.lowest_step, waiting.log_step) == (False, None, None)
    trained = "".join(bar.format(step, 5000) + dicts((2, 1)) + bar.format(1, 7) for step in range(3001, 3100))
    extended = follow(project, loading + trained, earlier.snapshot())
    assert (extended.lowest_step, extended.log_step, extended.snapshot()["total"]) == (3001, 3099, 5000)
