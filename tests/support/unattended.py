"""What the tests of unattended runs share."""

import contextlib
import json
import os
import signal
import time

from support.waiting import wait_until

TELL = "cat >> told.jsonl"


def told(project):
    path = project.dir / "told.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def silent(result):
    assert (result.code, result.stdout, result.stderr) == (0, "", ""), repr(result)


def settled(path):
    os.utime(path, (time.time() - 3600,) * 2)
    return path


def lose_run(project):
    """As a power cut does: everything is frozen first, so that no process sees another die."""

    def send(number):
        pids = project.processes()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    send(signal.SIGSTOP)
    wait_until(lambda: not send(signal.SIGKILL), "the run's processes to die")
