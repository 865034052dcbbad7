"""Noticing, with no help from the trainer, that a run has gone silent."""

import time
from contextlib import suppress
from shlex import join

from containerrun.backends.machine import Machine
from containerrun.errors import Error
from containerrun.record.layout import PRIVATE, RunDir

WARNING_SECONDS = 1800


class Silence:
    """Silence is the whole run's: llm.c's other ranks print nothing, and a hung NCCL call shows 100% GPU use."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._heard_at = time.monotonic()

    def heard(self) -> None:
        self._heard_at = time.monotonic()

    def _since_a_file_changed(self, machine: Machine, folders: list[str]) -> float:
        run = self._run
        ours = [word for name in (PRIVATE, run.events.name, "gpu_metrics*.csv") for word in ("-name", name, "-o")]
        find = ["find", str(run.path), *folders, "(", *ours[:-1], ")", "-prune", "-o", "-type", "f"]
        script = f"date +%s.%N; {join(find)} -exec stat -c %.3Y {{}} + 2>/dev/null | sort -n | tail -n 1"
        with suppress(Error, ValueError):
            now, newest = map(float, machine.sh(script, timeout=60).split())
            return max(0.0, now - newest)
        return float("inf")

    def has_lasted(self, seconds: float, machines: list[Machine], folders: list[str]) -> bool:
        """Files are looked at only once the logs have been silent that long. `folders` are watched as well."""
        if time.monotonic() - self._heard_at < seconds:
            return False
        distinct = {machine.host: machine for machine in machines}.values()
        quiet = min(self._since_a_file_changed(machine, folders) for machine in distinct)
        self._heard_at = max(self._heard_at, time.monotonic() - quiet)
        return quiet >= seconds
