"""Looks after one pod, from its `driver` container. In pod 0 it also starts the driver, once all pods are there.

It is to the driver what Slurm is under [slurm]: when any pod is evicted the driver gets SIGTERM, stops the ranks and
records a requeue, and a new driver starts when the pod has been replaced.

    pod.py RUN_DIR JOB
"""

import os
import re
import signal
import subprocess
import sys
import time
from shlex import join, quote

from containerrun import log
from containerrun.backends.base import read_task
from containerrun.backends.kubernetes import manifest
from containerrun.backends.kubernetes.agent import OVER, Script, ShellAgent
from containerrun.backends.kubernetes.gang import FINISHED, SILENCE_SECONDS, JobFolder, Member, Peer
from containerrun.gpu import samples
from containerrun.gpu.cards import Gpu
from containerrun.log import passed_over
from containerrun.nodes.runtimes.base import RUN_VARIABLE
from containerrun.nodes.task import Task
from containerrun.record import event_log, events, heartbeat, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, text_of
from containerrun.text import duration

_TURN_SECONDS = 0.25
_MOST_WAITS, _MOST_CRASHES = 3, 3
_LONGEST_PULL_SECONDS = 3600
_TASK_VARIABLE = "CONTAINERRUN_TASK"
_LIST_CARDS = """timeout 25 nvidia-smi --query-gpu=index,uuid,compute_cap,name --format=csv,noheader ||
echo "given ${NVIDIA_VISIBLE_DEVICES-}"
"""
_SAMPLE = f"timeout 25 nvidia-smi --query-gpu={samples.QUERY} --format=csv,noheader"


def parse_cards(printed: str, count: int) -> list[Gpu]:
    """List the container's cards. Without nvidia-smi, only the device plugin's names for them may be known."""
    rows = re.findall(r"(?m)^(\d+), (\S+), (\S+), (.*)$", printed)
    found = [Gpu(int(n), uuid, name, "".join(re.findall(r"\d", cap))) for n, uuid, cap, name in rows]
    given = "".join(re.findall(r"(?m)^given (\S+)$", printed)).split(",")
    names = given if len(given) == count and given[0] not in ("", "all", "void") else map(str, range(count))
    return found[:count] if len(found) >= count else [Gpu(n, name, "", "") for n, name in enumerate(names)]


def _sweep(task: Task) -> str:
    marked = f"grep -lsF {quote(f'{_TASK_VARIABLE}={task.name}')} /proc/[0-9]*/environ | cut -d/ -f3"
    return f'for _ in 1 2 3 4 5 6 7 8 9 10; do left=$({marked}); [ -n "$left" ] || break; kill -KILL $left; done'


class _Leader:
    """Pod 0's part: it starts a driver whenever all pods are ready and idle."""

    def __init__(self, run: RunDir, folder: JobFolder, own: Member) -> None:
        self._run, self._folder, self._own = run, folder, own
        self._peers = [Peer(files) for files in folder.nodes[1:]]
        self._driver: subprocess.Popen[bytes] | None = None
        self._gang: list[str] = []
        self._crashes, self._events_before, self._has_warned = 0, 0, False
        self._record_requeue("pod 0 was replaced")

    def _record_requeue(self, reason: str) -> None:
        """Record a requeue for a driver that ended before it could."""
        history = read_history(self._run)
        if history.slurm_job == self._folder.job and history.driver and not history.outcome:
            event_log.append(self._run, events.Requeued(self._folder.job, reason))

    def _start_driver(self, members: list[Member]) -> None:
        self._gang, self._has_warned, self._own.driving = [member.pod for member in members], False, True
        self._folder.nodes[0].publish(self._own)
        for files in self._folder.nodes:
            heartbeat.write(files.waits, "0")
        self._events_before = len(event_log.read(self._run))
        argv = [sys.executable, "-m", "containerrun.driver.batch", str(self._run.path), self._folder.job]
        with self._run.driver_log.open("ab") as output:
            self._driver = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def _after_driver(self) -> None:
        self._driver, self._own.driving = None, False
        history = read_history(self._run)
        has_requeued = not history.driver and len(history.events) > self._events_before
        self._crashes = 0 if has_requeued else self._crashes + 1
        if history.outcome or history.slurm_job != self._folder.job:
            heartbeat.write(self._folder.end, FINISHED)
        elif self._crashes >= _MOST_CRASHES:
            heartbeat.write(self._folder.end, f"its driver died {self._crashes} times: see {self._run.driver_log}")
        else:
            self._record_requeue("its driver was killed")

    def _is_broken(self, members: list[Member]) -> bool:
        return any(member.evicted or member.pod != pod for member, pod in zip(members, self._gang, strict=True))

    def look(self) -> None:
        members = [self._own, *(peer.look() for peer in self._peers)]
        self._own.all_placed = all(peer.is_there for peer in self._peers)
        if not self._driver:
            is_ready = all(member.ready and not (member.running or member.is_leaving) for member in members)
            if self._own.all_placed and is_ready and not requests.is_asked_to_stop(self._run.stop_request):
                self._start_driver(members)
        elif self._driver.poll() is not None:
            self._after_driver()
        elif not self._has_warned and self._is_broken(members) and read_history(self._run).driver:
            self._has_warned = True  # not sooner, as a driver that is still starting up would die of the signal
            self._driver.terminate()


class _Pod:
    def __init__(self, run: RunDir, job: str) -> None:
        self._run, self._plan, self._folder = run, run.plan, JobFolder(run, job)
        self._node = int(os.environ["JOB_COMPLETION_INDEX"])
        self._files = self._folder.nodes[self._node]
        pod, host, address = (os.environ[name] for name in manifest.ABOUT_POD)
        self._own = Member(pod=pod, host=host, address=address)
        self._agents = {name: ShellAgent(name) for name in manifest.containers(self._plan).values()}
        self._tasks: dict[str, tuple[Task, Script]] = {}
        self._orders_done = 0
        self._listing: Script | None = None
        self._first = Peer(self._folder.nodes[0])
        self._incomplete, self._unready, self._leaving = (heartbeat.Silence() for _ in range(3))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self._own, "evicted", True))

    def _is_superseded(self) -> bool:
        return heartbeat.read(self._files.claim).text not in ("", self._own.pod)

    def _is_over(self) -> bool:
        return heartbeat.read(self._folder.end).exists

    def _take_place(self) -> bool:
        """Wait until the pod that this one replaces has left, or is silent. It may be saving, or only cut off."""
        heartbeat.write(self._files.claim, self._own.pod)
        old = Peer(self._files)
        while old.look().pod and not old.member.gone and old.silent_seconds <= 2 * SILENCE_SECONDS:
            if self._own.evicted or self._is_superseded() or self._is_over():
                return False
            time.sleep(_TURN_SECONDS)
        heartbeat.write(self._files.owner, self._own.pod)
        return True

    def _look_at_agents(self) -> None:
        own, main, count = self._own, self._agents[manifest.MAIN], manifest.gpu_count(self._plan)
        for agent in self._agents.values():
            agent.look()
            own.killed |= agent.has_died
        if own.ready or not all(agent.is_up for agent in self._agents.values()):
            return
        self._listing = self._listing or main.start(_LIST_CARDS if count else "")
        if (printed := self._listing.result()) is not None:
            own.gpus, own.ready = parse_cards(printed, count), True
            if any(gpu.name for gpu in own.gpus):
                samples.Sampler(self._run.gpu_metrics(self._node), self._sample, self._plan.config.metrics_interval)

    def _sample(self) -> list[str]:
        rows = self._agents[manifest.MAIN].sh(_SAMPLE).splitlines() if self._tasks else []
        return list(filter(samples.parse_row, rows))

    def _agent_of(self, task: Task) -> ShellAgent:
        return self._agents[manifest.container_of(self._plan, self._plan.stage(task.stage))]

    def _start(self, task: Task) -> None:
        if self._own.is_leaving:
            self._own.ended.append(task.name)
            return
        line = join(["env", f"{RUN_VARIABLE}={self._plan.uid}", f"{_TASK_VARIABLE}={task.name}", *task.argv])
        script = f"{line} >>{quote(str(task.folder.supervisor_log))} 2>&1\n{_sweep(task)}"
        self._tasks[task.name] = task, self._agent_of(task).start(script)

    def _look_at_tasks(self) -> None:
        for line in text_of(self._files.orders).split("\n")[self._orders_done : -1]:
            match line.split():
                case [self._own.pod, "start", attempt, stage]:
                    self._start(read_task(self._run.task(int(attempt), stage, self._node)))
                case [self._own.pod, "kill", name] if name in self._tasks:
                    self._agent_of(task := self._tasks[name][0]).start(_sweep(task))
            self._orders_done += 1
        for task, script in list(self._tasks.values()):
            if script.result() is not None or self._agent_of(task).has_died:
                del self._tasks[task.name]
                self._own.ended.append(task.name)
        self._own.running = list(self._tasks)

    def _give_cards_back(self) -> None:
        """Fail, and so be replaced after a pause in which others may have the cards. Not for ever, though."""
        waits = int(heartbeat.read(self._files.waits).text or 0) + 1
        heartbeat.write(self._files.waits, str(waits))
        if waits >= _MOST_WAITS:
            config = self._plan.config
            waited = f"{waits} tries of {duration(config.node_timeout)}"
            heartbeat.write(self._folder.end, f"its {config.nodes} pods were not all placed, in {waited}")

    def _must_leave(self) -> bool:
        own, timeout = self._own, self._plan.config.node_timeout
        first, has_first = (self._first.look(), self._first.is_there) if self._node else (own, True)
        is_driven = has_first and first.driving
        # A pod 0 that is only silent may come back, and then the ranks have lost nothing.
        if first.gone or not first.driving or (own.is_leaving and not has_first):
            for task, _ in self._tasks.values():
                requests.ask_to_stop(task.folder.stop)
        # Each of these counts the seconds for which its argument has stayed true.
        self._incomplete.look(not (is_driven or (has_first and first.all_placed)) or object())
        self._unready.look(not own.ready or object())
        self._leaving.look(own.is_leaving or object())
        is_idle = not (self._tasks or own.driving)
        if is_idle and not is_driven and requests.is_asked_to_stop(self._run.stop_request):
            OVER.touch()
        elif self._incomplete.seconds > max(timeout, SILENCE_SECONDS):
            self._give_cards_back()
        elif self._unready.seconds > _LONGEST_PULL_SECONDS:
            heartbeat.write(self._folder.end, f"the image did not start in pod {self._node} within an hour")
        else:
            return own.is_leaving and (is_idle or self._leaving.seconds > manifest.eviction_seconds(self._plan))
        return True

    def _serve(self) -> None:
        leader = None if self._node else _Leader(self._run, self._folder, self._own)
        # The end of this process ends the pod's containers, and with them its ranks and its driver.
        while not self._files.is_fenced(self._own.pod):
            with passed_over(OSError):  # a file server's hiccup ends no run
                self._own.evicted |= self._is_superseded()
                self._look_at_agents()
                self._look_at_tasks()
                if leader:
                    leader.look()
                self._own.gone = self._is_over() or self._must_leave()
                self._files.publish(self._own)
            if self._own.gone or (not os.path.lexists(self._folder.path) and self._has_lost_run()):
                return
            time.sleep(_TURN_SECONDS)

    def _has_lost_run(self) -> bool:
        """Tell whether the run was deleted or renamed, and has stayed so."""
        time.sleep(SILENCE_SECONDS)
        try:
            self._folder.path.stat()
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                OVER.touch()
        return OVER.exists()

    def run(self) -> int:
        if not self._is_over() and self._take_place():
            self._serve()
        if self._is_over():
            OVER.touch()
        return 0 if OVER.exists() else 1


if __name__ == "__main__":
    log.start(RunDir(sys.argv[1]).activity_log)
    sys.exit(_Pod(RunDir(sys.argv[1]), sys.argv[2]).run())
