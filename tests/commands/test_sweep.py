"""`sweep` without GPUs: its trials, running it again, and the rules that stop trials."""

from itertools import product

import pytest
from support.frozen import commit

from containerrun.driver.checks.trial import Scores, why_it_loses
from containerrun.errors import Error
from containerrun.logs.lines import ProgressParser, Reading
from containerrun.operations.sweep.trials import expand, identity_of, split_values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 0.1", ["1e-3", "0.1"]),
        ("[0,1],[2,3]", ["[0,1]", "[2,3]"]),
        ('"a,b",c', ['"a,b"', "c"]),
        ("it's,isn't", ["it's", "isn't"]),
        ("${max(1, n)},2", ["${max(1, n)}", "2"]),
    ],
)
def test_values_are_split_at_outer_commas(text, values):
    assert split_values(text) == values


def test_the_files_trials_come_first_and_repeats_are_dropped():
    table = {"trials": [{"lr": 0.001, "env": {"A": "1"}}], "grid": {"lr": [0.1, 0.2], "name": "x"}}
    assert expand(table, ["name=x", "lr=0.2,3"], {"lr": 1}) == [
        ("lr=0.001", 'env.A="1"'),
        ("lr=0.1", "name=x"),
        ("lr=0.2", "name=x"),
        ("name=x", "lr=3"),
    ]
    trials = (["a=1", "params.b=x"], ["b='x'", "a=1"], ["a=1", "b=y"])
    first, same, other = (identity_of(overrides, {"a": 0, "b": ""}) for overrides in trials)
    assert first == same != other


@pytest.mark.parametrize(
    ("table", "words", "message"),
    [
        ({}, [], "nothing to sweep"),
        ({}, ["lr"], "KEY=V1,V2"),
        ({}, ["lr=1,"], "a value is missing"),
        ({}, ["lr=1", "lr=2"], "given twice"),
        ({"grid": {"lr": []}}, [], "sweep.grid.lr"),
        ({"trials": [1]}, [], "list of tables"),
        ({}, [f"p{n}=0,1,2,3,4,5,6,7,8,9" for n in range(12)], "1,000,000,000,000 trials"),
    ],
)
def test_a_bad_grid_is_refused(table, words, message):
    with pytest.raises(Error, match=message):
        expand(table, words, {})


GOOD = [(10, 2.0), (20, 1.0), (50, 0.5)]
POOR = [(10, 9.0), (20, 8.0)]


@pytest.mark.parametrize(
    ("own", "siblings", "loses"),
    [
        ([(20, 1.1)], [GOOD] * 3, True),
        ([(20, 1.0)], [GOOD] * 3, False),  # equal, and what they reached later does not count
        ([(20, 1.1)], [GOOD] * 2, False),
        ([(10, 9.0)], [GOOD] * 3, False),  # before a fifth
        ([(10, 0.9), (20, 5.0)], [GOOD] * 3, False),  # its best counts, not its last
        ([(20, 1.1)], [GOOD, GOOD, [(10, 0.1)]], False),  # the third has not come so far
        ([(20, 1.1), (60, 1.05)], [GOOD[:2]] * 3, True),  # being ahead is no excuse
        ([(20, 1.1), (60, 0.4)], [GOOD[:2]] * 3, False),  # it has the best loss of all
        ([(20, 1.1), (50, 0.4)], [GOOD[:2], GOOD[:2], [*GOOD, (90, 0.1)]], False),  # it has passed the one that led
        ([(20, 1.1), (50, 0.6)], [GOOD[:2], GOOD[:2], GOOD], False),  # it has passed two of three
        ([(20, 1.1), (50, 0.4)], [GOOD] * 3, False),  # it has caught up
        ([(100, 9.0)], [[*GOOD, (100, 0.1)]] * 3, False),  # it has finished
        ([(50, 0.6)], [GOOD, GOOD, [(50, 0.7)]], True),  # most of a small sweep is ahead
        ([(50, 0.6)], [GOOD, GOOD, [(50, 0.7)], POOR], False),  # it is third of five
        ([(50, 0.6)], [GOOD, GOOD, GOOD, *[POOR] * 9], False),  # those that were stopped count too
        ([(50, 0.6)], [GOOD, GOOD, GOOD, POOR], True),
        ([(20, 9.0), (50, 0.6)], [GOOD, GOOD, [(20, 1.0), (50, 0.7)], POOR], False),  # it has since reached the middle
    ],
)
def test_the_median_rule(own, siblings, loses):
    assert bool(why_it_loses(own, siblings, 100)) == loses


def test_the_demos_winner_is_spared_however_far_its_siblings_have_come():
    # Validation losses of the demo at steps 8, 16, 24 and 32 of 40. The winner is only third at step 16.
    winner, *siblings = (
        list(zip((8, 16, 24, 32), losses, strict=True))
        for losses in [
            (3.9153, 3.0980, 2.6844, 2.3967),
            (3.8593, 3.1474, 2.8879, 2.6852),
            (4.5860, 3.0946, 3.0487, 2.9764),
            (4.6160, 3.0660, 2.9926, 2.9164),
            (4.7450, 4.1626, 3.2153, 3.0609),
            (4.7712, 4.1881, 3.1936, 3.0480),
        ]
    )
    for own, *counts in product(range(1, 5), repeat=6):
        shown = [points[:count] for points, count in zip(siblings, counts, strict=True)]
        assert why_it_loses(winner[:own], shown, 40) is None


def test_a_validation_loss_gets_the_step_before_it():
    losses, log = Scores(), b"step 3/10 loss 2.5\nval loss 2.25\nstep 4/10 loss 2.4\nval loss nan\n"
    points = list(filter(None, map(losses.add, ProgressParser("").read_all(log))))
    assert (points, losses.total) == ([(3, 2.25)], 10)


@pytest.mark.parametrize(("in_bar", "steps"), [(False, [1, 2, 3, 4]), (True, [1, 3])])
def test_a_flat_loss_is_measured_again_but_a_bar_only_shows_it_until_the_next_epoch(in_bar, steps):
    losses = Scores()
    readings = [Reading(step, 2, loss=2.0, val_loss=3.0) for step in (1, 2, 1, 2)]
    assert [point[0] for reading in readings if (point := losses.add(reading, in_bar=in_bar))] == steps


@pytest.mark.long
def test_a_sweep_goes_on_where_it_was_left(project, tmp_path):
    project.script("train.sh", f'echo "$CR_LR$1" >>{tmp_path}/ran; [ $CR_LR != 2 ] || [ -e {tmp_path}/mended ]')
    project.add_run("job", command="./train.sh", params={"lr": 0}, keep=1, timeout="1h")
    refused = project.run("sweep", "job", "timeout=1h,soon").expect(2)
    assert "trial 2 (timeout=soon): timeout:" in refused.stderr and project.run_dirs() == []

    assert "1 succeeded, 1 failed" in project.run("sweep", "job", "lr=2,1", "--", "x").expect(1).stderr
    (tmp_path / "mended").touch()
    project.ok("sweep", "job", "lr=1,2,3", "--", "x")
    assert (tmp_path / "ran").read_text().split() == ["2x", "1x", "3x", "2x"]
    assert sorted(folder.name[16:23] for folder in project.run_dirs()) == ["sweep.1", "sweep.2", "sweep.3"]

    project.script("train.sh", "true")
    refused = project.run("sweep", "job", "lr=4", "--set", "retries=1", "--", "x").expect(2)
    assert all(word in refused.stderr for word in ("train.sh", "retries", "--name"))
    project.assert_nothing_left()


@pytest.mark.long
def test_no_trial_or_rerun_writes_over_anothers_model_or_settings(project):
    project.write("out/old.pt", bytes(2 << 20))
    project.write(".gitignore", "out")
    project.write("conf.yaml")
    commit(project)
    project.script("train.sh", 'echo $1 >>conf.yaml; echo >>train.sh; mkdir -p "$2"; echo $1 >"$2/step_1.ckpt"; exit')
    keys = {"params": {"lr": 0, "out": str(project.root / "out")}, "checkpoint_glob": "${out}/step_*.ckpt"}
    project.add_run("job", command="./train.sh ${lr} ${out}", **keys)
    assert "would both save" in project.run("sweep", "job", "lr=1,2").expect(2).stderr
    project.ok("up", "job")
    assert "save over" in project.run("rerun", "job").expect(2).stderr

    project.ok("sweep", "job", "lr=1,2", "--set", "out=out")
    trials = project.run_dirs()[-2:]
    assert sorted((folder / "code/conf.yaml").read_text() for folder in trials) == ["1\n", "2\n"]
    assert sorted((folder / "code/out/step_1.ckpt").read_text() for folder in trials) == ["1\n", "2\n"]
    assert [(folder / "code/train.sh").read_text().count("\n") for folder in trials] == [3, 3]


@pytest.mark.long
def test_each_trial_runs_the_code_that_its_own_settings_freeze(project):
    for name in ("main", "branch"):
        project.write(f"{name}/train.sh", f"echo {name}; echo $CR_TAG >>cache/seen")
        project.write(f"{name}/cache/seen")
    project.add_run("job", command="sh train.sh", workspace="main", run_root=str(project.root / "runs"))
    project.ok("sweep", "job", "workspace=main,branch")
    project.ok("sweep", "job", "workspace=branch", 'shared=["cache"],["other"]')
    logs = [project.ok("logs", f"job:sweep.{number}").stdout.strip() for number in (1, 2, 3, 4)]
    assert logs == ["main", "branch", "branch", "branch"]
    assert (project.dir / "branch/cache/seen").read_text() == "sweep.3\n"
    project.write("branch/train.sh", "true")
    assert "train.sh" in project.run("sweep", "job", "workspace=main,branch").expect(2).stderr

    project.ok("sweep", "job", "env.A=1,2", "--name", "live", "--set", "snapshot=false")
    assert (project.dir / "main/cache/seen").read_text().split() == ["live.1", "live.2"]
