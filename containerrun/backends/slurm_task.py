"""What srun starts on each node of a Slurm job. There it does what the driver does on its own machine.

prepare RUN_DIR ATTEMPT MASTER   print this node's GPUs and images
run RUN_DIR ATTEMPT STAGE        run this node's job
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

import msgspec

from containerrun.backends.job import Job
from containerrun.backends.local import LocalMachine
from containerrun.backends.node import Node
from containerrun.backends.runtime import image_name
from containerrun.backends.slurm_steps import REPORT_MARK, Report
from containerrun.config.secrets import read_secrets
from containerrun.errors import Error, Findings
from containerrun.gpu import cards
from containerrun.gpu.sampler import Sampler
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, write_whole


def _gpus_of_task(node: Node) -> list[cards.Gpu]:
    """With device cgroups both NVML and CUDA_VISIBLE_DEVICES count from 0; without, both count the whole node."""
    count = node.plan.config.gpus
    assert isinstance(count, int)
    found = cards.visible(node.machine.gpus(), os.environ.get("CUDA_VISIBLE_DEVICES", "")) if count else []
    if len(found) < count:
        raise Error(
            f"gpus: the run needs {count} on each node, but Slurm gave {len(found)}. Ask for more, or lower it."
        )
    return found[:count]


def prepare(run: RunDir, node: Node, master: str) -> Report:
    node.clear(run.plan.uid)
    history, findings = read_history(run), Findings()
    for stage in node.container_stages:
        node.runtime(stage.runtime).check(stage, findings)
        findings.refuse()
        known = history.images.get(image_name(stage), {})
        node.get_image(stage, lambda _: None, known.get("ids", {}).get(os.uname().nodename, ""))
    address = ""
    with suppress(OSError):
        address = socket.gethostbyname(master)
    port = node.machine.free_port(int(os.environ["SLURM_JOB_ID"]))
    return Report(node.rank, os.uname().nodename, _gpus_of_task(node), node.images, address, port)


def run_job(run: RunDir, node: Node, job: Job) -> None:
    stop_requested: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_requested.append(number))
    job.folder.lease.touch()
    node.start(job, read_secrets(run.plan.config))
    sample = partial(node.machine.sample, job.gpus)
    sampler = Sampler(run.gpu_metrics(node.rank), sample, run.plan.config.metrics_interval) if job.gpus else None
    renewed, stopped = 0.0, False
    while node.is_running(job):
        if time.monotonic() - renewed > 0.5:
            renewed = time.monotonic()
            with suppress(OSError):
                job.folder.lease.touch()
        if not stopped and (stop_requested or job.folder.stop.exists()):
            stopped = True
            node.stop(job)
        time.sleep(0.1)
    if sampler:
        sampler.stop()
    with suppress(Error):
        node.runtime(job.runtime).kill(job)


def main(mode: str, run_dir: str, attempt: str, word: str) -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    run = RunDir(run_dir)
    node = Node(run.plan, int(os.environ["SLURM_PROCID"]), LocalMachine())
    if mode == "prepare":
        try:
            report = prepare(run, node, word)
        except (Error, OSError) as error:
            report = Report(node.rank, os.uname().nodename, error=str(error))
        os.write(1, b"\n" + REPORT_MARK + msgspec.json.encode(report) + b"\n")
    else:
        folder, problem = run.job(int(attempt), word, node.rank), ""
        try:
            run_job(run, node, msgspec.json.decode(folder.spec.read_bytes(), type=Job))
        except (Error, OSError) as error:
            problem = f"on {os.uname().nodename}: {error}"
        with suppress(OSError):
            write_whole(folder.gone, problem)


if __name__ == "__main__":
    main(*sys.argv[1:])
