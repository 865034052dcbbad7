"""Lets stacks.sh ask a process where it is. Nothing here runs, or is written, until it asks.

Any Python process answers SIGURG, which harms none that does not. For one in a process group, see collectives.py.
"""

import os

FOLDER_VARIABLE = "CONTAINERRUN_STACKS"
FOLDER = os.environ.get(FOLDER_VARIABLE, "")
_SIGURG = 23
_HIGH_DESCRIPTOR = 200


def out_of_the_way(descriptor: int) -> int:
    """Moves a descriptor to a high number, so that the program's own files get the numbers they would have had."""
    import fcntl

    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    finally:
        os.close(descriptor)


def start() -> None:
    if FOLDER and "CR_RANK" in os.environ and os.access(FOLDER, os.W_OK):
        import faulthandler

        path = f"{FOLDER}/rank{os.environ['CR_RANK']}.stackdump"
        descriptor = out_of_the_way(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        # Reading another thread's frames from a signal handler can crash the process.
        faulthandler.register(_SIGURG, descriptor, all_threads=False)


def attach(c10d: object) -> None:
    from . import collectives

    collectives.attach(c10d)
