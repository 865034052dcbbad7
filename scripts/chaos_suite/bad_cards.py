"""A simulated card fails while the run trains."""

import signal

from support import wait_until

from chaos_suite.faults import HEALTHY, Blow, failed, missed
from chaos_suite.trial import PATIENCE_S, Trial


def bad_card(trial: Trial) -> Blow:
    """A rank is held, as one on a failed card would be. The program's own Xid must harm nothing."""
    trial.start()
    rank, state = trial.dice.choice(trial.ranks), trial.dice.choice(["lost", "ecc", "xid=79", "xid=48", "xid=31"])
    if not ((victim := trial.rank(rank)) and victim.freeze()):
        return missed()
    node = trial.node_of(rank)
    taken = next(event for event in trial.events("gpus") if event["node"] == node)
    place = rank % len(taken["uuids"])
    trial.bed.testbed("gpu", trial.nodes[node].name, str(taken["indexes"][place]), state)
    trial.note(f"rank {rank} is frozen, and its simulated card is {state}")
    if state == "xid=31":
        victim.send(signal.SIGCONT)
        return Blow([HEALTHY])
    if dies := trial.dice.random() < 0.5:
        victim.send(signal.SIGKILL)
    wait_until(lambda: trial.events("attempt_ended"), "the fault to end the attempt", PATIENCE_S)
    blamed = {"cause": "gpu-fault", "gpu": taken["uuids"][place], "node": node}
    endings = [failed("gpu", **blamed), *[failed("signal", rank=rank, **blamed)] * dies]
    return Blow(endings, mend=trial.rig.mend_cards)


STRIKES = {"bad-card": bad_card}
