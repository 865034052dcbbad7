"""Runs a command, and waits for all that it leaves running.

It prints CPU-seconds and the peak megabytes of the largest process: first the command's, then those of the rest.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    own, rest, code = [0.0, 0.0], [0.0, 0.0], 1
    with suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, 0)
            cost = own if pid == command else rest
            cost[:] = cost[0] + usage.ru_utime + usage.ru_stime, max(cost[1], usage.ru_maxrss * 1024 / 1e6)
            code = os.waitstatus_to_exitcode(status) if pid == command else code
    print(json.dumps([own, rest]))
    sys.exit(code)
