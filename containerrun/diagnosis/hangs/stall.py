"""Decides when a pause is a hang, from the steps, what the nodes have seen move, and the ranks' stacks."""

import math
import re
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from containerrun.diagnosis.activity import StageActivity
from containerrun.diagnosis.hangs.stacks import RankState, Stacks
from containerrun.diagnosis.hangs.verdict import verdict, waiting_ranks
from containerrun.nodes.activity_watch import Limits, NodeLook

_TIMES_THE_LONGEST = 10
_STUCK_WATCHER_SECONDS = 30
# These may wait for a long time with no sign: for a file server, or for another machine's compiler.
_SAVING = re.compile(r"torch/(serialization\.py|distributed/checkpoint/)|safetensors/|[:_]save[^/]*$")
_SLOW_WORK = re.compile(r"torch/(_dynamo/convert_frame|utils/cpp_extension)|[:_](up|down)load[^/]*$")


class Look(NamedTuple):
    at: float
    """By the stage's clock."""
    samples: dict[int, NodeLook | None]
    stacks: Stacks | None = None


class Evidence(Enum):
    AWAITED = auto()
    """Ranks have waited for an idle one, far longer than any pause so far."""
    CERTAIN = auto()
    NOTHING_MOVES = auto()
    ONLY_COMPUTES = auto()
    """Training had begun, and for the whole limit only the CPU was used. That may be work, so it is only told."""


class Stall(NamedTuple):
    evidence: Evidence
    seconds: float
    culprit: RankState | None = None
    why: str = ""


def _is_in(rank: RankState, pattern: re.Pattern[str]) -> bool:
    frames = [frame for process in (rank.main, rank.worker) if process for frame in process.frames]
    return any(pattern.search(f"{frame.file}/:{frame.function}") for frame in frames)


def is_saving(rank: RankState) -> bool:
    return _is_in(rank, _SAVING)


class Judge:
    """Applies a stage's limits to one look after another."""

    def __init__(self, activity: StageActivity, limits: Limits) -> None:
        self._activity, self._limits = activity, limits
        self._collectives: tuple[float, object] | None = None
        self._first_read: dict[int, tuple[float, float]] = {}
        self.seconds_left = math.inf
        """Until the next limit would be reached, as of the last look."""

    @property
    def interval(self) -> float:
        """The seconds between two looks, and of a pause that is not worth one."""
        return min(self._limits.minute, self._limits.longest) / 6

    def _sample(self, look: Look, node: int) -> NodeLook:
        if not (sample := look.samples[node]):
            # The node cannot look, so only a limit that the user gave is applied, to the logs' silence.
            still = 0 if self._limits.is_default else self._activity.silent_seconds
            return NodeLook(still=still, is_sure=still > _STUCK_WATCHER_SECONDS)
        if self._first_read.get(node, (None,))[0] != sample.at:
            self._first_read[node] = sample.at, look.at
        if (age := look.at - self._first_read[node][1]) < _STUCK_WATCHER_SECONDS:
            return sample
        # A dead file server holds up the watcher with the ranks.
        still = min(sample.still + age, self._activity.silent_seconds)
        return replace(sample, still=still, calm=0, computed={}, certain="", is_sure=True)

    def _waiting(self, look: Look, still: float) -> list[RankState]:
        """List the ranks that wait in a collective. A change in who waits, or in the counts, is movement."""
        if not look.stacks or look.stacks.silent_nodes:
            return []
        ranks, waiting = look.stacks.ranks, waiting_ranks(look.stacks.ranks)
        state, before = (waiting, [rank.main.collectives for rank in ranks]), self._collectives
        if before and look.at - before[0] <= still and state != before[1]:
            self._activity.note_movement()
        self._collectives = look.at, state
        return [rank for rank in ranks if rank.rank in waiting]

    def _awaited(self, stacks: Stacks, waiting: list[RankState], seconds: float) -> Stall | None:
        culprit = verdict(stacks).culprit
        if len(waiting) == len(stacks.ranks):
            # Only a stack shows that a socket's other end is a rank. At the start, they may wait for one yet to come.
            is_hung = self._activity.has_stepped and all(rank.main.frames for rank in waiting)
        else:
            is_hung = culprit is not None and not (is_saving(culprit) or _is_in(culprit, _SLOW_WORK))
        return Stall(Evidence.AWAITED, seconds, culprit) if is_hung else None

    def find(self, look: Look) -> Stall | None:
        limits, activity = self._limits, self._activity
        samples = {node: self._sample(look, node) for node in look.samples}
        still = min([look.at - activity.progress_at, *(sample.still for sample in samples.values())])
        waiting = self._waiting(look, still)
        # Under NCCL, a rank that waits spins.
        spinning = {(rank.node, rank.main.pid) for rank in waiting}
        computed = [
            seconds
            for node, sample in samples.items()
            for pid, seconds in sample.computed.items()
            if (node, pid) not in spinning
        ]
        quiet = min(still, look.at - activity.moved_at, *(computed if limits.counts_cpu else ()))
        idle = min([quiet, *computed, *(sample.calm for sample in samples.values())])
        # A node dates the last step's own work up to one look late, and what it has seen is up to one look old.
        since_step = look.at - max(activity.progress_at, activity.moved_at)
        idle = since_step if since_step - idle <= limits.minute / 10 else idle
        patience = max(limits.minute, _TIMES_THE_LONGEST * activity.longest_pause)
        left = limits.longest - quiet, patience - idle, limits.minute * 2 / 3 - quiet
        self.seconds_left = min((seconds for seconds in left if seconds > 0), default=math.inf)
        why = next((sample.certain for sample in samples.values() if sample.certain), "")
        is_suspect = activity.has_stepped and still >= max(limits.longest, 30 * limits.minute, patience)
        only_computes = Stall(Evidence.ONLY_COMPUTES, still) if is_suspect else None
        if not all(sample.is_sure for sample in samples.values()):
            return only_computes
        if why and quiet >= min(limits.longest, limits.minute * 2 / 3):
            return Stall(Evidence.CERTAIN, quiet, why=why)
        if quiet >= limits.longest:
            return Stall(Evidence.NOTHING_MOVES, limits.longest)
        if look.stacks and waiting and idle >= patience:
            return self._awaited(look.stacks, waiting, idle)
        return only_computes
