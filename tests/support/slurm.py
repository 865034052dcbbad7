"""Slurm's own commands, and the demo as a two-node job, for tests on the login node."""

import re

from support.waiting import wait_until

FOR_EVER = "echo ready; sleep infinity"


def slurm(project, *argv, **options):
    """The output of a Slurm command, run as the project's user."""
    return project.spawn(*argv, **options).wait().expect(0).stdout.strip()


def submit(project, name, *args, **options):
    """Start a run, and return its job's id."""
    return re.search(r"submitted Slurm job (\d+)", project.ok("up", name, "-d", *args, **options).stderr)[1]


def job_state(project, job):
    return slurm(project, "squeue", "-h", "-t", "all", "-j", job, "-o", "%T")


def wait_for_job(project, job, state):
    wait_until(lambda: job_state(project, job) == state, lambda: f"{state}, not {job_state(project, job)}")


def count_calls(project, program):
    """Put a recorder in front of the real program, and return a function that lists its calls so far."""
    calls = project.write(project.root / f"{program}.calls")
    project.script(project.bin / program, f'echo "$*" >>{calls}; exec /usr/bin/{program} "$@"')
    return lambda: calls.read_text().splitlines()


def add_demo(project, name, **keys):
    """The demo on two nodes. Its first attempt is slow, so that a test can interrupt it, and later ones are quick."""
    slow_at_first = '[ "$CR_ATTEMPT" != 1 ] || export DEMO_STEP_MS=1000'
    keys = {"slurm": {}, "prelude": slow_at_first, "params": {"checkpoint_every": 2}, "data": {"epochs": 1}} | keys
    project.add_run(name, extends="demo", nodes=2, ranks_per_node=1, **keys)


def final_weights(project, name):
    """The checksum that both ranks of a finished run of the demo agree on."""
    run_dir = project.run_dir(name)
    (checksum,) = {re.search(r"done, weights checksum (\w+)", project.log(rank, run_dir))[1] for rank in (0, 1)}
    return checksum


def undisturbed_weights(project):
    project.ok("up", "demo", "--set", "data.epochs=1")
    return final_weights(project, "demo")


def wait_for_checkpoint(project, name):
    project.wait_for_log("step    3/", run_dir=project.run_dir(name))
