"""Sets aside a card that reads healthy, but on which run after run dies while the same code trains on another."""

import re
import time
from itertools import islice
from pathlib import Path

from containerrun.backends.registry import scheduler_class
from containerrun.diagnosis import hints
from containerrun.diagnosis.progress import current_progress
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.plan.model import digest
from containerrun.record import event_log, events, index, strikes
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, text_of
from containerrun.record.states import SUCCEEDED, Failure, Outcome
from containerrun.status.model import failure_lines

_IN_A_ROW = 3
_AT_ONCE_SECONDS = 120
_MOST_RUNS_READ = 2000
_CAUSES_OF_A_CARD = (None, hints.GPU_FAULT, "illegal-access", "no-gpus", "nccl-system")
_OF_A_CARD = re.compile(r"(?i)cuda|cublas|cudnn|nccl|nvml|\bgpu|device|\becc\b|\bxid\b")
_EXCEPTION = re.compile(r"\w(Error|Exception)(:|$)|: error: ")


def may_be_the_card(failure: Failure, lines: list[str]) -> bool:
    """Tell whether nothing points at the program. Trials with bad values also die in a row on one card."""
    if not failure.log or failure.cause not in _CAUSES_OF_A_CARD or not (failure.signal or failure.exit_code):
        return False
    errors = [line for line in lines if _EXCEPTION.search(line)]
    return not errors or any(map(_OF_A_CARD.search, errors))


def _cards(history: History) -> dict[str, str]:
    """Name each of the run's cards, by UUID."""
    return {
        uuid: f"GPU {number} of {taken.host}"
        for taken in history.gpus.values()
        for uuid, number in zip(taken.uuids, taken.indexes, strict=False)
    }


def _code(run: RunDir, history: History) -> str:
    """Return a key that runs of the same code share."""
    own = history.trial.sweep if history.trial else text_of(run.code_manifest)
    return digest(ascii((run.plan.file, run.plan.name, own)))


def _has_trained(run: RunDir, history: History) -> bool:
    if history.outcome == SUCCEEDED or (current_progress(run, history) or {}).get("step"):
        return True
    if not (started := history.last(events.RanksStarted)):
        return False
    until = events.seconds_of(history.ended_at) if history.ended_at else time.time()
    return until - started.seconds > _AT_ONCE_SECONDS


def _works_elsewhere(run: RunDir, history: History) -> bool:
    """Tell whether the same code has trained on other cards, and has not died at once on any of them."""
    folders = index.identity_folders(Path(run.plan.file))
    same_name = [folder for folder in folders if folder.name.partition(":")[0] == run.plan.name]
    code, cards, works = _code(run, history), _cards(history).keys(), False
    for other in islice(index.newest_first(same_name), _MOST_RUNS_READ):
        theirs = read_history(other)
        if theirs.gpus and cards.isdisjoint(_cards(theirs)) and _code(other, theirs) == code:
            if _has_trained(other, theirs):
                works = True
            elif (failure := theirs.outcome and theirs.outcome.failure) and may_be_the_card(
                failure, failure_lines(other, theirs, failure)
            ):
                return False
    return works


def judge_cards(run: RunDir, outcome: Outcome) -> None:
    """Count an attempt for or against its cards. Call it while they are still held, or the next run would take them."""
    with passed_over(OSError, Error):
        history, failure = read_history(run), outcome.failure
        if not (history.gpus and run.plan.config.gpu_health):
            return
        if not scheduler_class(run.plan.config).tasks_outlive_driver:  # a batch system chooses the cards itself
            return
        if outcome == SUCCEEDED or _has_trained(run, history):
            for uuid in _cards(history):
                strikes.clear(uuid)
        elif failure and failure.stage and may_be_the_card(failure, failure_lines(run, history, failure)):
            code = _code(run, history)
            struck = [uuid for uuid in _cards(history) if strikes.add(uuid, run.plan.uid, code) >= _IN_A_ROW]
            for uuid in struck if struck and _works_elsewhere(run, history) else ():
                strikes.set_aside(uuid)
                why = "three runs in a row have died on it at once, while the same code trains on another card"
                fix = "`containerrun gpus --clear` puts it back."
                event_log.append(run, events.Warned(f"{_cards(history)[uuid]} is set aside for a day: {why}. {fix}"))
