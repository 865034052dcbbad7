"""The faults of real sites, and those that a run heals from. The trainer is held at a step, so it outlasts them."""

import os
import signal
import subprocess
import time
from collections.abc import Callable

from support import wait_until
from support.mounts import FileServer, whole_seconds

from chaos_suite import faults
from chaos_suite.cases import fault
from chaos_suite.faults import failed, frozen
from chaos_suite.places import DIRECT
from chaos_suite.trial import NAME, PATIENCE_S, Blow, Trial

_PAST_A_LEASE_S = 25
_TRAINING, _SHARED_NODES = ("training",), ("ssh", "slurm")


@fault("adoption", 1.5, _TRAINING, DIRECT)
def adoption(trial: Trial) -> None:
    trial.strike(Blow())
    trial.facts.add("unwatched")
    trial.up.kill()
    driver = trial.driver()
    trial.require("status", driver and driver.send(signal.SIGKILL), "a run is training, and has no driver")
    for _ in range(2):
        trial.start("wait", NAME)
    wait_until(lambda: len(trial.events("driver")) > 1, "a new driver", PATIENCE_S)
    time.sleep(1)
    trial.require("healthy", len(trial.events("driver")) == 2, "two commands both adopted the run")


@fault("frozen-driver", 0.7, _TRAINING, DIRECT)
def frozen_driver(trial: Trial) -> None:
    if driver := frozen(trial.driver()):
        trial.strike(Blow())
        time.sleep(trial.dice.uniform(0, 5))
        state = trial.run("status", NAME, "--json").json()["state"]
        driver.send(signal.SIGCONT)
        trial.require(
            "status", state == "running", f"the driver is frozen and the ranks live, and the state is {state}"
        )


def _ends_a_hang_soon(trial: Trial) -> None:
    trial.setup.habits.pause = trial.setup.habits.step_seconds
    trial.setup.keys["stall_timeout"] = "40s" if trial.setup.habits.torch else "20s"


@fault("hang", 0.6, _TRAINING, prepare=_ends_a_hang_soon)
def hang(trial: Trial) -> None:
    """The ranks of train.sh do not wait for each other, so all of those are frozen."""
    ranks = trial.ranks if trial.case.program == "sh" else [trial.dice.choice(trial.ranks)]
    if [one for one in ranks if frozen(trial.rank(one))]:
        endings = [failed("stall", rank=one) for one in (*ranks, *[None] * (len(ranks) > 1))]
        trial.strike(Blow(endings, lethal=True, killed=1, cuts_saves=0 in ranks))


@fault("truncated-log", 0.8, _TRAINING, ("host", "docker", *_SHARED_NODES))
def truncated_log(trial: Trial) -> None:
    trial.strike(Blow(spoils_logs=True))
    os.truncate(trial.path("rank0.log"), 0)


@fault("offline", 1, _TRAINING, ("ssh", "ssh-unshared"), lambda trial: trial.setup.keys.update(node_timeout="15s"))
def offline(trial: Trial) -> None:
    """The launching machine loses its network for longer than node_timeout."""
    trial.strike(Blow())
    trial.bed.testbed("cut", "login")
    time.sleep(40)
    trial.bed.reconnect("login")


@fault("controller", 2, ("training", "ending"), ("slurm",))
def controller(trial: Trial) -> None:
    def slurm_catches_up() -> None:
        """slurmstepd sleeps for a minute before it reports a step's end again to a controller that was down."""

        def steps() -> list[object]:
            return [one for node in trial.nodes for one in trial.processes(node) if "slurmstepd" in one.argv[0]]

        wait_until(lambda: not steps(), "slurmstepd to report the job's end", PATIENCE_S)

    trial.strike(Blow(away=[node.name for node in trial.nodes], mend=slurm_catches_up))
    with trial.bed.controller_down():
        time.sleep(trial.dice.uniform(1, _PAST_A_LEASE_S))


@fault("suspend", 2, _TRAINING, ("slurm",))
def suspend(trial: Trial) -> None:
    job, login = trial.events("submitted")[0]["job"], trial.project.host
    trial.strike(Blow())
    login.output("scontrol", "suspend", job)
    time.sleep(trial.dice.uniform(1, _PAST_A_LEASE_S))
    login.output("scontrol", "resume", job)


def _mount(trial: Trial, mount: os.PathLike[str], *source: str | os.PathLike[str]) -> None:
    """The hosts have a site's file system, and this process gets a plain view of it at the same path."""
    subprocess.run(["mount", *source, mount], check=True)
    trial.mounts.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
    trial.run_root = trial.rig.root / mount / "runs"


def _on_coarse_times(trial: Trial) -> None:
    mount = trial.mounts.enter_context(whole_seconds(trial.bed, trial.rig.root / "coarse"))
    _mount(trial, mount, "--", trial.nodes[0].output("findmnt", "-no", "SOURCE", mount).strip())


def _on_a_file_server(cache_seconds: int) -> Callable[[Trial], None]:
    def prepare(trial: Trial) -> None:
        server = trial.mounts.enter_context(FileServer(trial.bed, trial.rig.root / "nfs", cache_seconds))
        trial.file_server = server
        _mount(trial, server.mount, "--bind", server.export)

    return prepare


@fault("whole-seconds", 1, _TRAINING, _SHARED_NODES, _on_coarse_times)
def coarse_times(trial: Trial) -> None:
    trial.strike(Blow())
    time.sleep(_PAST_A_LEASE_S)


@fault("file-server", 1.5, _TRAINING, _SHARED_NODES, _on_a_file_server(1))
def file_server(trial: Trial) -> None:
    assert trial.file_server
    trial.strike(Blow())
    with trial.file_server.paused():
        time.sleep(60 if trial.dice.random() < 0.3 else trial.dice.uniform(1, _PAST_A_LEASE_S))


@fault("caching", 2, ("launch", "training", "ending"), _SHARED_NODES, _on_a_file_server(60))
def caching(trial: Trial) -> None:
    """Each host remembers missing names for a minute. That shows when one host has news for another."""
    trial.dice.choice([faults.none, faults.rank, faults.down, faults.supervisor])(trial)
