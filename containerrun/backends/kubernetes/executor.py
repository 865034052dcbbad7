"""Runs tasks in the pods of a Job, for the driver in pod 0, and tells it what has become of those pods."""

import os
import sys
import time
from collections.abc import Callable, Iterable

from containerrun.backends.base import Allocation, Executor, Poll, Site, TaskEnd, may_requeue_after_loss, store_task
from containerrun.backends.kubernetes.gang import SILENCE_SECONDS, JobFolder, Peer, PodFiles
from containerrun.diagnosis import hints
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.local import LocalMachine
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.task import Task
from containerrun.record import event_log, events, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import STOPPED, Failure, Outcome, State, failed
from containerrun.secrets.references import Secrets

_CLEARING_SECONDS = 30
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate", "subprocess.Popen")


def _fence(files: PodFiles, pod: str) -> None:
    """End this process before any write, once another pod 0 has taken over. One that was cut off cannot know sooner."""

    def before(event: str, args: tuple[object, ...]) -> None:
        writes = event == "open" and isinstance(args[2], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and files.is_fenced(pod):
            os._exit(1)

    sys.addaudithook(before)


class Gang:
    """The pods with which this driver started. It goes on with no others."""

    def __init__(self, run: RunDir) -> None:
        self.folder = JobFolder(run, read_history(run).slurm_job or "")
        self.peers = [Peer(files) for files in self.folder.nodes]
        self.first_seen = self.folder.members()
        self.last_seen = list(self.first_seen)
        """What each of those pods said last, also once its replacement speaks in its place."""
        _fence(self.folder.nodes[0], self.first_seen[0].pod)

    def look(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            if (member := self.peers[node].look()).pod == self.first_seen[node].pod:
                self.last_seen[node] = member

    def is_replaced(self, node: int) -> bool:
        return self.peers[node].member.pod != self.first_seen[node].pod

    def is_lost(self, node: int) -> bool:
        peer = self.peers[node]
        return self.is_replaced(node) or peer.member.gone or peer.silent_seconds > SILENCE_SECONDS

    def await_news(self) -> None:
        """Wait until each pod has spoken again, or counts as lost. Ranks die of a lost peer sooner than that."""
        self.look(nodes := range(len(self.peers)))
        before = [peer.beats for peer in self.peers]
        while any(peer.beats == before[node] and not self.is_lost(node) for node, peer in enumerate(self.peers)):
            time.sleep(0.05)
            self.look(nodes)

    def trouble(self, stage: str | None) -> Failure | None:
        """Say what has happened to a pod, as of the last look."""
        found = []
        for node, member in enumerate(self.last_seen):
            name = f"pod {node} (on {member.host})"
            if member.evicted:
                found.append(Failure("preempted", f"{name} was evicted", stage, node, cause=hints.PREEMPTION))
            elif member.killed:
                # Nothing inside a container can kill its first process, and Kubernetes sends SIGTERM first.
                message = f"the container of {name} was killed whole, as one that uses too much memory is"
                hint = "Raise kubernetes.memory, or use fewer loader workers."
                found.append(Failure("oom", message, stage, node, hint=hint, cause=hints.HOST_MEMORY))
            elif self.is_lost(node):
                hint = "Check the node with the cluster's administrators, then resume."
                found.append(Failure("node_lost", f"{name} was lost", stage, node, hint=hint))
        return min(found, key=lambda failure: ("oom", "preempted", "node_lost").index(failure.kind), default=None)


class PodExecutor(Executor):
    def __init__(self, run: RunDir, gang: Gang) -> None:
        self._run, self._gang = run, gang

    def prepare(self, attempt: int) -> Site:
        plan, gang, deadline = self._run.plan, self._gang, time.monotonic() + _CLEARING_SECONDS
        while True:
            gang.await_news()
            if trouble := gang.trouble(None):
                raise Error(trouble.message)
            if not (busy := [node for node, peer in enumerate(gang.peers) if peer.member.running]):
                break
            if time.monotonic() > deadline:
                raise Error(f"the ranks of the last attempt cannot be killed in pod {busy[0]}")
        members = dict(enumerate(gang.first_seen))
        # Only the API knows an image's id, and the pods may not ask it.
        images = {stage.image_name: Image(stage.image_name, "") for stage in plan.stages}
        return Site(
            members[0].address if len(members) > 1 else "127.0.0.1",
            shared=True,
            gpus={node: member.gpus for node, member in members.items()},
            images=dict.fromkeys(members, images),
            hosts={node: member.host for node, member in members.items()},
            addresses={node: member.address for node, member in members.items()},
            has_cards=dict.fromkeys(members, True),
            ports=iter(LocalMachine().free_ports(len(plan.stages) + 1)),
        )

    def _order(self, task: Task, *words: object) -> None:
        self._gang.folder.nodes[task.node].order(self._gang.first_seen[task.node].pod, *words)

    def start(self, tasks: list[Task], secrets: Secrets, started: Callable[[Task], None]) -> None:
        """The containers have the secrets already."""
        for task in tasks:
            store_task(task)
            self._order(task, "start", task.attempt, task.stage)
            started(task)

    def poll(self, tasks: list[Task]) -> Poll:
        gang, members = self._gang, self._gang.last_seen
        gang.look(nodes := {task.node for task in tasks})
        there = [node for node in nodes if not (members[node].gone or gang.is_replaced(node))]
        return Poll(
            [task for task in tasks if task.node in there and task.name not in members[task.node].ended],
            {node: gang.peers[node].silent_seconds for node in there if gang.is_lost(node)},
        )

    def task_end(self, task: Task) -> TaskEnd:
        return TaskEnd("", vanished=self._gang.is_lost(task.node))

    def stop(self, task: Task) -> None:
        with passed_over(OSError):
            requests.ask_to_stop(task.folder.stop)

    def kill(self, task: Task) -> None:
        with passed_over(OSError):
            self._order(task, "kill", task.name)

    def close(self) -> None:
        """The pods end by themselves, once the run has an outcome."""


class PodAllocation(Allocation):
    explains_sigterm = True

    def __init__(self, run: RunDir, gang: Gang) -> None:
        self._run, self._gang = run, gang
        since = read_history(run).since(events.Submitted)
        self.restarts = sum(isinstance(event, events.Requeued) for event in since)
        event_log.append(run, events.AllocationEntered(gang.folder.job, self.restarts, 0))
        self._has_charged_kill = False

    def explain(self, outcome: Outcome, stage: str | None, *, stop_requested: bool, terminated: bool) -> Outcome:
        failure = outcome.failure
        if outcome.state == State.SUCCEEDED or stop_requested:
            return STOPPED if failure and failure.kind == "start" else outcome
        self._gang.await_news()
        if not (trouble := self._gang.trouble(stage)):
            return outcome
        # A rank that failed by itself is not excused by a pod that is lost as the attempt ends.
        is_own = failure and failure.rank is not None and failure.kind != "stall" and failure.cause != hints.PEER_LOST
        return outcome if is_own and trouble.kind == "node_lost" and not terminated else failed(trouble)

    def requeue_after(self, outcome: Outcome) -> bool:
        if not (failure := outcome.failure):
            return False
        if failure.kind == "oom" and any(member.killed for member in self._gang.last_seen):
            # It costs a retry, which then finds the pod gone, and waits for another.
            is_cured, self._has_charged_kill = self._has_charged_kill, True
        elif failure.kind == "node_lost":
            is_cured = self._has_charged_kill or may_requeue_after_loss(self._run, self.restarts)
        else:
            is_cured = failure.kind == "preempted"
        if is_cured:
            event_log.append(self._run, events.Requeued(self._gang.folder.job, failure.message))
        return is_cured
