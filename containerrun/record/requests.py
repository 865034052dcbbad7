"""Asks a driver or a supervisor, from any host, to stop or to pass on a signal.

An NFS client remembers for a minute that a name is missing. So a request is a line added to a file that is there from
the start. A stop is also an empty file, which needs no room on a full disk.
"""

import os
from pathlib import Path

from containerrun.log import passed_over
from containerrun.record.layout import RunDir, text_of


def _mailbox(request: Path) -> Path:
    return request.with_name("requests")


def post(request: Path, line: str) -> None:
    with passed_over(OSError), open(os.open(_mailbox(request), os.O_WRONLY | os.O_APPEND), "w") as mailbox:
        mailbox.write(line + "\n")


def is_asked(request: Path, line: str) -> bool:
    return line in text_of(_mailbox(request)).split("\n")[:-1]


def expect(request: Path) -> None:
    """Make the file that will carry the request. Call it before anyone looks for that."""
    _mailbox(request).open("ab").close()


def reset(run: RunDir) -> None:
    """Withdraw the requests of a run that starts or resumes."""
    _mailbox(run.stop_request).write_bytes(b"")
    run.stop_request.unlink(missing_ok=True)


def ask_to_stop(request: Path) -> None:
    """Ask for a stop. `request` is a run's `stop_request`, or a task's `stop`."""
    if "stop\n" not in text_of(_mailbox(request)):
        post(request, "stop")
    request.open("ab").close()


def ask_to_hurry(request: Path) -> None:
    """Ask for the ranks to be killed now, even in the middle of a save."""
    if not is_asked_to_hurry(request):
        post(request, "now")


def is_asked_to_hurry(request: Path) -> bool:
    return "now\n" in text_of(_mailbox(request))


def forgo_save(request: Path) -> None:
    """Have a stop not ask for a checkpoint first."""
    post(request, "unsaved")


def may_save_first(request: Path) -> bool:
    return not (is_asked(request, "unsaved") or is_asked_to_hurry(request))


def ask_to_signal(request: Path, name: str) -> None:
    post(request, f"signal {name}")


def is_asked_to_stop(request: Path) -> bool:
    if "stop\n" in text_of(_mailbox(request)):
        return True
    try:
        request.open("rb").close()  # NFS also remembers a name that is gone, until it is opened
    except OSError:
        return False
    return True
