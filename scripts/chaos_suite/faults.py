"""The faults. Each strikes, and says which endings would be true after what it did.

A rank is frozen before it is killed, and while a command is on its way. That settles who was first, so most faults
allow one ending only. A frozen rank is also what a hung collective call is: it ends only if something kills it.
"""

import errno
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from support import Result, wait_until

from chaos_suite import victims
from chaos_suite.trial import NAME, PATIENCE_S, Trial
from chaos_suite.victims import Process

Ending = dict[str, Any]
"""What `status --json` and its `failure` must hold. `none` is the state where there is no run, with `up`'s `code`."""

HEALTHY: Ending = {"state": "succeeded", "attempt": 1, "failure": None}
STOPPED: Ending = {"state": "stopped", "failure": None}
LOST: Ending = {"state": "lost"}


def failed(kind: str, **fields: Any) -> Ending:
    return {"state": "failed", "kind": kind, "rank": None, **fields}


def refused(code: int) -> Ending:
    return {"state": "none", "code": code}


@dataclass
class Blow:
    endings: list[Ending]
    landed: bool = True
    """False if the run had ended, or had yet to begin, when the fault came."""
    cli_killed: bool = False
    runs: int = 1
    away: list[str] = field(default_factory=list)
    """Nodes that nothing can reach or tidy until the fault is mended."""
    slurm_is_behind: bool = False
    """Slurm's own slurmstepd, and its listing of the job, stay until the fault is mended."""
    cuts_a_log: bool = False
    mend: Callable[[], object] = lambda: None


def missed() -> Blow:
    return Blow([HEALTHY], landed=False)


def frozen(process: Process | None) -> Process | None:
    return process if process and process.freeze() else None


def _all_started(trial: Trial) -> bool:
    return all(trial.printed(rank) for rank in trial.ranks)


def none(trial: Trial) -> Blow:
    trial.start()
    return Blow([HEALTHY])


def bad_input(trial: Trial) -> Blow:
    shard, required = min(trial.project.dir.glob("data/*train*")), trial.project.dir / "vocabulary.txt"
    whole = shard.read_bytes()
    shard.write_bytes(whole[: trial.dice.randrange(1, len(whole))])
    required.unlink()
    trial.start()
    said = trial.finish(trial.up).stderr
    assert shard.name in said and required.name in said, "the refusal does not list both problems"
    return Blow([refused(2)], mend=lambda: (shard.write_bytes(whole), required.touch()))


def rank(trial: Trial) -> Blow:
    trial.start()
    if trial.case.moment == "build" and (compiler := frozen(trial.compiler())):
        compiler.send(signal.SIGKILL)
        return Blow([failed("build")])
    one, sibling = trial.dice.choice(trial.ranks), trial.dice.choice(trial.ranks)
    number = trial.dice.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
    if not (victim := frozen(trial.watch_for(lambda: trial.rank(one)))):
        return missed()
    hung = sibling != one and frozen(trial.rank(sibling))
    victim.send(number)
    victim.send(signal.SIGCONT)
    trial.note(f"sent {number.name} to rank {one}" + (f", with rank {sibling} frozen" if hung else ""))
    return Blow([failed("signal", rank=one, node=trial.node_of(one), signal=number.name, exit_code=128 + number)])


def supervisor(trial: Trial) -> Blow:
    trial.start()
    one = 0 if trial.case.moment == "build" else trial.dice.choice(trial.ranks)
    node, whole = trial.node_of(one), trial.dice.random() < 0.3
    if not (found := trial.watch_for(lambda: trial.supervisor(node))):
        return missed()
    held = frozen(trial.rank(one) or (trial.compiler() if node == 0 else None))
    found = trial.supervisor(node) if held else found
    if not [victim for victim in (found if whole else found[:1]) if victim.send(signal.SIGKILL)]:
        return missed()
    trial.note(f"killed {'all' if whole else 'the first process'} of node {node}'s supervisor; frozen: {held}")
    endings = [failed("signal", node=node)]
    return Blow(endings if held else [*endings, failed("start"), HEALTHY])


def driver(trial: Trial) -> Blow:
    trial.start()
    victim = trial.watch_for(trial.driver)
    training = _all_started(trial)
    if not (victim and victim.send(signal.SIGKILL)):
        return missed()
    trial.note(f"killed the driver; all ranks had started: {training}")
    # Under Slurm the driver is the batch job, and the ranks end with it.
    return Blow([HEALTHY] if training and trial.case.place != "slurm" else [HEALTHY, LOST])


def driver_and_rank(trial: Trial) -> Blow:
    """With no containerrun process alive, a crash must still stop its node."""
    trial.start()
    one = trial.dice.choice(trial.ranks)
    if not (victim := frozen(trial.rank(one))):
        return missed()
    # Only the driver can carry a stop to a node that shares no files.
    if trial.node_of(sibling := one ^ 1) == trial.node_of(one) or not trial.unshared:
        frozen(trial.rank(sibling))
    trial.up.kill()
    boss = trial.driver()
    assert boss and boss.send(signal.SIGKILL), "a run is training, and has no driver"
    victim.send(signal.SIGKILL)
    trial.note(f"killed `up`, the driver, and then rank {one}, with rank {sibling} frozen")
    wait_until(lambda: not trial.rank(sibling), f"the supervisor to kill rank {sibling}", PATIENCE_S)
    ending = failed("signal", rank=one, node=trial.node_of(one), signal="SIGKILL")
    return Blow([ending, LOST] if trial.case.place == "slurm" else [ending], cli_killed=True)


def cli(trial: Trial) -> Blow:
    trial.start()
    handed_over = trial.events("driver", "submitted")
    if trial.up.done:
        return missed()
    trial.up.kill()
    trial.note("killed `up` and its process group")
    return Blow([HEALTHY] if handed_over else [HEALTHY, LOST, {"state": "none"}], cli_killed=True)


def _restart_docker(trial: Trial, node: str) -> None:
    """A Docker that was killed in a start forgets that shim, which is its own daemon and which only root can end."""
    trial.bed.start_docker(node)
    shims = [one for one in victims.processes(trial.bed.host(node)) if "containerd-shim" in one.argv[0]]
    known = {container["Id"] for container in trial.bed.docker(node).api.containers(all=True)}
    for shim in shims:
        if "-id" in shim.argv and not known.intersection(shim.argv):
            trial.note(f"ended a shim that Docker has forgotten: {shim.send(signal.SIGKILL)}")


def dockerd(trial: Trial) -> Blow:
    trial.start()
    node, soon_back = trial.dice.choice(trial.nodes).name, trial.dice.random() < 0.3
    training = _all_started(trial)
    trial.bed.testbed("kill-docker", node)
    trial.note(f"killed dockerd on {node}; all ranks had started: {training}; it is soon back: {soon_back}")
    endings = [HEALTHY] if training else [HEALTHY, refused(69), failed("start"), failed("node_lost")]
    if soon_back:
        _restart_docker(trial, node)
        return Blow([*endings, failed("signal"), failed("build")])  # a dockerd that starts stops what it finds running
    return Blow(endings, away=[node], mend=lambda: _restart_docker(trial, node))


def _remote_node(trial: Trial) -> int:
    # The test bed cannot cut files off, so a Slurm driver on the cut node would go on writing the record.
    return 1 if trial.case.place == "slurm" else trial.dice.randrange(2)


def cut(trial: Trial) -> Blow:
    """A cut that ends within node_timeout harms nothing."""
    trial.start()
    case, node = trial.case, trial.nodes[_remote_node(trial)].name
    trial.bed.testbed("cut", node)
    trial.note(f"cut {node} off")
    if case.moment == "training" and case.place != "slurm" and trial.dice.random() < 0.5:
        if trial.watch_for(lambda: trial.events("unreachable")):
            state = trial.run("status", NAME, "--json").json()["state"]
            assert state == "unreachable", f"a node is cut off, and the state is {state}"
    else:
        time.sleep(trial.dice.uniform(0.1, 1))
    trial.bed.reconnect(node)
    trial.note("reconnected it")
    return Blow([HEALTHY, refused(69)] if case.moment == "start-up" else [HEALTHY])


def lose_node(trial: Trial) -> Blow:
    trial.start()
    node = _remote_node(trial)
    held = frozen(trial.rank(0)) if trial.case.moment == "training" else None
    trial.bed.cut(name := trial.nodes[node].name)
    trial.note(f"cut {name} off for good")
    if held:
        held.send(signal.SIGCONT)
    unfinished = held and not trial.printed(0).count("done")
    endings = [failed("node_lost", **({} if trial.case.place == "slurm" else {"node": node}))]
    return Blow(endings if unfinished else [*endings, HEALTHY], away=[name], mend=trial.bed.heal)


def disk(trial: Trial) -> Blow:
    trial.start()
    ballast = trial.rig.disk / "ballast"
    with ballast.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    trial.note("filled the disk")
    endings = [HEALTHY, {"state": "failed", "cause": "disk"}]
    return Blow([*endings, refused(2)] if trial.case.moment in ("start-up", "launch") else endings, mend=ballast.unlink)


def _with_the_run_held(trial: Trial, *words: str) -> tuple[Result, bool]:
    """Run a command, and keep the run from finishing until it returns. Also says whether that was in time."""
    one, command = trial.dice.choice(trial.ranks), trial.project.start(*words)
    held = trial.watch_for(lambda: frozen(trial.rank(one)), during=command)
    result = trial.finish(command)
    if held:
        held.send(signal.SIGCONT)
    return result, bool(held)


def down(trial: Trial) -> Blow:
    trial.start()
    known = trial.events("driver", "submitted")
    result, held = _with_the_run_held(trial, "down", NAME)
    if result.code == 2 and not known:
        return missed()
    result.expect(0)
    assert not [rank for rank in trial.ranks if trial.rank(rank)], "`down` returned with ranks still running"
    may_have_finished = not held and trial.case.moment in ("training", "teardown")  # before a rank could be frozen
    return Blow([STOPPED, HEALTHY] if may_have_finished else [STOPPED])


def second_up(trial: Trial) -> Blow:
    trial.start()
    result, _ = _with_the_run_held(trial, "up", NAME, "-d")
    if result.code == 75:
        return Blow([HEALTHY])
    result.expect(0)
    if trial.case.moment == "start-up" and trial.finish(trial.up).code == 75:
        return Blow([HEALTHY], cli_killed=True)  # the second `up` won the race, and has detached
    first, second = (trial.project.events(run_dir=folder) for folder in trial.run_dirs())
    ended = [event["time"] for event in first if event["event"] == "ended" and event["state"] == "succeeded"]
    assert ended and ended[0] <= second[0]["time"], "two runs of one identity were live at once"
    return Blow([HEALTHY], landed=False, runs=2)


STRIKES: dict[str, Callable[[Trial], Blow]] = {
    "none": none,
    "bad-input": bad_input,
    "rank": rank,
    "supervisor": supervisor,
    "driver": driver,
    "driver+rank": driver_and_rank,
    "cli": cli,
    "dockerd": dockerd,
    "cut": cut,
    "lose-node": lose_node,
    "disk": disk,
    "down": down,
    "second-up": second_up,
}
