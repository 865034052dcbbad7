"""Metrics are kept as they arrive, and a log is read only beyond them. That must give what reading it all gives."""

import json
import random

import pytest

from containerrun.logs.files import Follower
from containerrun.logs.lines import ProgressParser
from containerrun.logs.metrics import MetricsReader
from containerrun.logs.readings import Known, Readings
from containerrun.trainers.registry import TRAINERS


def llmc(step, total, loss, norm, dice):
    ms, mfu = dice.uniform(98, 130), dice.choice([-100, 0, 0.1]) if step % 700 > 600 else 50
    return (
        f"step {step:4d}/{total} | loss {loss:7.6f} (+nanz)| norm {norm:6.4f} ({dice.uniform(-2, 2):+.2f}z)| "
        f"lr 6.00e-04 | {ms:.2f} ms | {mfu:.1f}% bf16 MFU | {dice.randrange(170000, 180000)} tok/s\n"
    )


def table(step, total, loss, norm, dice):
    return f"step {step:05}/{total} | loss {loss:.4f} | grad_norm {norm:.3f} | {dice.randrange(1000, 9999)} tok/s\n"


def ragged(step, total, loss, norm, dice):
    rate = f" | tok/sec: {dice.uniform(500, 2e6):,.1f}" * (step % 3 == 0)
    return f"é iter {step:,}: loss {loss:.3g}, lr {norm / 1e4}{rate}\n" + "a note\n" * (step % 7 == 0)


def uncounted(step, total, loss, norm, dice):
    return f"{{'loss': {round(loss, 4)}, 'grad_norm': {norm}, 'learning_rate': 5e-05, 'epoch': 0.1}}\n"


def bar(step, total):
    return f"\r{100 * step // total:3}%|{'█' * (10 * step // total):10}| {step}/{total} [00:01<00:02,  1.50it/s]"


def bar_with_loss(step, total, loss, norm, dice):
    return f"{bar(step, total)[:-1]}, loss={round(loss + step // 50, 0)}]"


def hf(step, total, loss, norm, dice):
    logged = f"\r   \r{uncounted(step, total, loss, norm, dice)}" if step % 10 == 0 else ""
    return bar(step, total) + logged


def hooked(step, total, loss, norm, dice):
    values = f" | loss {loss:.6g} | grad_norm {norm:.6g}" * (step % 4 == 0)
    return f"{bar(step, total)}\rcontainerrun: step {step}/{total}{values}\n"


ASIDES = [
    "val loss 3.25\n",
    "step 7: train loss 2.5, val loss 2.75\n",
    "HellaSwag: 1/4 = 0.25\n",
    "generating:\n---\n" + "step 99/100 | loss 0.001\n" * 20 + "---\n",
    "\x1b[1mcolour\x1b[0m\n",
    "{'eval_loss': 1.5, 'epoch': 0.1}\n",
    "containerrun: step 50/90 | val_loss 2.5 | top5 0.5\n",
    "batch_size B=4 * seq_len T=64 * num_processes=1 and total_batch_size=256\n",
    "".join(bar(step, 150) for step in range(150)),
]


def write_log(path, line_of, seed):
    dice, step, total, bad_for, parts = random.Random(seed), 0, 2000, 0, []
    for _ in range(1500):
        step, loss, norm, chance = step + 1, dice.uniform(2, 3), dice.uniform(0, 2), dice.random()
        if chance < 0.008:
            parts.append("\n" + dice.choice(ASIDES[: 5 if line_of is uncounted else None]))
        elif chance < 0.010:
            step, total = dice.choice([0, 1, step // 2]), dice.choice([2000, 3000])
        elif chance < 0.013:
            loss = dice.choice([0, -1.5, 1e35])
        elif chance < 0.015:
            bad_for = dice.choice([1, 3, 12])
        if bad_for:
            bad_for, loss, norm = bad_for - 1, dice.choice([0, float("nan")]), float("inf")
        parts.append(line_of(step, total, loss, norm, dice))
    path.write_text("".join(parts))


@pytest.mark.parametrize(
    ("trainer", "line_of"),
    [
        *(("llmc", line_of) for line_of in (llmc, table)),
        *(("generic", line_of) for line_of in (table, ragged, bar_with_loss, hf)),
        *(("hf", line_of) for line_of in (uncounted, hf, hooked)),
    ],
)
def test_a_reader_goes_on_from_any_byte_at_which_it_was_stored(tmp_path, monkeypatch, trainer, line_of):
    write_log(log := tmp_path / "rank0.log", line_of, seed=1)
    monkeypatch.setattr("containerrun.logs.metrics._MOST_POINTS", 40)
    parser, stored, read = ProgressParser("", TRAINERS[trainer].line_reader([])), "", 0

    def readings():
        return Readings(parser.fresh(), Follower(log), log.with_name("no reports"), Known())

    whole = MetricsReader(1, readings())
    size = whole.read()
    for end in [*sorted(random.Random(0).sample(range(size), 60)), size]:
        reader = MetricsReader(1, readings(), stored)
        read += reader.read(end)
        stored = reader.stored()
    pieced, at_once = (json.loads(text, parse_constant=str) for text in (stored, whole.stored()))
    for each in (pieced, at_once):
        each["known"].get("printed", []).sort()  # it is a set
    assert pieced == at_once
    assert read < 1.2 * size and reader.finish(final=True).train.lowest == whole.finish(final=True).train.lowest


LONG = """
echo "containerrun: step 1/20000 | loss 9.5 | $NAME 1"
seq 2 20000 | sed 's,.*,containerrun: step &/20000 | loss 2.5,'
"""


def lowest(project, **options):
    return json.loads(project.ok("metrics", "job", "--json", **options).stdout)["stages"][0]["loss"]["lowest"]


def change_a_loss(log, old, new):
    """In mid-log, where only a command that reads it again can see it."""
    log.write_text(log.read_text().replace(f" 5000/20000 | loss {old}", f" 5000/20000 | loss {new}"))


def test_a_log_is_read_by_the_driver_or_else_once(project):
    project.add_run("job", shell=LONG, trainer="hf", env={"NAME": "top5"})
    project.ok("up", "job")
    run = project.run_dir()
    log, private = run / "rank0.log", run / ".containerrun"
    change_a_loss(log, 2.5, 1.5)
    assert lowest(project) == 2.5

    (kept,) = private.glob("metrics.*")
    kept.unlink()
    private.chmod(0o500)
    assert lowest(project) == 1.5
    private.chmod(0o700)
    kept.write_text('{"start": "damaged')
    assert lowest(project) == 1.5
    change_a_loss(log, 1.5, 0.5)
    assert lowest(project) == 1.5

    log.write_text("containerrun: step 1/2 | loss 7.5\n")
    assert lowest(project) == 7.5


def test_no_secret_is_kept_even_by_a_command_that_does_not_know_it(project):
    secret = "correct-horse-battery-9"
    shell = LONG.replace("$NAME 1", "$API_TOKEN nan")  # the record leaves out a metric that is not finite
    project.add_run("job", shell=shell, trainer="hf", pass_env=["API_TOKEN"])
    project.ok("up", "job", env={"API_TOKEN": secret})
    assert lowest(project) == lowest(project, env={"API_TOKEN": secret}) == 2.5
    assert not any(secret in kept.read_text() for kept in project.run_dir().glob(".containerrun/metrics.*"))
