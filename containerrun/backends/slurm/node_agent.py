"""What srun starts on each node of a Slurm job. There it does what the driver does on its own machine.

prepare RUN_DIR ATTEMPT MASTER   print this node's GPUs and images
hold RUN_DIR ATTEMPT MASTER      the same, and then keep the GPUs claimed until stdin ends
run RUN_DIR ATTEMPT STAGE        run this node's task
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import msgspec

from containerrun import log
from containerrun.backends.base import read_task
from containerrun.backends.slurm import job_cards, lease, seats
from containerrun.backends.slurm.commands import is_this_job
from containerrun.backends.slurm.executor import REPORT_MARK, Report
from containerrun.errors import Error, Findings
from containerrun.gpu.cards import GpusBusy
from containerrun.gpu.samples import Sampler
from containerrun.log import passed_over
from containerrun.machines.local import LocalMachine
from containerrun.nodes.gpu_watch import taking_granted_cards, watch_here
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task
from containerrun.nodes.task_ending import stop_own_containers
from containerrun.plan.secrets import require_secrets, take_carried
from containerrun.record import requests
from containerrun.record.history import History, read_history
from containerrun.record.journal import read_journal
from containerrun.record.layout import RunDir
from containerrun.trainers.in_rank.shield import NOTICE, SHIELDED


def _prepare_node(node: Node, history: History, *, own_job: bool, holds: bool) -> None:
    count, findings = node.plan.config.gpus, Findings()
    for stage in node.container_stages:
        node.runtime(stage.runtime).check(stage, findings)
    findings.refuse()
    request = job_cards.request_for(node, own_job=own_job)
    try:
        if holds and request.granted and not own_job:
            job_cards.claim_in_allocation(node, request)
        node.prepare(history, request, exact_images=False)
    except GpusBusy as busy:
        raise Error(
            f"gpus: the run needs {count} of this allocation's, and {next(iter(busy.holders.values()))} leaves "
            f"{busy.free}. Wait for it, or start this run outside the allocation."
        ) from None


def prepare(run: RunDir, node: Node, master: str, *, holds: bool) -> Report:
    node.clear(run.plan.uid)
    stop_own_containers(node.machine, run)
    history = read_history(run)
    address = ""
    with passed_over(OSError):
        address = socket.gethostbyname(master)
    job = os.environ["SLURM_JOB_ID"]
    own_job = is_this_job(history.slurm_job)
    with taking_granted_cards(run, history, node):
        _prepare_node(node, history, own_job=own_job, holds=holds)
    # A port is not taken until the trainer listens, so each job starts looking at its own place, far from the next's.
    start = int(job) * 37 + (int(seat.name) * 1009 if (seat := seats.seat_of(history)) else 0)
    ports = node.machine.free_ports(len(run.plan.stages) + 1, start if own_job else None)
    return Report(node.rank, os.uname().nodename, node.gpus, node.images, address, ports)


def run_task(run: RunDir, node: Node, task: Task, started: Callable[[], None]) -> str:
    """Run the task to its end. Returns what went wrong beneath the supervisor, if anything."""
    stop_requested: list[int] = []

    def on_terminate(number: int, _: object) -> None:
        stop_requested.append(number)
        requests.post(task.folder.stop, NOTICE)  # at once: the ranks have the signal too, and wait to hear whose it is

    signal.signal(signal.SIGTERM, on_terminate)
    watch = watch_here(run, task)
    take_carried(run.plan)
    with lease.renewing(task.folder):
        node.start(task, require_secrets(run.plan))
    started()
    sample = partial(node.machine.sample, task.gpus)
    sampler = Sampler(run.gpu_metrics(node.rank), sample, run.plan.config.metrics_interval) if task.gpus else None
    renewed, stopped = 0.0, False
    while node.is_running(task):
        if time.monotonic() - renewed > lease.RENEW_SECONDS:
            renewed = time.monotonic()
            lease.renew(task.folder)
        # Ranks that can be asked to save are left to the driver, which stops them afterwards.
        must_stop = stop_requested and not (task.folder.path / SHIELDED).exists()
        if not stopped and (must_stop or requests.is_asked_to_stop(task.folder.stop)):
            stopped = True
            node.stop(task)
        time.sleep(0.1)
    # Slurm signals every process at once, so ranks may have died or saved and left before their supervisor hears.
    if stop_requested and read_journal(task.folder).stopping in ("", "failure"):
        with task.folder.journal.open("a") as journal:
            journal.write("stopping signal\n")
    if watch:
        watch.stop(look=not read_journal(task.folder).succeeded)
    if sampler:
        sampler.stop()
    runtime = node.runtime(task.runtime)
    if not stop_requested and (interruption := runtime.interruption(task)):
        # The engine removes the container once it is up. The driver would not wait that long to hear the cause.
        return interruption
    # After a failure, our silence lets the driver go on without waiting for a slow engine.
    with passed_over(Error), lease.renewing(task.folder) if read_journal(task.folder).succeeded else nullcontext():
        runtime.kill(task)
        stop_own_containers(node.machine, run, task.name)
    return ""


def main(mode: str, run_dir: str, attempt: str, word: str) -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    run = RunDir(run_dir)
    if not run.plan_file.exists():
        sys.exit(f"{os.uname().nodename} cannot see {run_dir}. Keep run_root on a file system that the nodes share.")
    log.start(run.activity_log)
    first = run.plan.nodes_of(run.plan.stage(word))[0] if mode == "run" else 0
    node = Node(run.plan, first + int(os.environ["SLURM_PROCID"]), LocalMachine())
    if mode in ("prepare", "hold"):
        try:
            report = prepare(run, node, word, holds=mode == "hold")
        except (Error, OSError) as error:
            report = Report(node.rank, os.uname().nodename, error=str(error))
        os.write(1, b"\n" + REPORT_MARK + msgspec.json.encode(report) + b"\n")
        if mode == "hold" and not report.error:
            sys.stdin.buffer.read()
    else:
        folder = run.task(int(attempt), word, node.rank)
        try:
            task = read_task(folder)
            with lease.held(task) as started:
                problem = run_task(run, node, task, started)
        except (Error, OSError) as error:
            problem = str(error)
        lease.end(folder, problem and f"on {os.uname().nodename}: {problem}")


if __name__ == "__main__":
    main(*sys.argv[1:])
