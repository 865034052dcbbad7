"""Recording the interpreter and the packages of a stage on the host, beside its logs."""

import threading

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.packages import list_packages, package_changes, probe_script
from containerrun.plan.bind import Binding
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.text import some

_LAST_WAIT_SECONDS = 5


class PackageRecorder:
    """It asks in a thread, since activating an environment may take seconds that the ranks need not wait."""

    def __init__(self, run: RunDir, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        self._threads: list[threading.Thread] = []

    def begin(self, binding: Binding, machine: Machine) -> None:
        if script := probe_script(binding):
            arguments = (binding.stage.name, machine, script)
            self._threads.append(threading.Thread(target=self._record, args=arguments, daemon=True))
            self._threads[-1].start()

    def _record(self, stage: str, machine: Machine, script: str) -> None:
        with passed_over(Error, OSError):
            now, first = list_packages(machine, script), text_of(path := self._run.packages(stage))
            if now and now != first:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self._run.packages(stage, self._attempt) if first else path, now)
            if now and first and (changes := package_changes(first, now)):
                message = f"attempt {self._attempt} has other Python packages than the first: {some(changes)}."
                event_log.append(self._run, events.Warned(message))

    def finish(self) -> None:
        for thread in self._threads:
            thread.join(_LAST_WAIT_SECONDS)
