"""The faults that take a moment. Each strikes at once, and records a Blow: the endings that it makes true.

A rank is frozen before it is killed, which settles who was first. A frozen rank is also what a hung collective call
is: it ends only if something kills it.
"""

import errno
import signal
import time
from typing import Any

from support import wait_until

from chaos_suite import victims
from chaos_suite.cases import FAULTS, MOMENTS, SECOND_MOMENTS, fault
from chaos_suite.places import DIRECT, SEVERAL_NODES
from chaos_suite.trial import NAME, PATIENCE_S, Blow, Ending, Trial
from chaos_suite.victims import Process

__all__ = ["FAULTS", "LOST", "STOPPED", "Blow", "failed", "frozen", "refused"]

STOPPED: Ending = {"state": "stopped", "failure": None}
LOST: Ending = {"state": "lost"}
HELD = ("loading", "training", "saving")
"""The moments at which the trainer waits for the fault."""
_AFTER_A_FAILURE = ("in-teardown", "in-retry", "in-resume")
_AFTER_A_STOP = ("in-teardown", "in-asked-save", "in-resume")


def failed(kind: str, **fields: Any) -> Ending:
    return {"state": "failed", "kind": kind, "rank": None, **fields}


def refused(code: int | None = None) -> Ending:
    return {"state": "none"} | ({"code": code} if code else {})


def frozen(process: Process | None) -> Process | None:
    return process if process and process.freeze() else None


def is_training(trial: Trial) -> bool:
    """Whether all ranks have started, and nothing is ending them."""
    now = trial.attempt()
    is_harmed = any(blow.lethal and now in blow.attempts for blow in trial.blows)
    has_erred = any(line.fields[1] != "done" for line in trial.lines(kind="exit", attempt=now))
    return len(trial.lines(kind="start", attempt=now)) == len(trial.ranks) and not (is_harmed or has_erred)


@fault("none", 4, ("training",))
def none(trial: Trial) -> None:
    trial.strike(Blow())


def _will_crash(trial: Trial) -> None:
    trial.setup.habits.crashes_at = trial.dice.choice([1, 2, 4, 5, 7])


@fault("crash", 4, ("loading",), prepare=_will_crash, leads_to=("in-retry", "in-resume"))
def crash(trial: Trial) -> None:
    """The trainer's own error, which quotes its secret. The ledger accounts for the ending."""
    trial.strike(Blow())


@fault("rank", 12, leads_to=_AFTER_A_FAILURE, comes_second=SECOND_MOMENTS)
def rank(trial: Trial) -> None:
    order = trial.dice.sample(trial.ranks, len(trial.ranks))
    if trial.case.second_moment == "in-teardown" and not trial.blows:
        order.sort(reverse=True)  # rank 0 is left to be torn down
    found = trial.watch_for(lambda: next(((one, p) for one in order if (p := frozen(trial.rank(one)))), None))
    if not found:
        return
    one, victim = found
    numbers = [signal.SIGKILL, signal.SIGSEGV, *[signal.SIGTERM] * (trial.setup.habits.on_term == "dies")]
    number, attempt = trial.dice.choice(numbers), int(victim.variables().get("CR_ATTEMPT", trial.attempt()))
    hung = one != order[-1] and not trial.case.second and trial.dice.random() < 0.15 and frozen(trial.rank(order[-1]))
    was_first = not (trial.lines(kind="term", attempt=attempt) and any(b.killed == attempt for b in trial.blows))
    ending = failed("signal", rank=one, node=trial.node_of(one), signal=number.name, exit_code=128 + number)
    trial.strike(Blow([ending] * was_first, lethal=True, killed=attempt, cuts_saves=one == 0 or bool(hung)))
    victim.send(number)
    victim.send(signal.SIGCONT)
    trial.note(f"sent {number.name} to rank {one}" + ", with its sibling frozen" * bool(hung))


def _outside_the_container(trial: Trial) -> None:
    """To kill a container is to destroy its disk, which is not a loss that any program could prevent."""
    if trial.setup.habits.out == "unmounted":
        trial.setup.habits.out = "relative"


@fault("supervisor", 5, prepare=_outside_the_container, leads_to=_AFTER_A_FAILURE[1:], comes_second=SECOND_MOMENTS)
def supervisor(trial: Trial) -> None:
    node, whole = trial.node_of(trial.dice.choice(trial.ranks)), trial.dice.random() < 0.3
    if found := trial.watch_for(lambda: trial.supervisor(node)):
        endings = [failed("signal", node=node), *[failed("start"), failed("build")] * (not is_training(trial))]
        trial.strike(Blow(endings, lethal=True, cuts_saves=True))
        for victim in found if whole else found[:1]:
            victim.send(signal.SIGKILL)
        trial.note(f"killed {'all' if whole else 'the first process'} of node {node}'s supervisor")


@fault("driver", 6, comes_second=SECOND_MOMENTS)
def driver(trial: Trial) -> None:
    if victim := frozen(trial.watch_for(trial.driver)):
        # Under Slurm the driver is the batch job, and the ranks end with it.
        under_slurm = "slurm" in trial.setup.keys
        is_lethal = under_slurm or not is_training(trial)
        # Training goes on without a driver, but nobody starts the evaluation of its last checkpoint.
        is_unfinished = is_lethal or any(stage.get("on_checkpoint") for stage in trial.setup.keys.get("stages", ()))
        trial.strike(Blow([LOST] * is_unfinished, lethal=is_lethal, cuts_saves=under_slurm))
        victim.send(signal.SIGKILL)
        trial.facts.add("unwatched")


@fault("cli", 4, tuple(MOMENTS), comes_second=SECOND_MOMENTS)
def cli(trial: Trial) -> None:
    """SIGKILL to `up` and its process group, as when a terminal's whole session is ended."""
    kinds = [event["event"] for event in trial.events("resumed", "ended", "driver", "submitted")]
    is_handed_over = kinds[-1:] in (["driver"], ["submitted"])
    if not trial.up.done:
        trial.strike(Blow([] if is_handed_over else [LOST, refused()]))
        trial.up.kill()
        trial.facts.add("unwatched")


def _two_ranks(trial: Trial) -> None:
    if trial.setup.ranks == 1 and not trial.setup.habits.torch:
        trial.setup.ranks, trial.setup.keys["gpus"] = 2, 2


@fault("driver+rank", 2, ("training", "saving"), prepare=_two_ranks, leads_to=("in-resume",))
def driver_and_rank(trial: Trial) -> None:
    """With no containerrun process alive, a crash must still stop its node."""
    one = trial.dice.choice(trial.ranks)
    if not (victim := frozen(trial.rank(one))):
        return
    ending = failed("signal", rank=one, node=trial.node_of(one), signal="SIGKILL")
    under_slurm = "slurm" in trial.setup.keys
    trial.strike(Blow([ending, *[LOST] * under_slurm], lethal=True, killed=1, cuts_saves=one == 0 or under_slurm))
    trial.facts.add("unwatched")
    trial.up.kill()
    boss = trial.driver()
    trial.require("status", boss and boss.send(signal.SIGKILL), "a run is training, and has no driver")
    victim.send(signal.SIGKILL)
    # Only the driver can carry a stop to a node that shares no files.
    if not trial.unshared:
        trial.pending.append(
            lambda: wait_until(lambda: not any(map(trial.rank, trial.ranks)), "ranks to end", PATIENCE_S)
        )


def _expect_no_step_lost(trial: Trial) -> None:
    """A stop asks a loop that listens to save, unless another fault comes in between."""
    habits, now, blows = trial.setup.habits, trial.attempt(), len(trial.blows)
    can_be_asked = habits.listens and habits.saving != "never" and (habits.torch or not trial.unshared)
    is_in_loop = any(line.fields[0].startswith("step") for line in trial.lines(kind="held", attempt=now))
    if not (can_be_asked and is_in_loop and len(trial.lines(kind="step", attempt=now)) > 2 and is_training(trial)):
        return

    def check() -> None:
        if len(trial.blows) == blows + 1:
            saved = [line.step for line in trial.lines(kind="saved", attempt=now)][-1:]
            reached = int(trial.lines(kind="step", attempt=now)[-1].fields[0])
            trial.require("checkpoints", saved == [reached], f"a stop at step {reached} left the checkpoint {saved}")

    trial.pending.append(lambda: (trial.finish(trial.up), check()))


@fault("down", 9, leads_to=_AFTER_A_STOP, comes_second=SECOND_MOMENTS)
def down(trial: Trial) -> None:
    is_second_stop = any(STOPPED in blow.endings and trial.attempt() in blow.attempts for blow in trial.blows)
    was_live = is_training(trial) and trial.lines(kind="held", attempt=trial.attempt())
    command = trial.start(
        "down", f"{NAME}:{trial.tag}" if trial.tag else NAME, *["--now"] * (trial.dice.random() < 0.15)
    )

    def check() -> None:
        code = trial.finish(command).code
        trial.require("status", code == 0 or not was_live, f"`down` of a live run exits {code}")
        if was_live:
            trial.require(
                "nothing-left", not any(map(trial.rank, trial.ranks)), "`down` returned before the ranks ended"
            )

    trial.pending.append(check)
    if "--now" not in command.argv:
        _expect_no_step_lost(trial)
    trial.strike(Blow([STOPPED], lethal=True, cuts_saves=is_second_stop))


@fault("interrupt", 4, HELD, leads_to=_AFTER_A_STOP, comes_second=("in-asked-save", "in-teardown"))
def interrupt(trial: Trial) -> None:
    """Ctrl-C or SIGTERM to the attached `up`."""
    if trial.up.done:
        return
    is_second_stop = any(STOPPED in blow.endings for blow in trial.blows)
    trial.pending.append(lambda: trial.finish(trial.up))
    _expect_no_step_lost(trial)
    trial.strike(Blow([STOPPED], lethal=True, cuts_saves=is_second_stop))
    trial.up.signal(trial.dice.choice([signal.SIGINT, signal.SIGTERM]))


def _listens(trial: Trial) -> None:
    trial.setup.habits.listens = trial.case.program != "sh"


@fault("save", 2.5, ("training",), prepare=_listens, leads_to=("in-asked-save",))
def save(trial: Trial) -> None:
    command, before = trial.start("save", NAME), len(trial.lines(kind="saved"))
    trial.strike(Blow())

    def check() -> None:
        has_saved = trial.finish(command).code == 0 and trial.setup.habits.saving != "never"
        trial.require(
            "status", not has_saved or trial.lines(kind="saved")[before:], "`save` exits 0, and none was made"
        )

    trial.pending.append(check)


@fault("second-up", 3, HELD)
def second_up(trial: Trial) -> None:
    flags = trial.dice.choice([[], ["--resume"], ["--overwrite"]])
    command = trial.start(*trial.up_words("-d", *flags))
    trial.strike(Blow())

    def check() -> None:
        code = trial.finish(command).code
        trial.require("healthy", code == 75, f"a second `up` of a live run exits {code}")

    trial.pending.append(check)


def _on_a_small_disk(trial: Trial) -> None:
    _outside_the_container(trial)
    trial.run_root = trial.rig.disk / "runs"


@fault("disk", 4, tuple(MOMENTS), prepare=_on_a_small_disk, leads_to=("in-resume",), comes_second=SECOND_MOMENTS)
def disk(trial: Trial) -> None:
    ballast = trial.rig.disk / "ballast"
    # With no room to set the last attempt's checkpoint aside, the next is not started.
    endings = [{"state": "failed", "cause": "disk"}, failed("start", cause="no-usable-checkpoint"), refused(2)]
    mend = lambda: ballast.unlink(missing_ok=True)  # noqa: E731
    blow = trial.strike(Blow(endings, lethal=True, cuts_saves=True, spoils_logs=True, mend=mend))
    blow.attempts = range(blow.attempts.start, 99)
    with ballast.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def _restart_docker(trial: Trial, node: str) -> None:
    """A Docker that was killed in a start forgets that shim, which is its own daemon and which only root can end."""
    trial.bed.start_docker(node)
    shims = [one for one in victims.processes(trial.bed.host(node)) if "containerd-shim" in one.argv[0]]
    known = {container["Id"] for container in trial.bed.docker(node).api.containers(all=True)}
    for shim in shims:
        if "-id" in shim.argv and not known.intersection(shim.argv):
            trial.note(f"ended a shim that Docker has forgotten: {shim.send(signal.SIGKILL)}")


@fault("dockerd", 3, tuple(MOMENTS), ("docker", *SEVERAL_NODES), _outside_the_container)
def dockerd(trial: Trial) -> None:
    node, soon_back = trial.dice.choice(trial.nodes).name, trial.dice.random() < 0.3
    endings = [] if is_training(trial) else [refused(69), failed("start"), failed("node_lost"), failed("build")]
    endings += [failed("signal")] * soon_back  # a dockerd that starts stops what it finds running
    blow = trial.strike(Blow(endings, lethal=bool(endings), cuts_saves=soon_back))
    trial.bed.testbed("kill-docker", node)
    if soon_back:
        _restart_docker(trial, node)
    else:
        blow.away, blow.mend = [node], lambda: _restart_docker(trial, node)


def _remote_node(trial: Trial) -> int:
    # The test bed cannot cut files off, so a Slurm driver on the cut node would go on writing the record.
    return 1 if trial.case.place == "slurm" else trial.dice.randrange(2)


@fault("cut", 6, tuple(MOMENTS), SEVERAL_NODES)
def cut(trial: Trial) -> None:
    """A cut that ends within node_timeout harms nothing."""
    case, node = trial.case, trial.nodes[_remote_node(trial)].name
    trial.strike(Blow([refused(69)]))
    trial.bed.testbed("cut", node)
    if case.moment == "training" and case.place != "slurm" and trial.dice.random() < 0.5:
        if trial.watch_for(lambda: trial.events("unreachable")):
            state = trial.run("status", NAME, "--json").json()["state"]
            trial.require("status", state == "unreachable", f"a node is cut off, and the state is {state}")
    else:
        time.sleep(trial.dice.uniform(0.1, 1))
    trial.bed.reconnect(node)


def _loses_nodes_soon(trial: Trial) -> None:
    trial.setup.keys |= {"node_timeout": "10s", "retries": None}


@fault("lose-node", 3, ("training", "saving", "ending"), SEVERAL_NODES, _loses_nodes_soon)
def lose_node(trial: Trial) -> None:
    name = trial.nodes[node := _remote_node(trial)].name
    ending = failed("node_lost", **({} if trial.case.place == "slurm" else {"node": node}))
    trial.strike(Blow([ending], lethal=True, spoils_logs=trial.unshared, away=[name], mend=trial.bed.heal))
    trial.bed.cut(name)


def _holds_cards(trial: Trial) -> None:
    trial.setup.keys.setdefault("gpus", 1)


@fault("bad-card", 2, ("training", "saving"), (*DIRECT, "slurm"), _holds_cards, leads_to=("in-resume",))
def bad_card(trial: Trial) -> None:
    """A rank is frozen, as one on a failed card would be. The program's own Xid must harm nothing."""
    one, state = trial.dice.choice(trial.ranks), trial.dice.choice(["lost", "ecc", "xid=79", "xid=48", "xid=31"])
    if not (victim := frozen(trial.rank(one))):
        return
    node, dies = trial.node_of(one), trial.dice.random() < 0.5
    taken = next(event for event in trial.events("gpus") if event["node"] == node)
    place = one % len(taken["uuids"])
    blamed = {"cause": "gpu-fault", "gpu": taken["uuids"][place], "node": node}
    endings = [failed("gpu", **blamed), *[failed("signal", rank=one, **blamed)] * dies] * (state != "xid=31")
    trial.strike(Blow(endings, bool(endings), 1 if endings else None, cuts_saves=one == 0, mend=trial.rig.mend_cards))
    if endings:  # a retry may have no other card, as within a Slurm job
        trial.strike(Blow([failed("start", cause="gpu-fault")]))
    trial.bed.testbed("gpu", trial.nodes[node].name, str(taken["indexes"][place]), state)
    trial.note(f"rank {one} is frozen, and its simulated card is {state}")
    if not endings or dies:
        victim.send(signal.SIGKILL if endings else signal.SIGCONT)
