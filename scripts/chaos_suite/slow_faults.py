"""The faults of real sites, and those that a run heals from. Most hold a rank still, so that the run outlasts them."""

import os
import signal
import time
from collections.abc import Callable
from functools import wraps

from support import wait_until

from chaos_suite import faults
from chaos_suite.faults import HEALTHY, Blow, failed, frozen, missed
from chaos_suite.trial import NAME, PATIENCE_S, Trial

_PAST_A_LEASE_S = 25


def with_a_rank_held(strike: Callable[[Trial], Blow]) -> Callable[[Trial], Blow]:
    @wraps(strike)
    def held_and_struck(trial: Trial) -> Blow:
        trial.start()
        if not (held := frozen(trial.rank(trial.dice.choice(trial.ranks)))):
            return missed()
        blow = strike(trial)
        held.send(signal.SIGCONT)
        return blow

    return held_and_struck


@with_a_rank_held
def adoption(trial: Trial) -> Blow:
    trial.up.kill()
    driver = trial.driver()
    assert driver and driver.send(signal.SIGKILL), "a run is training, and has no driver"
    for _ in range(2):
        trial.project.start("wait", NAME)
    wait_until(lambda: len(trial.events("driver")) > 1, "a new driver", PATIENCE_S)
    time.sleep(1)
    assert len(trial.events("driver")) == 2, "two commands both adopted the run"
    return Blow([HEALTHY], cli_killed=True)


@with_a_rank_held
def frozen_driver(trial: Trial) -> Blow:
    driver = frozen(trial.driver())
    assert driver, "a run is training, and has no driver"
    time.sleep(trial.dice.uniform(0, 5))
    state = trial.run("status", NAME, "--json").json()["state"]
    driver.send(signal.SIGCONT)
    assert state == "running", f"the driver is frozen and the ranks live, and the state is {state}"
    return Blow([HEALTHY])


def hang(trial: Trial) -> Blow:
    trial.start()
    rank = trial.dice.choice(trial.ranks)
    return Blow([failed("stall", rank=rank)]) if frozen(trial.rank(rank)) else missed()


@with_a_rank_held
def truncated_log(trial: Trial) -> Blow:
    os.truncate(trial.path("rank0.log"), 0)
    return Blow([HEALTHY], cuts_a_log=True)


@with_a_rank_held
def offline(trial: Trial) -> Blow:
    """The launching machine loses its network for longer than node_timeout."""
    trial.bed.testbed("cut", "login")
    time.sleep(40)
    trial.bed.reconnect("login")
    return Blow([HEALTHY])


def controller(trial: Trial) -> Blow:
    trial.start()
    with trial.bed.controller_down():
        time.sleep(trial.dice.uniform(1, _PAST_A_LEASE_S))

    def slurm_catches_up() -> None:
        """slurmstepd sleeps for a minute before it reports a step's end again to a controller that was down."""
        wait_until(lambda: not trial.has_slurm_steps(), "slurmstepd to report the job's end", PATIENCE_S)

    return Blow([HEALTHY], slurm_is_behind=True, mend=slurm_catches_up)


@with_a_rank_held
def whole_seconds(_: Trial) -> Blow:
    time.sleep(_PAST_A_LEASE_S)
    return Blow([HEALTHY])


@with_a_rank_held
def file_server(trial: Trial) -> Blow:
    assert trial.file_server
    seconds = 60 if trial.dice.random() < 0.3 else trial.dice.uniform(1, _PAST_A_LEASE_S)
    trial.note(f"the file server pauses for {seconds:.0f} s")
    with trial.file_server.paused():
        time.sleep(seconds)
    return Blow([HEALTHY])


def caching(trial: Trial) -> Blow:
    """Each host remembers missing names for a minute. That shows when one host has news for another."""
    return trial.dice.choice([faults.none, faults.rank, faults.down, faults.supervisor])(trial)


@with_a_rank_held
def suspend(trial: Trial) -> Blow:
    job, login = trial.events("submitted")[0]["job"], trial.project.host
    login.output("scontrol", "suspend", job)
    time.sleep(trial.dice.uniform(1, _PAST_A_LEASE_S))
    login.output("scontrol", "resume", job)
    return Blow([HEALTHY])


STRIKES: dict[str, Callable[[Trial], Blow]] = {
    "adoption": adoption,
    "frozen-driver": frozen_driver,
    "hang": hang,
    "truncated-log": truncated_log,
    "offline": offline,
    "suspend": suspend,
    "controller": controller,
    "whole-seconds": whole_seconds,
    "file-server": file_server,
    "caching": caching,
}
