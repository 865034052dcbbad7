"""The rows on how cost grows: CPU time and peak memory at the usual size of the work, and at ten times that size.

Time is that of every process, the detached driver and the ranks too. Memory is the largest process's. Each size is
measured once, in a project of its own. The cost of the least possible work is subtracted before the two are compared,
since start-up would otherwise hide growth.
"""

import random
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from support import Host, Project

from bench_suite.figures import markdown, row
from bench_suite.workspace import HERE

HEAD = markdown(["what", "usual size", "ten times", "growth"], [])
_MOST_GROWTH = 12.5
"""Ten, and a quarter for the noise of two single measurements."""
_NOISE_SECONDS, _NOISE_MEGABYTES = 0.1, 2
_FILE_BYTES, _LINE_BYTES = 2000, 125
# Each attempt goes on from the last one's checkpoint, prints 100 steps, saves and crashes. The last succeeds.
_CRASHING = """
done=$(cat "${2:-/dev/null}")
end=$((${done:-0} + 100))
seq -f 'step %g loss 2.5' $((end - 99)) $end
echo $end >step_$end.pt
[ $end = $(($1 * 100)) ]
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def _together(*costs: Cost) -> Cost:
    return Cost(sum(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def _costs(project: Project, *words: str) -> list[Cost]:
    """Return the cost of the command, and that of what it left running."""
    metered = project.spawn(sys.executable, "-IS", HERE / "meter.py", project.program, *words)
    return [Cost(*numbers) for numbers in metered.wait(600).json()]


def _cost(project: Project, *words: str) -> Cost:
    return _together(*_costs(project, *words))


def _train(project: Project) -> Cost:
    """Detached, since an attached `up` would copy the log to its own output."""
    cost = _cost(project, "up", "job", "-d")
    assert project.events("ended")[-1]["state"] == "succeeded", project.run("status")
    return cost


def _snapshot(project: Project, files: int) -> dict[str, Cost]:
    """A first run, with no hash cached, of files that are in git."""
    for number in range(files):
        project.write(f"source/{number // 50}/{number}.py", f"x = {number}\n".ljust(_FILE_BYTES, "#").encode())
    project.add_run("job", gpus=1, command="true")
    git = "git init -q; git add .; git -c gc.auto=0 -c user.name=bench -c user.email=bench@localhost commit -qm start"
    project.spawn("sh", "-ec", git).wait().expect(0)
    return {"a run that freezes 5,000 files": _train(project)}


def _log(project: Project, megabytes: int) -> dict[str, Cost]:
    """The rank prints llm.c's step lines as fast as `cat` can."""
    rest = "(+0.10z)| norm 0.2749 (+0.10z)| lr 3.00e-04 | 100.00 ms | 45.0% bf16 MFU | 44478 tok/s"
    steps = max(100, megabytes * 10**6 // _LINE_BYTES)
    with (lines := project.root / "lines").open("w") as file:
        for step in range(1, steps + 1):
            file.write(f"step {step:4}/{steps} | loss {3 + random.random():.6f} {rest}\n")
    project.add_run("job", gpus=1, command=["cat", str(lines)])
    costs = {"a run that logs 30 MB": _train(project)}
    project.ok("report", "job")  # matplotlib makes its font cache once
    return costs | {f"its `{name}`": _cost(project, name, "job") for name in ("status", "metrics", "report")}


def _sweep(project: Project, trials: int) -> dict[str, Cost]:
    project.add_run("job", gpus=1, command="echo step 1/1 loss 2.${n}", params={"n": 0})
    queueing, running = _costs(project, "sweep", "job", f"n={','.join(map(str, range(1, trials + 1)))}", "-d")
    states = [project.events("ended", run)[-1]["state"] for run in project.run_dirs()]
    assert states == ["succeeded"] * trials, project.run("ps", "-a")
    comparing = _cost(project, "compare", "job")
    return {"queueing 24 trials": queueing, "running them": running, "their `compare`": comparing}


def _attempts(project: Project, attempts: int) -> dict[str, Cost]:
    project.script("train.sh", _CRASHING)
    resuming = {"checkpoint_glob": "step_*.pt", "resume_args": "${checkpoint}", "retries": 1}
    project.add_run("job", gpus=1, command=f"./train.sh {attempts}", **resuming)
    cost = _train(project)
    assert len(project.events("attempt_ended")) == attempts
    return {"a run of 10 attempts": cost}


def growth(costs: dict[int, Cost]) -> float:
    """Return what ten times the work multiplies the cost by, in time or in memory, whichever grows more.

    `costs` are by size: the least, the usual and the large. A difference within the noise counts as that noise.
    """
    least, usual, large = costs
    parts = zip(*costs.values(), (_NOISE_SECONDS, _NOISE_MEGABYTES), strict=True)
    most = max((ten - fixed) / max(one - fixed, noise) for fixed, one, ten, noise in parts)
    return max(1, 10 * most * (usual - least) / (large - least))


def _rows(measure: Callable[[Project, int], dict[str, Cost]], least: int, usual: int) -> Callable[..., Iterator[str]]:
    def rows(folder: Path) -> Iterator[str]:
        costs = {}
        for size in (least, usual, 10 * usual):
            with closing(Project(root := folder / f"growth{measure.__name__}{size}", Host())) as project:
                costs[size] = measure(project, size)
            shutil.rmtree(root)
        for what in costs[usual]:
            grown = growth({size: cost[what] for size, cost in costs.items()})
            verdict = f"{grown:.1f}x" + ": **missed**" * (grown > _MOST_GROWTH)
            yield row([what, str(costs[usual][what]), str(costs[10 * usual][what]), verdict])

    return rows


ROWS = {
    "growth-snapshot": _rows(_snapshot, 1, 5000),
    "growth-log": _rows(_log, 0, 30),
    "growth-attempts": _rows(_attempts, 1, 10),
    "growth-sweep": _rows(_sweep, 1, 24),
}
