"""A command that is started from inside a rank."""

import os
import sys

_MARKS = ("CONTAINERRUN_RUN", "CONTAINERRUN_JOB")


def leave_outer_run() -> None:
    """Start again without the variables by which the outer run finds and kills its processes when it ends.

    Unsetting them is not enough: /proc shows a process, and its forks, with the environment that it was started with.
    """
    if any(name in os.environ for name in _MARKS):
        env = {name: value for name, value in os.environ.items() if name not in _MARKS}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)
