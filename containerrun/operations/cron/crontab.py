"""Reads and edits our lines in the user's crontab. Other lines stay byte for byte."""

import fcntl
import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.plan.model import Identity
from containerrun.record import index

_MARK = "# containerrun schedule"
_OURS = re.compile(rf"\s*(@\w+|(?!#)(?:\S+\s+){{4}}\S+)\s+(.*) {_MARK}\s*")
_VARIABLE = re.compile(r"""\s*([A-Za-z_]\w*)\s*=\s*(["']?)(.*?)\2\s*""")
_LONGEST_COMMAND = 990  # Debian's cron takes under 1,000 bytes


class Entry(NamedTuple):
    expression: str
    identity: Identity


def _quoted(word: str) -> str:
    r"""Quotes a word for the shell and for cron, which ends a command at a bare %.

    Some crons turn \\ into \ and some leave \% to the shell, so no backslash is left beside either character.
    """
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escapes = {"'": "'\"'\"'", "%": "'\\%'", "\\": "\\''"}
    return "'" + "".join(escapes.get(character, character) for character in word) + "'"


def line_for(expression: str, variables: dict[str, str], argv: list[str]) -> str:
    for word in (*variables.values(), *argv):
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", word):
            raise Error(
                f"{word[:80]!r} has a line break or a control character, which a crontab cannot hold. "
                "Rename it or, if it is a value, put it in runs.toml."
            )
    words = [f"{name}={_quoted(value)}" for name, value in variables.items()] + [*map(_quoted, argv), _MARK]
    if (length := len(os.fsencode(command := " ".join(words)))) > _LONGEST_COMMAND:
        raise Error(
            f"the command would be {length:,} bytes, and cron takes {_LONGEST_COMMAND}. "
            "Move --set values and ARGS into runs.toml, or use shorter paths."
        )
    return f"{expression} {command}"


def entry_of(line: str) -> Entry | None:
    """Parses one of our crontab lines. Returns None for any other line, or one that is commented out."""
    with suppress(ValueError, IndexError):
        if found := _OURS.fullmatch(line):
            words = shlex.split(found[2])
            name, _, tag = words[words.index("--cron") - 1].partition(":")
            return Entry(" ".join(found[1].split()), Identity(words[words.index("-c") + 1], name, tag or None))
    return None


def _crontab(*words: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["crontab", *words], input=given, capture_output=True, env=os.environ | {"LC_ALL": "C"})
    except FileNotFoundError:
        raise Error(
            "there is no crontab command. Install cron, or start `up NAME --cron` by a systemd timer."
        ) from None


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(os.fsdecode(done.stderr + done.stdout).split()).rstrip(".") or f"exit code {done.returncode}"


def read() -> list[str]:
    done = _crontab("-l")
    if not done.returncode:
        return os.fsdecode(done.stdout).removesuffix("\n").split("\n") if done.stdout else []
    # Any other failure must not pass for an empty crontab, which we would then write back.
    if re.search(rb"no crontab|can't open .*No such file", done.stderr):
        return []
    raise Error(f"cannot read your crontab: {_complaint(done)}. `crontab -l` must work.")


@contextmanager
def editing() -> Iterator[list[str]]:
    """Yields the crontab's lines under a lock, and writes them back if they have been changed."""
    index.state_folder().mkdir(parents=True, exist_ok=True)
    with (index.state_folder() / "crontab.lock").open("a") as lock:
        with passed_over(OSError):  # some network file systems have no flock
            fcntl.flock(lock, fcntl.LOCK_EX)
        lines = list(before := read())
        yield lines
        text = os.fsencode("".join(f"{line}\n" for line in lines))
        if lines != before and (done := _crontab("-", given=text)).returncode:
            raise Error(f"cron refused the new crontab, and keeps the old one: {_complaint(done)}.")


def places_of(lines: list[str], identity: Identity) -> list[int]:
    return [number for number, line in enumerate(lines) if (entry := entry_of(line)) and entry.identity == identity]


def put(lines: list[str], identity: Identity, line: str) -> None:
    """Adds an identity's line, in place of any old one, since a crontab's variables hold for the lines below them."""
    first, *repeats = places_of(lines, identity) or [len(lines)]
    for number in reversed(repeats):
        del lines[number]
    lines[first : first + 1] = [line]


def environment(lines: list[str], identity: Identity) -> dict[str, str]:
    """Returns the environment that cron gives the identity's line: its defaults, and the variables above it."""
    account = pwd.getpwuid(os.getuid())
    bare = {"SHELL": "/bin/sh", "PATH": "/usr/bin:/bin", "HOME": account.pw_dir, "LOGNAME": account.pw_name}
    above = lines[: min(places_of(lines, identity), default=len(lines))]
    return bare | {found[1]: found[3] for found in map(_VARIABLE.fullmatch, above) if found}


def _system_zone() -> tzinfo:
    """Returns the machine's time zone, which cron uses whatever TZ is in the user's shell."""
    with passed_over(OSError, ValueError), open("/etc/localtime", "rb") as file:
        return ZoneInfo.from_file(file)
    return timezone.utc


def next_start(expression: str) -> datetime | None:
    with passed_over(CronSimError):
        return next(CronSim(expression, datetime.now(_system_zone())), None)
    return None
