"""`metrics` and `report`, as far as they need no GPUs and no browser."""

import json
import re
import sys
from datetime import datetime, timedelta, timezone

import pytest
from support import CHECKOUT

from containerrun.gpu.samples import HEADER

RETRIED = """
    steps() {
        for n in $(seq "$1" "$2"); do echo "step $n/10 | loss $3.$((20 - n)) | $((n % 2 ? 100 : 300)) tok/s"; done
    }
    if [ "$CR_ATTEMPT" = 1 ]; then echo 'val loss 9'; steps 1 8 3; echo w >"$CR_RUN_DIR/ckpt_4"; exit 1; fi
    echo 'val loss 2'; steps 5 10 4; echo 'val loss 5'
"""


@pytest.fixture
def report(project, tmp_path_factory):
    """Writes a report, and returns its text."""
    project.env["MPLCONFIGDIR"] = str(tmp_path_factory.getbasetemp() / "matplotlib")  # one scan of the fonts

    def write(*args) -> str:
        result = project.ok("report", *args)
        assert not result.stderr or "font cache" in result.stderr
        return (project.dir / result.stdout.strip()).read_text()

    return write


def test_a_pipeline_with_a_retry_and_divergence(project, report):
    stages = [
        {"name": "prepare", "shell": "echo no progress here"},
        {"name": "base", "shell": RETRIED, "retries": 1, "retry_delay": 0, "checkpoint_glob": "${run_dir}/ckpt_*"},
        {
            "name": "tune",
            "launcher": "per-rank",
            "ranks_per_node": 2,
            "shell": '[ "$RANK" = 0 ] || printf "step %s/3 | loss %s\\n" 1 1e308 2 -1e308 3 nan',
        },
    ]
    project.add_run("job", stages=stages)
    project.run("up", "job").expect(1)

    raw = project.ok("metrics", "--json").stdout
    metrics = json.loads(raw, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    assert (metrics["attempts"], metrics["gpus"], metrics["gpu_hours"], metrics["energy_wh"]) == (2, [], 0, None)
    base, tune = metrics["stages"]
    assert base == {
        "name": "base",
        "step": 10,
        "total": 10,
        "loss": {"first": 3.19, "last": 4.1, "lowest": 3.12, "lowest_step": 8},
        "val_loss": {"first": 9, "last": 5, "lowest": 2, "lowest_step": 4},
        "diverged_at_step": None,
        "tokens_per_second": 150,
    }
    assert (tune["name"], tune["loss"]["last"], tune["diverged_at_step"]) == ("tune", None, 3)
    text = project.ok("metrics").stdout
    assert "3.1900 -> 4.1000 (lowest 3.1200 at step 8)" in text
    assert re.search(r"stage tune\n(.*\n)*  diverged: +at step 3", text)

    page = report()
    assert re.findall(r'aria-label="(.*?)"', page) == ["Loss: base", "Throughput: base", "Loss: tune"]
    for part in (
        ">attempt 2</text>",
        "steps that were taken again",
        "</i>checkpoint",
        ">diverged</text>",
        "became nan",
    ):
        assert part in page


def test_a_run_that_printed_nothing(project, report):
    project.add_run("job", command="true")
    project.ok("up", "job")
    assert "progress_regex" in project.ok("metrics").stdout
    assert "No loss was found" in report()
    assert (project.run_dirs()[0] / "report.html").exists()
    assert "nowhere/r.html: No such file" in project.run("report", "-o", "nowhere/r.html").expect(2).stderr
    assert "there is no run jab" in project.run("metrics", "jab").expect(2).stderr


def test_the_arithmetic_of_a_long_run(project, report):
    """A real record, with its times rewritten: two attempts of an hour, a day apart, on a node in another zone."""
    project.add_run("job", shell='[ "$CR_ATTEMPT" = 2 ]', metrics_interval="1m")
    project.run("up", "job").expect(1)
    project.ok("up", "job", "--resume")
    (run,) = project.run_dirs()
    start, hours, events = datetime(2026, 3, 1, tzinfo=timezone.utc), 0, project.events()
    for event in events:
        hours += {"attempt_ended": 1, "resumed": 23}.get(event["event"], 0)
        event["time"] = (start + timedelta(hours=hours)).isoformat()
        event |= {"uuids": ["GPU-a", "GPU-b"], "indexes": [2, 5]} if event["event"] == "gpus" else {}
    (run / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    rows = [HEADER]
    for minute in (*range(60), *range(24 * 60, 25 * 60)):
        clock = f"{start + timedelta(hours=5.5, minutes=minute):%Y/%m/%d %H:%M:%S}.100"
        use = 0 if minute < 30 else 100
        rows.append(f"{clock}, 2, A40, {use} %, {1000 + minute} MiB, 46068 MiB, 250.00 W, 60")
        rows.append(f"{clock}, 5, GB10, 50 %, [N/A], [N/A], [N/A], [N/A]")
    (run / "gpu_metrics.csv").write_bytes(
        "\n".join(rows).encode() + b"\n\xff\x00, torn\n2026/03/02 06:30:00.100, 2, A4"
    )

    metrics = project.ok("metrics", "--json").json()
    totals = {"running_seconds": 7200, "gpu_hours": 4, "mean_use_percent": 62.5, "energy_wh": 500}
    assert metrics.items() >= (totals | {"peak_memory_mib": 2499, "idle_gpu_seconds": 1800}).items()
    assert [(gpu["index"], gpu["samples"], gpu["energy_wh"]) for gpu in metrics["gpus"]] == [
        (2, 120, 500),
        (5, 120, None),
    ]
    assert re.search(r"\n5 +GB10 +50% +n/a +n/a +n/a +n/a +0s +120", project.ok("metrics").stdout)
    use_chart = report().partition('aria-label="GPU use"')[2].partition("</svg>")[0]
    hour_ticks = re.findall(r">([^<]+)</text>", use_chart.partition("hours since")[0])[:-1]
    assert hour_ticks[:2] == ["0", "5"]
    assert "30" not in hour_ticks


def test_a_huge_log_takes_little_memory_and_keeps_its_spike(project, report):
    project.add_run("job", command="echo start")
    project.ok("up", "job")
    with (project.run_dirs()[0] / "rank0.log").open("ab") as log:
        log.truncate(150 << 20)  # one line of NULs
        log.write(b"\n")
        log.writelines(b"step %d/60000 | loss %d\n" % (n, 900 if n == 31_337 else 2 + n % 2) for n in range(1, 60_001))
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    *text, kib = project.spawn(sys.executable, "-c", measure, project.program, "metrics").wait().stdout.splitlines()
    assert "60,000 of 60,000" in "".join(text)
    assert int(kib) < 100_000
    page = report()
    assert len(page) < 200_000
    assert ">500</text>" in page


@pytest.mark.parametrize("module", ["matplotlib", "jinja2"])
def test_without_the_extra(project, module):
    project.write("hide/sitecustomize.py", f"import sys; sys.modules[{module!r}] = None")
    env = {"PYTHONPATH": str(project.dir / "hide")}
    said = project.run("report", env=env).expect(2).stderr
    assert f"report needs {module}" in said
    assert f"pip install -e '{CHECKOUT}[report]'" in said
    project.ok("metrics", "--help", env=env)


def test_named_metrics(project, report):
    shell = "echo 'step 1 loss 3 lr 0.5 acc 0.25'; echo 'step 2 loss 2 lr 0.125'; echo 'held-out acc 0.75'"
    project.add_run("job", shell=shell, progress_regex=r"acc (?P<accuracy_on_the_rest>\S+)")
    project.ok("up", "job")
    expected = {"lr": 0.125, "accuracy_on_the_rest": 0.75}
    assert project.status()["progress"]["metrics"] == expected
    assert project.ok("metrics", "--json").json()["stages"][0]["metrics"] == expected
    assert "  accuracy_on_the_rest: 0.75" in project.ok("metrics").stdout
    assert re.findall(r'aria-label="(.*?)"', report()) == ["Loss", *expected]
