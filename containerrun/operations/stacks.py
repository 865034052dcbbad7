"""Finds where each rank of a live run is now, for `stacks`."""

from containerrun.backends.registry import scheduler_for
from containerrun.diagnosis.hangs.stacks import Stacks, read_stacks
from containerrun.errors import Busy, Error, Unreachable
from containerrun.log import passed_over
from containerrun.nodes import stack_requests
from containerrun.parallel import in_parallel
from containerrun.record.journal import read_journal
from containerrun.record.states import State
from containerrun.status.model import Status


def live_stacks(status: Status) -> Stacks:
    """Ask for the stacks of the foreground stage, or else of a background one."""
    run, history = status.run, status.history
    if not status.is_live:
        kept = sorted(run.private.glob("attempt*/*/stacks.txt"), key=lambda file: (len(str(file)), file))
        raise Error(f"{run.label} has ended ({status.state})." + (f" Its last hang is in {kept[-1]}." if kept else ""))
    stages = [run.plan.stage(name) for name in reversed(history.stages) if name in history.active]
    if not stages or status.state == State.QUEUED:
        raise Busy(f"{run.label} is {status.state}, with no ranks just now. Try again shortly.")
    stage = min(stages, key=lambda stage: stage.background)
    folders = {node: run.task(history.attempt, stage.name, node) for node in run.plan.nodes_of(stage)}
    scheduler = scheduler_for(run.plan)
    with passed_over(Unreachable):
        scheduler.known_hosts.files_by_host(run, stage)  # it finds out which nodes have a run directory of their own
    executor = scheduler.executor(run)

    def ask(node: int) -> str | None:
        with passed_over(Unreachable):
            return stack_requests.ask(executor.remote.machine(node), folders[node], final=False)
        return None

    nodes = [node for node, folder in folders.items() if not read_journal(folder).done]
    stacks = read_stacks(dict(zip(nodes, in_parallel(ask, nodes), strict=True)))
    if not stacks.ranks:
        raise Busy(f"no rank of {run.label} answered. If it is starting or ending, try again shortly.")
    return stacks
