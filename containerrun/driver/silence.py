"""Noticing, with no help from the trainer, that a run has gone silent."""

import time
from shlex import join

from containerrun.errors import Error
from containerrun.nodes.machines.base import Machine
from containerrun.record.layout import PRIVATE, RunDir

WARNING_SECONDS = 1800
_LOOKS = 10
_HELD_UP_SECONDS = 5


class StallDetector:
    """Silence is the whole run's: llm.c's other ranks print nothing, and a hung NCCL call shows 100% GPU use.

    Files are compared with an earlier look, and never with a clock: a file server's may be far off.
    """

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._files: list[str | None] | None = None
        self._heard_at = self._looked_at = self._awake_at = time.monotonic()
        self._cost = 0.0

    def heard(self) -> None:
        self._heard_at = self._looked_at = self._awake_at = time.monotonic()
        self._files = None

    def _now(self) -> float:
        """Whatever held us up, a file server or a suspended job, may have held up the ranks. That is not silence."""
        before, self._awake_at = self._awake_at, time.monotonic()
        if self._awake_at - before > _HELD_UP_SECONDS:
            self._heard_at = self._awake_at - (before - self._heard_at)
        return self._awake_at

    def _signature(self, machine: Machine, folders: list[str]) -> str | None:
        run = self._run
        ours = [word for name in (PRIVATE, run.events.name, "gpu_metrics*.csv") for word in ("-name", name, "-o")]
        find = ["find", "-H", str(run.path), *folders, "(", *ours[:-1], ")", "-prune", "-o", "-type", "f"]
        try:
            return machine.sh(f"{join(find)} -exec stat -c '%y %s %n' {{}} + 2>/dev/null | sort | cksum", timeout=60)
        except Error:
            return None

    def has_lasted(self, seconds: float, machines: list[Machine], folders: list[str]) -> bool:
        """Files are looked at only while the logs are silent. `folders` are watched as well as the run directory."""
        now = self._now()
        is_due = now - self._heard_at >= seconds
        # However many files there are, looking takes at most a tenth of the time.
        if not is_due and now - self._looked_at < max(seconds / _LOOKS, self._cost * _LOOKS):
            return False
        files = [self._signature(machine, folders) for machine in {node.host: node for node in machines}.values()]
        self._looked_at = self._now()
        self._cost = self._looked_at - now
        if files == self._files:
            return is_due
        self._files, self._heard_at = files, self._looked_at
        return False
