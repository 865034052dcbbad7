"""Random and TPE searches over `space`."""

import pytest
from optuna.trial import TrialState

from containerrun.errors import Error
from containerrun.operations.sweep import space, study

TRAIN = """
echo "step 1/1 loss 1.0"; echo "accuracy $(awk "BEGIN { print 1 / (1 + ($1 - 0.3) ^ 2) }")"
echo "$1" >"$CR_RUN_DIR/got"
[ "${CR_TAG#*.}" != 2 ] || { echo "accuracy 99"; exit 1; }
"""


def search_of(project, **sweep):
    project.script("train.sh", TRAIN)
    sweep = {"search": "tpe", "count": 5, "space": {"x": "uniform(0, 1)"}} | sweep
    project.add_run("job", command="./train.sh ${x}", params={"x": 0}, objective="max accuracy", sweep=sweep)


def values(project, name):
    """Return what each trial's program got, having checked that its record says the same."""
    found = {}
    for run in project.ok("compare", f"job:{name}.*", "--json").json():
        found[int(run["tag"].partition(".")[2])] = got = (project.host.path(run["run_dir"]) / "got").read_text()
        assert float(got) == run["params"]["x"]
    return found


@pytest.mark.cluster
def test_a_search_goes_on_detached_with_its_frozen_code_and_repeats(project):
    search_of(project)
    project.run("sweep", "job").expect(1)
    listing = project.ok("sweep", "job", "--name", "again", "--count", "6", "--dry-run").stdout
    assert listing.count("?") == 2
    project.ok("sweep", "job", "--name", "again", "--count", "6", "-d")
    text = (project.dir / "runs.toml").read_text()
    project.script("train.sh", "exit 3")
    project.config("broken")
    project.run("wait", "job:again.*").expect(1)
    project.script("train.sh", TRAIN)
    project.config(text)
    assert "2 trials queued, 4 done" in project.run("sweep", "job", "--count", "6").expect(1).stderr
    assert values(project, "sweep") == values(project, "again")
    assert len(set(values(project, "sweep").values())) == 6
    assert not any(project.events("warning", run) for run in project.run_dirs())
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"space": {"x": "uniform(1, 1)"}}, "sweep.space.x: the range uniform(1, 1) is empty. Widen it"),
        ({"space": {"x": "int(8, 2)"}}, "Put the lower end first"),
        ({"space": {"x": "log(0, 1)"}}, "must begin above 0"),
        ({"space": {"x": "int(1, 2.5)"}}, "whole numbers"),
        ({"space": {"x": "int(1, 4, 2)"}}, "Change the step"),
        ({"space": {"x": "uniform(0, inf)"}}, "finite"),
        ({"space": {"x": "normal(0, 1)"}}, "is not a range"),
        ({"space": {"x": []}}, "sweep.space.x: the list is empty"),
        ({"space": {}}, "sweep.space: there is nothing"),
        ({"count": 0}, "sweep.count"),
        ({"search": "bayes"}, "sweep.search"),
        ({"grid": {"y": [1]}}, "sweep.grid"),
    ],
)
def test_bad_input_names_its_key(table, said):
    with pytest.raises(Error) as error:
        space.read_search({"search": "tpe", "space": {"x": [1]}} | table, (), {"x": 0})
    assert said in str(error.value)


def test_tpe_goes_where_the_scores_are_good_and_nothing_is_drawn_twice():
    ranges = space.read_search({"search": "tpe", "space": {"x": "uniform(0, 1)"}}, (), {}).space
    told = [study.Told({"x": str(n / 20)}, TrialState.COMPLETE, abs(n - 16)) for n in range(21)]
    told.append(study.Told({"x": "7"}, TrialState.COMPLETE, -1))  # from a range that has been narrowed since
    assert all(0.6 < float(study.propose(ranges, 0, number, told, {})["x"]) <= 1 for number in range(5))
    taken = []
    while drawn := study.draw({"a": ["1", "2"], "b": ["x", "y"]}, 0, len(taken), taken):
        taken.append(drawn)
    assert len(taken) == 4


@pytest.mark.parametrize(
    ("text", "tried", "end"),
    [
        ("uniform(0, 1)", [n / 20 for n in range(1, 21)], "0.0"),
        ("int(0, 400, 2)", range(20, 401, 20), "0"),
        ("log(1, 1024)", [2 ** (n / 2) for n in range(1, 21)], "1.0"),
    ],
)
def test_tpe_tries_the_end_towards_which_the_scores_improve(text, tried, end):
    ranges = space.read_search({"search": "tpe", "space": {"x": text}}, (), {}).space
    told = [study.Told({"x": str(x)}, TrialState.COMPLETE, x) for x in tried]
    assert min((study.propose(ranges, 0, number, told, {})["x"] for number in range(5)), key=float) == end
