"""Runs one srun, and waits out a controller that is down.

The ranks run on meanwhile. The wait uses no retry, but counts towards `timeout`.
"""

import os
import re
import subprocess
import time
from collections.abc import Callable
from typing import IO

from containerrun import log
from containerrun.backends.slurm import commands as slurm
from containerrun.errors import Error
from containerrun.logs.files import read_range
from containerrun.record import event_log, events, requests
from containerrun.record.layout import RunDir, size_of

_NOT_LAUNCHED = re.compile(r"Unable to (?:confirm allocation|create step) for job .*")
_MOST_REFUSALS = 10


def wait_for_controller(run: RunDir) -> bool:
    """Wait until Slurm's controller answers. Returns False if the run was asked to stop first."""
    if slurm.answers():
        return True
    event_log.append(run, events.Note("waiting for Slurm's controller, which does not answer"))
    while not requests.is_asked_to_stop(run.stop_request):
        time.sleep(1)
        if slurm.answers():
            return True
    return False


class Step:
    """Like a Popen of srun. Its own words go to slurm.log, or with the tasks' to `output`."""

    def __init__(
        self,
        run: RunDir,
        argv: list[str],
        env: dict[str, str],
        output: IO[bytes] | None,
        has_begun: Callable[[], bool],
    ) -> None:
        self._run, self._argv, self._env, self._output, self._has_begun = run, argv, env, output, has_begun
        self._is_final, self._refusals = False, 0
        if not wait_for_controller(run):
            raise Error("stopped while Slurm's controller was down")
        self._spawn()

    def _spawn(self) -> None:
        with self._run.slurm_log.open("ab") as slurm_log:
            self._offset = size_of(self._run.slurm_log)
            if self._output:
                self._output.truncate(0)
            self._process = subprocess.Popen(
                self._argv, env=self._env, stdin=subprocess.PIPE, stdout=self._output, stderr=self._output or slurm_log
            )

    def said(self) -> bytes:
        if not self._output:
            return read_range(self._run.slurm_log, self._offset, 1 << 16)
        return os.pread(self._output.fileno(), os.fstat(self._output.fileno()).st_size, 0)

    def _is_worth_another_try(self) -> bool:
        if not (refusals := _NOT_LAUNCHED.findall(os.fsdecode(self.said()))) or self._has_begun():
            return False
        if any(map(slurm.DOWN.search, refusals)):  # it went down between our question and srun's
            return True
        # A controller that has just started refuses steps, for want of memory, until the nodes have reported to it.
        self._refusals += 1
        time.sleep(2)
        return self._refusals <= _MOST_REFUSALS

    def poll(self) -> int | None:
        code = self._process.poll()
        if code and not self._is_final:
            if self._is_worth_another_try() and wait_for_controller(self._run):
                log.info("starting srun again, as it launched nothing")
                self._spawn()
                return None
            self._is_final = True
        return code

    def terminate(self) -> None:
        self._is_final = True
        self._process.terminate()

    def wait(self, timeout: float) -> int:
        self._is_final = True
        return self._process.wait(timeout)

    def release(self) -> None:
        """End tasks that live until their input does."""
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self.wait(10)
        except subprocess.TimeoutExpired:
            self.terminate()
