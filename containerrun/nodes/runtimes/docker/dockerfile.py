"""What a Dockerfile's text says about the files, images and builder that it needs."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

_PLATFORM_ARGUMENT = r"(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)"
_OLD_FLAGS = ("--from", "--chown")


class _Instruction(NamedTuple):
    name: str
    flags: list[str]
    rest: str
    documents: list[str]
    """The words that end its here-documents."""


def _instructions(text: str) -> Iterator[_Instruction]:
    lines = deque(re.sub(r"\\\s*\n", " ", re.sub(r"(?m)^[ \t]*#.*\n?", "", text)).split("\n"))
    while lines:
        if found := re.fullmatch(r"\s*([A-Za-z]+)\s+((?:--\S+\s+)*)(.+)", lines.popleft()):
            words = re.findall(r"""(?<!<)<<-?[ \t]*["']?([\w.-]+)""", found[3])
            ends = [word for word in words if word in map(str.strip, lines)]
            while ends and lines and lines.popleft().strip() != ends[-1]:
                pass
            yield _Instruction(found[1].upper(), found[2].split(), found[3], ends)


def _bound_sources(flags: list[str]) -> list[str]:
    mounts = (flag.removeprefix("--mount=").split(",") for flag in flags if flag.startswith("--mount="))
    tables = [dict(field.partition("=")[::2] for field in mount) for mount in mounts]
    bound = [table for table in tables if table.get("type", "bind") == "bind" and "from" not in table]
    return [table.get("source") or table.get("src") or "." for table in bound]


def used_sources(text: str) -> list[str] | None:
    """What COPY, ADD and RUN's mounts take from the context; None if that cannot be told without building."""
    words = []
    for name, flags, rest, _ in _instructions(text):
        if name == "RUN":
            words += _bound_sources(flags)
        elif name in ("COPY", "ADD") and not any(flag.startswith("--from") for flag in flags):
            if re.search(r"[$\"'\\`]|^\[", rest):
                return None
            words += rest.split()[:-1]
    sources = [os.path.normpath(word.lstrip("/") or ".") for word in words]
    return None if any(source == "." or re.search("[$\"']", source) for source in sources) else sources


def base_images(text: str) -> list[str]:
    """Those that are named outright."""
    lines = [rest.split() for name, _, rest, _ in _instructions(text) if name == "FROM"]
    stages = {words[2].lower() for words in lines if len(words) > 2} | {"scratch"}
    return [words[0] for words in lines if words and words[0].lower() not in stages and "$" not in words[0]]


def needs_buildkit(text: str, arguments: Collection[str] = ()) -> list[str]:
    """What the old builder would refuse or, worse, pass over. `arguments` are the names of the build's arguments."""
    found = []
    given = {*arguments, *re.findall(rf"\b({_PLATFORM_ARGUMENT})=[^\s$\"]", text)}
    for name, flags, rest, documents in _instructions(text):
        if name in ("RUN", "COPY", "ADD"):
            found += [f"{name} {flag.partition('=')[0]}" for flag in flags if not flag.startswith(_OLD_FLAGS)]
            found += [f"{name} <<{end}" for end in documents]
        elif name in ("ARG", "FROM"):
            used = re.findall(rf"\b{_PLATFORM_ARGUMENT}\b", " ".join([*flags, rest]))
            found += [argument for argument in used if argument not in given]
    return list(dict.fromkeys(found))
