"""Follows nodes on other machines, each in a thread of its own, so that one that is cut off holds up no other."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from containerrun.backends.base import RemoteNodes
from containerrun.backends.direct.host_checks import check_shards
from containerrun.backends.direct.node_set import NodeSet
from containerrun.errors import Error, Findings, Unreachable
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.machines.channel import NoNetwork
from containerrun.machines.own_network import OwnNetwork
from containerrun.machines.ssh import POLL_PATIENCE
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task
from containerrun.plan.data.shards import Scan
from containerrun.record.layout import RunDir
from containerrun.secrets.references import Secrets

_HURRIED_SECONDS, _POLL_SECONDS, _IDLE_SECONDS = 0.03, 0.4, 5.0
_START_TRIES = 3
_open: "list[Watcher]" = []
"""All of this driver's."""


@dataclass
class _Followed:
    unsent_secrets: Secrets | None
    """Not None while the task has yet to be started, because the connection dropped."""
    failed_starts: int = 0
    must_stop: bool = False
    told_to_stop: bool = False
    has_ended: bool = False
    """Its logs may still be on their way."""


class Watcher:
    """Follows one node. The driver's thread only adds requests and reads results, and is woken by `changed`."""

    def __init__(self, node: Node, changed: Callable[[], None]) -> None:
        self._node, self._changed = node, changed
        self.host = node.machine.host
        self._tasks: dict[Task, _Followed] = {}
        self.start_errors: dict[Task, str] = {}
        self.ended_unseen: set[Task] = set()
        """The tasks that were gone when the node came back."""
        self.silent_since: float | None = None
        self._pinged_at = self._answered_at = self._excused_at = 0.0
        self._network, self._is_offline = OwnNetwork(), False
        self._is_behind = False
        self._nudge, self._closed = threading.Event(), False
        _open.append(self)
        threading.Thread(target=self._loop, daemon=True).start()

    def follow(self, task: Task, unsent_secrets: Secrets | None = None) -> None:
        self._tasks[task] = _Followed(unsent_secrets)
        self._nudge.set()

    def is_running(self, task: Task) -> bool:
        return task in self._tasks

    def stop(self, task: Task) -> None:
        if followed := self._tasks.get(task):
            followed.must_stop, followed.told_to_stop = True, False
            self._nudge.set()

    def forget_tasks(self) -> None:
        self._tasks.clear()

    def ping(self) -> None:
        self._pinged_at = time.monotonic()
        self._nudge.set()

    @property
    def has_answered(self) -> bool:
        return self._answered_at >= self._pinged_at

    def _we_seem_cut_off(self, since: float) -> bool:
        """Several hosts that all fall silent are likelier to be well, and this machine offline."""
        if not (others := [watcher for watcher in list(_open) if watcher.host != self.host]):
            return self._is_offline
        return not any(other._answered_at > since + _POLL_SECONDS and not other.silent_since for other in others)

    @property
    def missed_since(self) -> float | None:
        """Since when the node is missed. Silence counts only while the run needs the node, and is not our own."""
        if not (since := self.silent_since) or (self.has_answered and not self._tasks):
            return None
        if self._we_seem_cut_off(since):
            self._excused_at = time.monotonic()
        return max(since, self._pinged_at, self._excused_at)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
        self._closed = True
        self._nudge.set()

    def _touch(self) -> None:
        self._node.machine.sh("true", POLL_PATIENCE)

    def _start(self, task: Task, followed: _Followed, secrets: Secrets) -> None:
        try:
            with self._node.named():
                if not (self._node.has_started(task) or followed.must_stop):
                    self._node.runtime(task.runtime).kill(task)  # a container may have been created
                    self._node.start(task, secrets)
        except Error as error:
            self._touch()
            # The node answers, so the fault is in the start itself, or in Docker.
            followed.failed_starts += 1
            if isinstance(error, Unreachable) and followed.failed_starts < _START_TRIES:
                return
            self.start_errors[task] = str(error).rstrip(".")
        followed.unsent_secrets = None

    def _goes_on(self, task: Task, followed: _Followed) -> bool:
        if followed.unsent_secrets is not None:
            self._start(task, followed, followed.unsent_secrets)
            return task not in self.start_errors
        try:
            if followed.must_stop and not followed.told_to_stop:
                self._node.stop(task)
                followed.told_to_stop = True
            if not (followed.has_ended or self._node.runtime(task.runtime).is_running(task)):
                followed.has_ended = True
                if self.silent_since:
                    self.ended_unseen.add(task)
            # A part at a time, so that a backlog holds up no stop.
            is_behind = self._node.fetch(task, whole=False)
            self._is_behind |= is_behind
            return is_behind or not followed.has_ended
        except Unreachable:
            raise
        except (Error, OSError, ValueError):
            # A full disk here must not hide the end of a task there.
            return self._node.runtime(task.runtime).is_running(task)

    def _look(self) -> None:
        if not (tasks := self._tasks.copy()):
            self._touch()  # an idle connection still holds the GPU claims
        self._is_behind = False
        for task, followed in tasks.items():
            if not self._goes_on(task, followed):
                self._tasks.pop(task, None)
                self._changed()

    def _loop(self) -> None:
        hurry_until = 0.0
        while not self._closed:
            began = time.monotonic()
            with passed_over(Error, OSError, ValueError):
                try:
                    self._look()
                except Unreachable as error:
                    self._is_offline = self._network.seems_down() or isinstance(error, NoNetwork)
                    self.silent_since = self.silent_since or began
                else:
                    self._network.works()
                    was_pinged = not self.has_answered
                    self.silent_since, self._answered_at = None, began
                    if was_pinged:
                        self._changed()
            pause = _POLL_SECONDS if self._tasks or not self.has_answered else _IDLE_SECONDS
            hurried = self._tasks and (self._is_behind or began < hurry_until)
            if self._nudge.wait(_HURRIED_SECONDS if hurried else pause):
                self._nudge.clear()
                hurry_until = time.monotonic() + 1


class DirectRemote(RemoteNodes):
    """Has a watcher for each node on another machine."""

    def __init__(self, run: RunDir, nodes: NodeSet) -> None:
        self._run, self.nodes = run, nodes
        self.watchers: dict[int, Watcher] = {}
        self.wakeup = -1
        """A file descriptor that becomes readable when a watcher has news."""
        self.own_silence: float | None = None
        """Since when this machine's own runtime has not answered, in a run with no other."""

    def start_watchers(self) -> None:
        if self.wakeup < 0:
            self.wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        for node in self.nodes:
            if node.machine.host and node.rank not in self.watchers:
                self.watchers[node.rank] = Watcher(node, lambda: os.eventfd_write(self.wakeup, 1))

    def clear_wakeup(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)

    def silent_nodes(self) -> dict[int, float]:
        since = {number: watcher.missed_since for number, watcher in self.watchers.items()}
        since = since or {self.nodes.plan.nodes[0]: self.own_silence}
        return {number: time.monotonic() - moment for number, moment in since.items() if moment}

    def begin_attempt(self) -> None:
        self.start_watchers()
        for watcher in self.watchers.values():
            watcher.forget_tasks()

    def ping(self, nodes: list[int]) -> Callable[[], bool]:
        watchers = [self.watchers[node] for node in nodes if node in self.watchers]
        for watcher in watchers:
            watcher.ping()

        def all_answered() -> bool:
            self.clear_wakeup()
            return all(watcher.has_answered for watcher in watchers)

        return all_answered

    def machine(self, node: int) -> Machine:
        return self.nodes.reader(node)

    def host(self, node: int) -> Machine:
        return self.nodes[node].machine

    def other_hosts(self) -> list[Machine]:
        return list({node.machine.host: node.machine for node in self.nodes if node.machine.host}.values())

    def ipv4(self, name: str) -> str:
        return self.nodes.last.machine.ipv4(name, for_others=self.nodes.plan.config.nodes > 1)

    def needs_sync(self) -> list[int]:
        return [node.rank for node in self.nodes if node.sync_machine]

    def push(self, names: list[str]) -> None:
        def copy(node: Node) -> None:
            if node.sync_machine and node.takes_copies:
                node.sync_machine.copy_out(self._run.path, names)

        if names := [name for name in names if (self._run.path / name).exists()]:
            self.nodes.on_each(copy)

    def pull(self, node: int, names: list[str]) -> None:
        if machine := self.nodes[node].sync_machine:
            machine.copy_back(self._run.path, names)

    def check_shards(self, scans: dict[str, Scan], findings: Findings) -> None:
        if self.nodes.is_remote:
            self.nodes.on_each(lambda node: check_shards(node, scans, findings))
