"""The moment a run starts or resumes: its record is opened, and its driver is detached or submitted."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from containerrun.actions.detach import detach
from containerrun.actions.preflight import in_allocation
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm.allocation import Allocation
from containerrun.backends.slurm.batch_script import batch_script
from containerrun.backends.slurm.executor import SlurmExecutor
from containerrun.config.schema import BUILD
from containerrun.driver.main import drive
from containerrun.errors import Error
from containerrun.nodes.task import SCRIPTS, container_name, task_name
from containerrun.plan.make import Planned
from containerrun.record import create, event_log, events, index, links
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, size_of, write_whole
from containerrun.record.processes import ProcessId
from containerrun.record.states import State


class _Submitted(NamedTuple):
    job: str
    slurm_log_size: int


def _equip(run: RunDir) -> None:
    for name, text in SCRIPTS.items():
        write_whole(run.private / name, text)
    run.reserve.write_bytes(
        os.urandom(event_log.RESERVE_BYTES)
    )  # random, or a compressing file system would not keep it
    run.stop_request.unlink(missing_ok=True)


def _open(run: RunDir, kind: type[events.Opened]) -> None:
    """Until there is a driver, this process is what keeps the run live."""
    plan = run.plan
    phase = State.BUILDING if plan.config.build and BUILD not in read_history(run).finished else State.RUNNING
    phase = State.QUEUED if plan.config.slurm and not in_allocation() else phase
    index.register(run)
    event_log.append(run, kind(ProcessId.of(os.getpid()), phase))


def _submit(run: RunDir) -> _Submitted | None:
    if not run.plan.config.slurm or in_allocation():
        return None
    write_whole(run.batch_script, script := batch_script(run.plan, str(run.path), str(run.slurm_log)))
    size = size_of(run.slurm_log)
    return _Submitted(slurm.submit(script), size)


def _hand_to_driver(
    run: RunDir, job: _Submitted | None, executor: DirectExecutor | None, secrets: dict[str, str], private: list[int]
) -> None:
    if job:
        event_log.append(run, events.Submitted(*job))
    elif executor:
        detach(lambda started: drive(run, executor, secrets, None, started), run.driver_log, private)
        executor.hand_over()
    else:
        steps, allocation = SlurmExecutor(run.plan), Allocation(run, ours=False)
        detach(lambda started: drive(run, steps, secrets, allocation, started), run.driver_log, private)


def start_new(planned: Planned, executor: DirectExecutor | None, private: list[int]) -> RunDir:
    """`private` are file descriptors that the driver must not keep."""
    plan, stage = planned.plan, planned.plan.main_stage
    run = create.new_run_dir(plan)
    run.plan = plan
    try:
        name = container_name(plan, task_name(plan, stage.name, 1, plan.nodes[0]))
        create.write_host_meta(run, name if stage.runtime == "docker" else "")
        _open(run, events.Created)
        create.write_record(run, planned)  # its plan.json makes this a run, which must by then be listed and live
        _equip(run)
        job = _submit(run)
    except BaseException:
        run.plan = plan
        index.forget(run)
        shutil.rmtree(run.path)
        raise
    links.point(links.LATEST, run)
    _hand_to_driver(run, job, executor, planned.secrets, private)
    return run


def resume(run: RunDir, executor: DirectExecutor | None, secrets: dict[str, str], private: list[int]) -> None:
    job = _submit(run)  # first, so that a refusal leaves the record as it was
    _equip(run)
    _open(run, events.Resumed)
    links.point(links.LATEST, run)  # the first `up` may have been killed before it did
    _hand_to_driver(run, job, executor, secrets, private)


def make_run_root(run_root: str) -> None:
    try:
        Path(run_root).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"run_root: cannot create {run_root}: {error.strerror}. Choose another.") from None
