"""Records runs that have passed pre-flight, and submits them or gives each a driver."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple

from containerrun.backends.base import Scheduler
from containerrun.code import freezing
from containerrun.driver.main import drive
from containerrun.driver.turn import enqueue
from containerrun.errors import Error
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.nodes.task import task_name
from containerrun.nodes.task_files import write_scripts
from containerrun.operations.resume import revision
from containerrun.operations.resume.revision import Revision
from containerrun.operations.start import interrupts
from containerrun.operations.start.detach import detach
from containerrun.operations.start.planning import Planned
from containerrun.plan.bind import Binding
from containerrun.plan.model import Plan
from containerrun.record import event_log, events, index, links, requests, variables
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, write_plan, write_whole
from containerrun.record.meta import meta_text
from containerrun.record.pinning import write_seen, write_shards
from containerrun.record.privacy import run_dir_mode
from containerrun.record.processes import ProcessId
from containerrun.record.states import State
from containerrun.secrets.references import Secrets


class Launch(NamedTuple):
    """A run to start or resume."""

    work: Planned | Revision
    scheduler: Scheduler
    secrets: Secrets
    queued: events.Queued | None = None
    """What it first waits for."""
    trial: events.Trial | None = None


def _new_run_dir(plan: Plan) -> RunDir:
    """Make an empty directory whose id sorts after those of the identity's earlier runs."""
    root = Path(plan.config.run_root)
    earlier = [name for name in index.listing(index.identity_folder(plan.identity)) if index.RUN_ID.fullmatch(name)]
    # Local time can step back: in autumn, or between a shell that sets TZ and cron.
    stamp = max([time.strftime("%Y%m%d_%H%M%S"), *(name[:15] for name in earlier)])
    stem = stamp + (f"_{plan.tag}" if plan.tag else "")
    taken = [name for name in earlier if name.startswith(stem)]
    number = 1
    while True:
        name = stem if number == 1 else f"{stem}_{number}"
        number += 1
        if all(index.age_order(name) > index.age_order(other) for other in taken):
            try:
                (root / name).mkdir(run_dir_mode(plan))
            except FileExistsError:
                continue
            return RunDir(root / name)


def _write_new_run(run: RunDir, planned: Planned) -> None:
    """Fill a new run's directory. plan.json is last: one that has it is a run, and must be whole enough to resume."""
    run.private.mkdir()
    run.git_ignore.write_text("*\n")
    if planned.code_from:
        origin = RunDir(planned.code_from)
        plan = freezing.from_run(origin, run, planned.plan, planned.source)
        for image in read_history(origin).images.values() if planned.is_rerun else ():
            event_log.append(run, events.ImageUsed(name=image.name, id=image.id, digest=image.digest, ids={}))
    else:
        plan = freezing.from_workspace(run, planned.plan, planned.source, planned.git, planned.secrets)
    if planned.scans:
        write_shards(run, planned.scans, planned.shard_table)
        write_seen(run, planned.selection)
    write_plan(run, plan)


def write_host_meta(run: RunDir) -> None:
    plan, stage = run.plan, run.plan.main_stage
    container = runtime_class(stage.runtime).container_name(plan, task_name(plan, stage, 1, plan.nodes[0]))
    first = {"host_launch_time": events.now(), "container_name": container, "name": plan.name, "tag": plan.tag}
    first |= {"image": stage.image_name, "git_commit": plan.git_commit}
    write_whole(run.host_meta, meta_text(Binding(plan, None, run.facts(1, stage.name)), first))


def _open(one: Launch, run: RunDir, kind: type[events.Opened]) -> None:
    must_build = run.plan.config.build and run.plan.build_stage.name not in read_history(run).finished
    phase = (
        State.QUEUED if one.queued or one.scheduler.batch.queues else State.BUILDING if must_build else State.RUNNING
    )
    index.register(run)
    event_log.append(run, kind(ProcessId.of(os.getpid()), phase))
    if one.trial:
        event_log.append(run, one.trial)


def _record(one: Launch, undo: ExitStack) -> RunDir:
    """Write a new run's record or a resume's changes, and put in `undo` the way back."""
    if isinstance(work := one.work, Revision):
        run = RunDir(work.run.path)
        revision.record(work, run, undo)
        if work.history.closed:
            undo.callback(index.mark_closed, run)
        requests.reset(run)  # before it is live again, or the last stop would count for this start
        _open(one, run, events.Resumed)
    else:
        run = _new_run_dir(work.plan)
        run.plan = work.plan
        undo.callback(shutil.rmtree, run.path)
        undo.callback(index.forget, copy(run))  # which keeps the plan, even if plan.json is never written
        write_host_meta(run)
        _open(one, run, events.Created)
        _write_new_run(run, work)  # its plan.json makes this a run, which must by then be listed and live
        variables.write(run)
        requests.reset(run)
    write_scripts(run)
    undo.callback(run.reserve.unlink, missing_ok=True)
    # Random, or a compressing file system would not keep the room.
    run.reserve.write_bytes(os.urandom(event_log.RESERVE_BYTES))
    return run


def _pin_images(run: RunDir, scheduler: Scheduler) -> None:
    """Record the images' ids now, as a tag may have moved on by the time that a queued run starts."""
    known = read_history(run).images
    for name, image in scheduler.known_hosts.get_images(known, lambda _: None).items():
        if name not in known:
            event_log.append(run, events.ImageUsed(name=name, id=image.id, digest=image.digest, ids={}))


def _hand_to_driver(one: Launch, run: RunDir, job: events.Submitted | None, private: list[int]) -> None:
    links.point(links.LATEST, run)  # on a resume too: the first `up` may have been killed before it did
    if job:
        event_log.append(run, job)
        return
    if one.queued:
        _pin_images(run, one.scheduler)
        enqueue(run, one.queued, one.secrets)
    else:
        detach(partial(drive, run, one.scheduler, one.secrets), run.driver_log, private)
    one.scheduler.gpus.hand_over()


def launch(
    launches: Iterable[Launch],
    *,
    private: Sequence[int] = (),
    submit_all: Callable[[list[RunDir]], list[events.Submitted]] | None = None,
    written: Callable[[Launch, RunDir], None] = lambda *_: None,
) -> list[RunDir]:
    """Record the runs, submit them, and return once each has a driver or a place in a queue.

    If one cannot be written or submitted, none is: new runs are removed, and resumed ones are put back.
    `private` are file descriptors that a driver must not keep. `written` is called with each run before any starts.
    """
    interrupts.hold()
    ready: list[tuple[Launch, RunDir]] = []
    with ExitStack() as undo:
        for one in launches:
            ready.append((one, run := _record(one, undo)))
            written(one, run)
        runs = [run for _, run in ready]
        jobs = submit_all(runs) if submit_all else [one.scheduler.batch.submit(run) for one, run in ready]
        undo.pop_all()
    for (one, run), job in zip(ready, jobs, strict=True):
        _hand_to_driver(one, run, job, list(private))
    return runs


def make_run_root(run_root: str) -> None:
    try:
        Path(run_root).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"run_root: cannot create {run_root}: {error.strerror}. Choose another.") from None
