import json
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_run
from containerrun.cli.views.log_stream import LogStream, current_stage
from containerrun.errors import Error
from containerrun.operations.follow import follow as follow_runs
from containerrun.plan import suggested
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.text import suggestion


def _choose_stage(status: Status, stream: LogStream, given: str | None, ranks: tuple[int, ...]) -> str:
    run = status.run
    names = [stage.name for stage in run.plan.stages]
    if given is not None and given not in names:
        raise Error(
            f"--stage: {run.label} has no stage {given}. {suggestion(given, names, 'It has: ' + ', '.join(names))}"
        )
    candidates = [given or current_stage(run, status.history)]
    # A pipeline's last stage may be a chore with one process, so look for the ranks in the others.
    candidates += [] if given else [name for name in reversed(names) if name in status.history.stages] + names
    for name in candidates:
        if set(ranks) <= set(stream.ranks_in(name)):
            return name
    have = stream.ranks_in(candidates[0])
    missing = ", ".join(str(rank) for rank in ranks if rank not in have)
    if run.plan.stage(candidates[0]).launcher == "own":
        raise Error(
            f"--rank: the command of {run.label} starts its own ranks, so those of a node share one log. "
            f"`{suggested.command(run.plan.file, 'logs', run.label, '--all')}` shows rank {missing} with the others."
        )
    raise Error(
        f"--rank: {run.label} has no rank {missing}." + (f" Its ranks are {have[0]} to {have[-1]}." if have else "")
    )


def _marked(stream: LogStream, chunks: Iterator[bytes], told: dict[str, Any], **more: str) -> Iterator[bytes]:
    """Put a line before each chunk, with its size and the marks that have changed. `logs -f` on a laptop reads them."""
    for chunk in chain([b""], chunks):
        told |= (new := {name: mark for name, mark in (stream.marks() | more).items() if told.get(name) != mark})
        if chunk or new:
            yield json.dumps([len(chunk), new]).encode() + b"\n" + chunk


@click.command("logs", epilog=options.example("logs --rank 1", "logs nanochat --stage pretrain --all -f"))
@options.run_argument
@click.option("--rank", "ranks", metavar="R", type=int, multiple=True, help="Print this rank. Default: the first.")
@click.option("--all", "every_rank", is_flag=True, help="Print every rank.")
@click.option("--stage", metavar="S", help="Print this stage, and not the one that is running or failed.")
@click.option("--build", is_flag=True, help="Print the build's output.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends, from one stage into the next.")
@click.option("--tail", metavar="N", type=click.IntRange(min=0), help="Start at the last N lines.")
@click.option("--marks", hidden=True)
@options.common
def command(
    run: str | None,
    ranks: tuple[int, ...],
    every_rank: bool,
    stage: str | None,
    build: bool,
    follow: bool,
    tail: int | None,
    marks: str | None,
) -> None:
    """Print RUN's log. One rank prints its bytes as written; several get a prefix."""
    observer, told = Observer(), json.loads(marks or "{}")
    status = observer.status(select_run(told.get("run", run), observer))
    if build and not status.run.plan.config.build:
        raise Error(f"--build: {status.run.label} has no [build].")
    stream = LogStream(status.run, sorted(set(ranks)), every_rank=every_rank)
    first = status.run.plan.build_stage.name if build else _choose_stage(status, stream, stage, ranks)
    stream.go_on_from({name: mark for name, mark in told.items() if "/" in name})
    stream.add(first := told.get("first", first), tail)
    if not (build or follow) and first not in status.history.stages:
        see_build = suggested.command(status.run.plan.file, "logs", status.run.label, "--build")
        hint = f" `{see_build}` shows the build." if status.run.plan.config.build else ""
        Messages().say(f"{status.run.label} has not started those ranks.{hint}")
    one_stage = build or stage is not None
    for [now] in follow_runs(observer, [status]):
        is_over = not (follow and now.is_live) or (one_stage and first in now.history.finished)
        if follow and not one_stage:
            stream.follow_into_later_stages(now.history)
        stream.follow_new_ranks()
        chunks = stream.read(final=is_over)
        if marks:
            chunks = _marked(stream, chunks, told, run=str(now.run.path), first=first)
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
        if is_over:
            return
