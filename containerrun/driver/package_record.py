"""Recording the interpreter and the packages of a stage on the host, beside its logs."""

import threading
from collections.abc import Callable
from functools import partial
from shlex import quote

from containerrun.backends.base import Executor
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.machines.local import LocalMachine
from containerrun.nodes.packages import answer_file, is_asked_in_rank, list_packages, package_changes, probe_script
from containerrun.plan.bind import Binding
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.text import some

_LAST_WAIT_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 60


class PackageRecorder:
    """It asks in a thread, since Python may take seconds to start from a network file system."""

    def __init__(self, run: RunDir, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._threads: list[threading.Thread] = []
        self._is_over = threading.Event()

    def begin(self, binding: Binding, executor: Executor) -> None:
        stage = binding.stage
        if is_asked_in_rank(binding):
            node = binding.plan.nodes_of(stage)[0]
            path = answer_file(self._run.task(self._attempt, stage.name, node))
            ask = partial(self._await_answer, executor.machine(node), path)
        elif script := probe_script(binding):
            ask = partial(list_packages, (executor.other_hosts() or [LocalMachine()])[0], script)
        else:
            return
        self._threads.append(threading.Thread(target=self._record, args=(stage.name, ask), daemon=True))
        self._threads[-1].start()

    def _await_answer(self, machine: Machine, path: str) -> str:
        pause = 0.25
        while True:
            is_over = self._is_over.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            if (answer := list_packages(machine, f"cat {quote(path)} 2>/dev/null; true")) or is_over:
                return answer

    def _record(self, stage: str, ask: Callable[[], str]) -> None:
        with passed_over(Error, OSError):
            now, first = ask(), text_of(path := self._run.packages(stage))
            if now and now != first:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self._run.packages(stage, self._attempt) if first else path, now)
            if now and first and (changes := package_changes(first, now)):
                message = f"attempt {self._attempt} has other Python packages than the first: {some(changes)}."
                event_log.append(self._run, events.Warned(message))

    def finish(self) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join(_LAST_WAIT_SECONDS)
