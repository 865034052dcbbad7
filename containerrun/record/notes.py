"""Keeps the note that a user has put on a run."""

from containerrun.errors import Findings
from containerrun.plan.secrets import load_secrets
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.secrets import hiding
from containerrun.text import printable

_FILE = "note"


def read(run: RunDir) -> str:
    return text_of(run.private / _FILE)


def one_line(run: RunDir) -> str:
    return " ".join(printable(read(run)).split())


def write(run: RunDir, text: str) -> None:
    load_secrets(run.plan, Findings())  # so that they are known, and can be hidden
    write_whole(run.private / _FILE, hiding.clean(printable(text.strip())))
