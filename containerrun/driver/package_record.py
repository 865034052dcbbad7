"""Recording the interpreter and the packages of a stage on the host, beside its logs."""

import threading
from collections.abc import Callable
from functools import cache, partial

from containerrun.backends.base import Executor
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.local import LocalMachine
from containerrun.nodes.packages import is_asked_in_rank, list_packages, package_changes, probe_script, reading_script
from containerrun.plan.bind import Binding
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.text import some

_LAST_WAIT_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 60


class PackageRecorder:
    """Records each stage's packages from a thread, since Python may be slow to start from a network file system."""

    def __init__(self, run: RunDir, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._threads: list[threading.Thread] = []
        self._is_over = threading.Event()

    def begin(self, binding: Binding, executor: Executor) -> None:
        stage = binding.stage
        if stage.runtime_kind.is_container:
            return
        node = binding.plan.nodes_of(stage)[0]
        script = reading_script(self._run.task(self._attempt, stage.name, node))
        asks: list[Callable[[], str]] = [partial(list_packages, executor.remote.machine(node), script)]
        if not is_asked_in_rank(binding) and (probe := probe_script(binding)):
            asks.append(cache(partial(list_packages, (executor.remote.other_hosts() or [LocalMachine()])[0], probe)))
        self._threads.append(threading.Thread(target=self._follow, args=(stage.name, asks), daemon=True))
        self._threads[-1].start()

    def _follow(self, stage: str, asks: list[Callable[[], str]]) -> None:
        """Ask until the attempt is over, since a better answer may come when the trainer itself starts."""
        first, known, pause, is_over = text_of(path := self._run.packages(stage)), "", 0.25, False
        while not is_over:
            is_over = self._is_over.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            with passed_over(Error, OSError):
                now = asks[0]() or (asks[-1]() if is_over or pause > 4 else "")
                if now not in ("", known) and not first:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_whole(path, now)
                known = now or known
                if first and known and (is_over or pause == _LONGEST_PAUSE_SECONDS):
                    return self._compare(stage, first, known)
        return None

    def _compare(self, stage: str, first: str, now: str) -> None:
        if now != first:
            write_whole(self._run.packages(stage, self._attempt), now)
        if changes := package_changes(first, now):
            message = f"attempt {self._attempt} has other Python packages than the first: {some(changes)}."
            event_log.append(self._run, events.Warned(message))

    def finish(self) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join(_LAST_WAIT_SECONDS)
