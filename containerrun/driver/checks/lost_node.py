"""Ends an attempt when a node has been out of reach for `node_timeout`, or sooner where a spare is the better bet.

With a retry and a ready spare, and no `node_timeout` key, a silent node is left once the steps have stopped and it has
touched no shared file for ten seconds. If the steps since the last checkpoint took longer than that, it gets as long.
"""

import time

from containerrun.driver.checks import Check, Turn
from containerrun.driver.retries import retries_used
from containerrun.driver.stage import StageRun, node_lost
from containerrun.plan.placing import is_unsaid
from containerrun.record import event_log, events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import Outcome, failed

_LEAST_SILENCE_SECONDS = 10
_LEAST_STILL_SECONDS = 5.5
"""Two turns of activity.sh."""
_LOOK_SECONDS, _SPARE_LOOK_SECONDS = 0.5, 30


def _kept_at(stage: StageRun, history: History) -> float:
    """Return the time since which a retry would do the stage's work again."""
    goes_on = stage.stage.resumes_itself or (stage.checkpoints and stage.checkpoints.can_resume())
    saves = [event.seconds for event in history.of_kind(events.CheckpointSaved) if event.stage == stage.name]
    return max([history.stages[stage.name].seconds, *(saves if goes_on else ())])


class LostNodeCheck(Check):
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._unreachable: set[int] = set()
        self._signs: dict[int, tuple[str, float]] = {}
        """What each silent node has last written to the shared files, and when we first read that."""
        self._next_look = 0.0

    def look(self, turn: Turn) -> Outcome | None:
        for node in sorted(turn.unreachable.keys() ^ self._unreachable):
            event = events.NodeUnreachable if node in turn.unreachable else events.NodeReachable
            event_log.append(self._run, event(node))
            self._signs.pop(node, None)
        self._unreachable = set(turn.unreachable)
        lost = [node for node, seconds in turn.unreachable.items() if seconds > self._run.plan.config.node_timeout]
        foreground = [stage for stage in turn.stages if not (stage.stage.background or stage.stage.is_beside)]
        if not lost and len(turn.unreachable) == 1 and foreground:
            [(node, seconds)] = turn.unreachable.items()
            lost = [node] if self._is_better_left(foreground[-1], node, seconds) else []
        return failed(node_lost(self._run, lost[0], turn.stage_name)) if lost else None

    def _is_better_left(self, stage: StageRun, node: int, silent: float) -> bool:
        """Tell whether training has stood still for a node with no sign of life for longer than a move would cost."""
        plan, now, health = self._run.plan, time.monotonic(), stage.executor.health
        if now < self._next_look or not (plan.config.spare_hosts and is_unsaid(plan, stage.stage, "node_timeout")):
            return False
        self._next_look, signs = now + _LOOK_SECONDS, health.signs_of_life(node)
        if node not in self._signs or self._signs[node][0] != signs:
            self._signs[node] = signs, now
        activity, history = stage.activity, read_history(self._run)
        still = min(now - self._signs[node][1], activity.now - activity.progress_at)
        if not (signs and activity.has_stepped) or silent < _LEAST_SILENCE_SECONDS or still < _LEAST_STILL_SECONDS:
            return False
        unsaved = time.time() - silent - _kept_at(stage, history)
        if silent < unsaved or retries_used(history) >= stage.stage.retries:
            return False
        self._next_look = now + _SPARE_LOOK_SECONDS
        return health.can_replace(node)
