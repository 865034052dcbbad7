"""Takes a stage's stacks when it hangs, and names the rank that the others waited for."""

import json
import os
import re
from typing import Protocol

from msgspec.structs import replace

from containerrun.config.schema import Stage
from containerrun.diagnosis import hints
from containerrun.diagnosis.hangs.stacks import ProcessState, RankState, Stacks, read_stacks
from containerrun.diagnosis.hangs.verdict import as_json, as_text, place_of, verdict, waiting_ranks
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.logs.files import read_end
from containerrun.machines.base import Machine
from containerrun.nodes import stack_requests
from containerrun.nodes.task import Task
from containerrun.parallel import in_parallel
from containerrun.plan.model import gives_stacks, launcher_of
from containerrun.record.journal import LAUNCHER, Journal
from containerrun.record.layout import RunDir, write_whole
from containerrun.record.states import Failure

_TAIL_BYTES = 16384
_WATCHDOGS_COUNT = re.compile(r"PG GUID (\w+).*last completed (?:NCCL )?work: (-?\d+)")


class RunningStage(Protocol):
    """What the driver knows of a stage whose tasks run."""

    run: RunDir
    stage: Stage
    name: str
    tasks: list[Task]
    alive: list[Task]
    journals: dict[int, Journal]
    offsets: dict[int, int]

    def machine(self, node: int) -> Machine: ...


def _ask(stage: RunningStage, task: Task, *, final: bool) -> str | None:
    with passed_over(Error):
        return stack_requests.ask(stage.machine(task.node), task.folder, final=final)
    return None


def take_stacks(stage: RunningStage, *, final: bool) -> Stacks:
    tasks = list(stage.alive)
    answers = in_parallel(lambda task: _ask(stage, task, final=final), tasks)
    stacks = read_stacks({task.node: answer for task, answer in zip(tasks, answers, strict=True)})
    # A rank that has left is a suspect only if all the rest are waiting.
    are_all_waiting = stacks.ranks and len(waiting_ranks(stacks.ranks)) == len(stacks.ranks)
    return _with_ended_ranks(stage, stacks) if final and are_all_waiting else stacks


def _with_ended_ranks(stage: RunningStage, stacks: Stacks) -> Stacks:
    if not launcher_of(stage.stage).starts_ranks:
        return stacks
    seen = {rank.log_rank for rank in stacks.ranks}
    ended = [
        RankState(rank=int(who), node=node, log_rank=int(who), main=ProcessState())
        for node, journal in stage.journals.items()
        for who in journal.started
        if who != LAUNCHER and int(who) not in seen and node not in stacks.silent_nodes
    ]
    return replace(stacks, ranks=sorted([*stacks.ranks, *ended], key=lambda rank: rank.rank))


def _tail(stage: RunningStage, rank: int) -> str:
    return os.fsdecode(read_end(stage.run.rank_log(stage.name, rank), _TAIL_BYTES, stage.offsets.get(rank, 0)))


def with_culprit(stage: RunningStage, failure: Failure, stacks: Stacks) -> Failure:
    """Add to the failure which rank the others waited for, and store the stacks in the run directory."""
    run, (culprit, reason) = stage.run, verdict(stacks)
    if stacks.ranks:
        file = stage.tasks[0].folder.path.parent / "stacks.txt"
        with passed_over(OSError):
            write_whole(file, as_text(stacks, is_hung=True) + "\n")
            write_whole(file.with_suffix(".json"), json.dumps(as_json(stacks)))
            failure = replace(failure, hint=f"Every rank's stack is in {file}. {failure.hint or ''}".rstrip())
    if culprit and len(stacks.ranks) == 1 and run.plan.is_spread_by_hand:
        culprit, reason = None, "the other nodes were started by hand, and cannot be seen"
    if not culprit:
        message = f"{failure.message.rstrip('.')}. No rank is blamed: {reason}"
        return replace(failure, message=message, rank=None, node=None)
    found = f"rank {culprit.rank} {place_of(culprit)}"
    found = f"The others waited for {found}: {reason}" if len(stacks.ranks) > 1 else f"It hung in {found}"
    log = run.rank_log(stage.name, culprit.log_rank).relative_to(run.path) if failure.kind == "stall" else failure.log
    message = f"{failure.message.rstrip('.')}. {found}"
    return replace(
        failure, message=message, rank=culprit.rank, node=culprit.node, where=culprit.where, log=log and str(log)
    )


class TimeoutInquiry:
    """Finds the rank behind a collective's timeout. The ranks that die of one were only waiting.

    A supervisor looks by itself before it stops ranks of which one has lost a peer. Nodes that have yet to notice
    anything are asked here, so make this before the stage is stopped.
    """

    def __init__(self, stage: RunningStage, unreachable: dict[int, float]) -> None:
        self._stage, self._unreachable = stage, unreachable
        self._answers: dict[int, str | None] = {}
        calm = [task for task in stage.alive if task.node not in unreachable and not stage.journals[task.node].stopping]
        if calm and self._has_timed_out():
            answers = in_parallel(lambda task: _ask(stage, task, final=True), calm)
            self._answers = {task.node: answer for task, answer in zip(calm, answers, strict=True)}

    def _has_timed_out(self) -> bool:
        tails = (_tail(self._stage, rank) for rank in self._stage.offsets)
        return gives_stacks(self._stage.stage) and any(re.search(stack_requests.COLLECTIVE_TIMEOUT, t) for t in tails)

    def _answer(self, task: Task) -> str | None:
        if task.node not in self._unreachable:
            with passed_over(Error):
                # A supervisor's own look came before its SIGTERM, and the answer to ours may have come after.
                if answer := stack_requests.last_answer(self._stage.machine(task.node), task.folder):
                    return answer
        return self._answers.get(task.node)

    def _gave_up(self, rank: int) -> bool:
        tail = _tail(self._stage, rank)
        patterns = (stack_requests.COLLECTIVE_TIMEOUT, hints.signature(hints.PEER_LOST).pattern)
        return any(re.search(pattern, tail) for pattern in patterns)

    def explain(self, failure: Failure) -> Failure:
        stage = self._stage
        is_ours = failure.stage == stage.name and failure.kind in ("exit", "signal")
        if not (is_ours and self._has_timed_out() and (failure.rank is None or self._gave_up(failure.rank))):
            return failure
        stacks = read_stacks({task.node: self._answer(task) for task in stage.tasks})
        stacks = _with_ended_ranks(stage, stacks)
        for rank in stacks.ranks:
            # The log may be later than the look: a culprit that goes on finds its peers gone.
            rank.lost_peer = self._gave_up(rank.log_rank) and not (rank.main.frames and rank.main.state)
            # NCCL's watchdog aborts a rank, which can then say how far it got only in its log.
            if not rank.main.collectives and (counts := _WATCHDOGS_COUNT.findall(_tail(stage, rank.log_rank))):
                rank.main.completed, rank.main.uses_nccl = {name: max(int(done), 0) for name, done in counts}, True
        return with_culprit(stage, failure, stacks)
