"""Decides, from steps and events alone, the order of checkpoints, which to fall back to and which to remove."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from containerrun.record import events
from containerrun.record.events import Event
from containerrun.trainers.base import Checkpoint

Version = tuple[str, float]
"""A path and its time, which tells one writing of it from another."""
MOST_FALLBACKS = 2
MOST_BLIND_RESETS = 10
_BEST = re.compile(r"(?i)(?<![a-z])best[^/]*$")


def version(checkpoint: Checkpoint) -> Version:
    return checkpoint.path, checkpoint.modified


def is_named_best(path: str) -> bool:
    return bool(_BEST.search(path))


def foreign_at_last_start(starts: list[events.StageStarted]) -> set[Version]:
    """Adds up the foreign checkpoints, of which each start records only the changes."""
    foreign: dict[str, float] = {}
    for start in starts:
        for path in list(foreign) if start.no_longer_foreign is None else start.no_longer_foreign:
            foreign.pop(path, None)
        foreign.update(start.foreign_checkpoints)
    return set(foreign.items())


def in_order(found: list[Checkpoint], written: Mapping[Version, float]) -> list[Checkpoint]:
    """Sorts by step, oldest first. One with no step follows those that were written before it.

    `written` has the time that a file had when we first saw it, where it has since been touched or copied.
    """

    def time_of(checkpoint: Checkpoint) -> float:
        return written.get(version(checkpoint), checkpoint.modified)

    numbered = sorted((time_of(checkpoint), checkpoint.step) for checkpoint in found if checkpoint.step is not None)
    times = [time for time, _ in numbered]
    reached = [-1, *accumulate((step for _, step in numbered), max)]

    def place(checkpoint: Checkpoint) -> tuple[int, bool, float, str]:
        time, step = time_of(checkpoint), checkpoint.step
        return reached[bisect_right(times, time)] if step is None else step, step is None, time, checkpoint.path

    return sorted(found, key=place)


def in_resuming_order(ordered: list[Checkpoint]) -> list[Checkpoint]:
    """Puts the first choice first, and keeps one a step: another rank's file is nothing to fall back to.

    best.pt may have been written last, but it holds an earlier step, or only weights.
    """
    each = {checkpoint.path if checkpoint.step is None else checkpoint.step: checkpoint for checkpoint in ordered}
    return sorted(each.values(), key=lambda found: found.step is not None or not is_named_best(found.path))[::-1]


def is_headway(saved: events.CheckpointSaved, earlier: list[events.CheckpointSaved]) -> bool:
    """Whether a new checkpoint is further on than the `earlier` ones."""
    if saved.certain:
        return all((saved.step or 0) > (event.step or 0) for event in earlier if event.certain)
    # Many scripts count their steps within an epoch.
    reached = [(event.log_epoch, event.log_step) for event in earlier if event.log_step is not None]
    if saved.log_step is not None or reached:
        return saved.log_step is not None and all((saved.log_epoch, saved.log_step) > place for place in reached)
    resets = {event.attempt for event in earlier if event.further and not event.certain}
    return len(resets - {saved.attempt}) < MOST_BLIND_RESETS


@dataclass
class Doubts:
    """Remembers the checkpoints from which an attempt has failed before it trained."""

    rejected: set[Version] = field(default_factory=set)
    cleared: bool = False
    """The older ones failed too, so the fault lies elsewhere, and the retries that remain take the newest."""

    @classmethod
    def of(cls, record: list[Event], stage: str) -> "Doubts":
        doubts, just_resumed = cls(), False
        for event in (event for event in record if not isinstance(event, events.StageEvent) or event.stage == stage):
            match event:
                case events.Resumed() | events.CheckpointSaved(further=True):
                    doubts.cleared, just_resumed = False, isinstance(event, events.Resumed)
                case events.StageStarted():
                    doubts, just_resumed = cls(cleared=not just_resumed) if event.doubts_cleared else doubts, False
                case events.CheckpointRejected() if not doubts.cleared:
                    doubts.rejected.add((event.path, event.modified))
        return doubts

    def choose(self, choices: list[Checkpoint]) -> Checkpoint:
        """Takes the first of `choices` from which no attempt has failed."""
        return next(
            (checkpoint for checkpoint in choices[: 1 + MOST_FALLBACKS] if version(checkpoint) not in self.rejected),
            choices[0],
        )


def superseded(found: list[Checkpoint], series: Mapping[str, str], keep: int, needed: set[str]) -> list[Checkpoint]:
    """Lists all but the last `keep` of each numbered series. The files of one step stay together.

    `series` is by path, and `needed` are paths that must stay.
    """
    members: dict[str, list[Checkpoint]] = defaultdict(list)
    for checkpoint in found:
        if checkpoint.path in series and checkpoint.step is not None:
            members[series[checkpoint.path]].append(checkpoint)
    kept = {checkpoint.step for checkpoint in found if checkpoint.path in needed}
    for group in members.values():
        kept |= set(sorted({checkpoint.step or 0 for checkpoint in group})[-keep:])
        # Where wholeness can be proved, the last that is proved stays, whatever lies beyond it.
        kept.add(max((checkpoint.step or 0 for checkpoint in group if checkpoint.proven), default=None))
    return [checkpoint for group in members.values() for checkpoint in group if checkpoint.step not in kept]
