"""Ends an attempt whose GPU has failed, ties a crash to a GPU's fault, and warns of a slow GPU."""

import time
from shlex import join

from msgspec.structs import replace

from containerrun.backends.base import Executor
from containerrun.diagnosis import hints
from containerrun.diagnosis.blame import because
from containerrun.driver.checks import Check, Turn
from containerrun.driver.stage import StageRun
from containerrun.gpu import samples
from containerrun.gpu.cards import Gpu
from containerrun.logs.files import read_range
from containerrun.nodes.gpu_watch import CardNotice, Noticed, read_notices
from containerrun.record import event_log, events
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, size_of
from containerrun.record.states import Failure, Outcome, failed

_MAY_BE_THE_CARD = ("exit", "signal", "stall", "start", "gpu")
_HOTTER_DEGREES = 10


def _place(run: RunDir, node: int, gpu: Gpu | None) -> str:
    where = run.plan.node_name(node) if run.plan.config.nodes > 1 or run.plan.is_remote else ""
    return " on ".join(filter(None, [gpu and f"GPU {gpu.number}", where])) or "this machine"


def _blamed_on(run: RunDir, node: int, fault: CardNotice, failure: Failure | None, stage: str | None) -> Failure:
    assert fault.gpu
    text = f"{_place(run, node, fault.gpu)} failed: {fault.text}"
    clear = join(["containerrun", "gpus", "--clear", fault.gpu.uuid or str(fault.gpu.number)])
    hint = (
        "Have the card reset or replaced. No run takes it until it reads healthy, and after an Xid not until a "
        f"reboot or `{clear}` on its machine."
    )
    if failure and failure.kind != "gpu":
        text = failure.message if failure.kind == "start" else f"{text}; {failure.message}"
        failure = failure if failure.node == node else replace(failure, rank=None)
    base = failure or Failure("gpu", text, stage)
    return replace(base, message=text, node=node, hint=hint, cause=hints.GPU_FAULT, gpu=fault.gpu.uuid or None)


def _likely_card(run: RunDir, stage: StageRun) -> str:
    slowed: dict[str, str] = {}
    heat: dict[str, float] = {}
    for task in stage.tasks:
        for notice in read_notices(run, task.attempt, task.node):
            if notice.kind in (Noticed.SLOWED, Noticed.RECOVERED) and notice.is_about(task.gpus):
                slowed[_place(run, task.node, notice.gpu)] = notice.text
        file = run.gpu_metrics(task.node)
        latest = samples.latest(read_range(file, max(0, size_of(file) - (1 << 14)), 1 << 14))
        for gpu in task.gpus:
            if (sample := latest.get(gpu.number)) and sample.temperature:
                heat[_place(run, task.node, gpu)] = sample.temperature
    if found := [f"{place}, which is slowed by {reason}" for place, reason in slowed.items() if reason]:
        return f"The likely cause is {found[0]}."
    ranked = sorted(heat, key=heat.__getitem__, reverse=True)
    if len(ranked) > 1 and (lead := heat[ranked[0]] - heat[ranked[1]]) >= _HOTTER_DEGREES:
        return f"The likely cause is {ranked[0]}, which is {lead:.0f} degrees hotter than any other."
    return "No card stands out, so look at the data, the network and the machine's other work."


class GpuCheck(Check):
    """Reads what the nodes' GPU watchers have noticed, and looks for the card behind a slowdown."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._next_look = 0.0
        self._warned: set[str] = set()
        self._slowed: set[StageRun] = set()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            if message not in [event.message for event in read_history(self._run).of_kind(events.Warned)]:
                event_log.append(self._run, events.Warned(message))

    def _warn_of_slowdown(self, stage: StageRun) -> None:
        if stage not in self._slowed and (slow := stage.activity.slowdown):
            self._slowed.add(stage)
            change = "steps have become much slower: {1:.3g}s each, where they took {0:.3g}s".format(*slow)
            self._warn_once(f"{change}. {_likely_card(self._run, stage)}")

    def look(self, turn: Turn) -> Outcome | None:
        run = self._run
        stages = [stage for stage in turn.stages if run.plan.config.gpu_health and stage.stage.gpus]
        for stage in stages:
            self._warn_of_slowdown(stage)
        if not stages or time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + 1
        for task in (
            task for stage in stages if not (stage.stage.is_build or stage.stage.on_checkpoint) for task in stage.alive
        ):
            for notice in read_notices(run, task.attempt, task.node):
                if notice.kind == Noticed.WARNING:
                    self._warn_once(f"{_place(run, task.node, notice.gpu)}: {notice.text}.")
                elif notice.kind == Noticed.NOT_HELD:
                    text = f"a rank computes on {_place(run, task.node, notice.gpu)}, and {notice.text}"
                    return failed(because(Failure("gpu", text, task.stage, task.node), hints.OTHER_GPU))
                elif notice.kind == Noticed.FAULT and notice.is_about(task.gpus):
                    return failed(_blamed_on(run, task.node, notice, None, task.stage))
        return None


def with_gpu_fault(run: RunDir, executor: Executor, stages: list[StageRun], outcome: Outcome) -> Outcome:
    """Tie a failure to the GPU fault or Xid that came with it. Call this once the ranks have stopped."""
    failure = outcome.failure
    is_suspect = bool(failure and failure.kind in _MAY_BE_THE_CARD)
    executor.health.stop_watching_gpus(look=is_suspect)
    if not (failure and is_suspect):
        return outcome
    attempt, used = read_history(run).attempt, [gpu for stage in stages for task in stage.tasks for gpu in task.gpus]
    notices = [
        (node, notice)
        for node in sorted(run.plan.nodes, key=lambda node: node != failure.node)
        if run.plan.config.gpus or used
        for notice in read_notices(run, attempt, node)
        if notice.is_about(used) or failure.kind == "start"
    ]
    if faults := [(node, notice) for node, notice in notices if notice.kind == Noticed.FAULT]:
        node, fault = max(faults, key=lambda found: ("Xid" in found[1].text, found == faults[0]))
        return failed(_blamed_on(run, node, fault, failure, failure.stage))
    for node, notice in notices:
        if notice.kind == Noticed.PROGRAM_XID:
            said = f"{_place(run, node, notice.gpu)} reported {notice.text}"
            return failed(replace(failure, message=f"{failure.message} ({said})"))
    return outcome
