"""Any metric as the objective, means over seeds, notes, `rm` and the export of curves."""

import csv
import io
import struct

import pytest

from containerrun.config.objective import Objective, parse
from containerrun.driver.checks.trial import Scores, why_it_loses
from containerrun.errors import Error
from containerrun.logs.lines import ProgressParser


@pytest.mark.parametrize(
    ("name", "line", "value"),
    [
        ("accuracy", "step 3/10 loss 0.5 accuracy 0.9", 0.9),
        ("accuracy", "train accuracy 0.99 | Validation Accuracy: 80.5%", 80.5),
        ("accuracy", "epoch 2 train_accuracy=0.99", None),
        ("accuracy", "best val accuracy: 0.99", None),
        ("accuracy", "accuracy 0.7 (best accuracy 0.9)", 0.7),
        ("accuracy", "Test set: Average loss: 0.03, Accuracy: 9900/10000 (99%)", 0.99),
        ("accuracy", "Namespace(lr=0.1, accuracy=0.5)", None),
        ("eval/accuracy", "{'eval_loss': '1.2', 'eval_accuracy': '0.75', 'epoch': '1'}", 0.75),
        ("eval/accuracy", "accuracy 0.5", None),
        ("reward", "{'loss': 0.1, 'rewards/len/reward': 5, 'reward': -1.5e-2, 'reward_std': 3}", -0.015),
        ("ep_rew_mean", "|    ep_rew_mean     | 21.5     |", 21.5),
        ("acc@1", " * Acc@1 69.758 Acc@5 89.078", 69.758),
    ],
)
def test_the_objective_is_read_by_its_name(name, line, value):
    reading = ProgressParser(wanted=name).read(line.encode())
    metrics = (reading and reading.metrics) or {}
    assert metrics.get(Objective(name).among(metrics)) == value


@pytest.mark.parametrize("text", ["accuracy", "max", "best accuracy", "max /"])
def test_an_objective_has_a_direction_and_a_name(text):
    with pytest.raises(Error, match="max accuracy"):
        parse(text)


def test_a_trial_with_no_loss_loses_by_its_reward():
    def points(reward):
        scores, log = Scores(0, parse("max reward")), f"episode 5/10 reward {reward}\n".encode()
        found = list(map(scores.add, ProgressParser(wanted="reward").read_all(log)))
        assert scores.total == 10
        return found

    siblings = [points(reward) for reward in (2, 3, 4)]
    assert "best reward by step 5 was 1," in why_it_loses(points(1), siblings, 10, parse("max reward"))
    assert why_it_loses(points(9), siblings, 10, parse("max reward")) is None


def _rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.cluster
def test_promotion_keep_and_rm_go_by_the_objective(project):
    def configure(objective):
        script = "echo step 1/1 loss 1; echo val loss ${acc}; echo val accuracy: ${acc}; echo w >${run_dir}/model.pt"
        project.config(f'[runs.job]\nruntime="host"\nshell="{script}"\nparams={{acc=0}}\n{objective}')

    configure("")
    project.ok("up", "job", "--set", "acc=0.9", "--note", "=cmd|<b>best</b>")
    configure('objective = "max accuracy"\nkeep = 1')
    project.ok("up", "job", "--set", "acc=0.5")
    assert "its accuracy is over a tenth worse" in project.ok("status").stdout
    project.ok("up", "job", "--set", "acc=0.4")
    best, newest = project.run_dirs()
    rows = _rows(project.ok("compare", str(newest), str(best), "--csv").stdout)
    assert [(row["val_accuracy"], row["note"]) for row in rows] == [("0.9", "'=cmd|<b>best</b>"), ("0.4", "")]
    project.ok("note", "job", "two\nlines")
    assert "note: two lines" in project.ok("ps", "-a").stdout

    configure('objective = "max acuracy"\nkeep = 1')
    for command in ("compare", "prune"):
        assert "no run has given acuracy. There are: " in project.run(command).expect(2).stderr
    refused = project.run("rm", str(best), str(newest)).expect(2).stderr
    assert "it is the promoted run. --force" in refused and len(project.run_dirs()) == 2
    project.ok("rm", "job", "--force")
    assert project.run_dirs() == [best] and (best.parent / "latest").resolve() == best


@pytest.mark.cluster
def test_no_winner_is_called_within_the_spread(project):
    params = {"lr": 1, "seed": 1, "out": "model-${seed}"}
    script = "echo ${out}; echo step 1/1 loss 1 accuracy $((${lr} + 4 * ${seed}))"
    project.add_run("job", shell=script, params=params, objective="max accuracy")
    project.ok("sweep", "job", "lr=1,3,20", "seed=1,2", "--parallel", "6")
    rows = project.ok("compare", "job:*", "--mean-over", "seed", "--json").json()
    found = [(row["params"], row["mean"], round(row["spread"], 2), row["n"], row["winner"]) for row in rows]
    assert found == [({"lr": lr}, lr + 6, 2.83, 2, lr == 20) for lr in (20, 3, 1)]
    page = project.ok("report", "job:sweep.[1-4]", "--mean-over", "seed", "-o", "-").stdout
    assert "lr=3 leads lr=1 by 2, which is within the spread" in page and 'class="best"' not in page
    assert "They differ in: lr, seed" in project.run("compare", "--mean-over", "fold").expect(2).stderr

    project.write("model.py", "changed = True")
    project.ok("up", "job", "--tag", "later", "--set", "lr=1")
    for over, numbers in (("seed", [2, 2, 2, 1]), ("seed,code", [2, 2, 3])):
        assert [row["n"] for row in project.ok("compare", "job:*", "--mean-over", over, "--json").json()] == numbers
    assert "job:sweep.6/" in project.run("rm", "job:sweep.*").expect(2).stderr
    assert [run.name[16:] for run in project.run_dirs()] == ["sweep.6", "later"]


@pytest.mark.cluster
def test_every_point_is_exported_and_other_data_is_told(project):
    from tensorboardX.proto.event_pb2 import Event

    project.write("../data.txt", "a")
    project.script("train.sh", "seq 2000 | sed 's|.*|step &/2000 loss &.5|'; echo val loss 0.25")
    project.add_run("job", command="./train.sh ../data.txt")
    project.ok("up", "job")
    rows = _rows(project.ok("metrics", "--csv").stdout)
    assert len(rows) == 2000 and rows[-1] == {"step": "2000", "loss": "2000.5", "val_loss": "0.25"}
    project.ok("metrics", "--tensorboard", "tb")
    [file] = (project.dir / "tb").iterdir()
    records, losses = io.BytesIO(file.read_bytes()), {}
    while header := records.read(12):
        event = Event.FromString(records.read(struct.unpack("<Q", header[:8])[0] + 4)[:-4])
        losses.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    assert losses == {step: step + 0.5 for step in range(1, 2001)}

    project.write("../data.txt", "other")
    project.ok("up", "job", "--tag", "b")
    assert "The data differs: changed: " in project.ok("compare").stderr
