"""Reads scripts without running them: their files, the commands in shell text, and its `$` references."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PYTHON = r"python[\d.]*"
"""The name of an interpreter, as a regular expression."""
RUNS_PYTHON = rf"{PYTHON}|torchrun|accelerate|deepspeed"
MENTIONS_PYTHON = rf"\b({RUNS_PYTHON})\b|\.py\b"
"""To search shell text for a sign that it starts Python."""
SHELL = r"(?:ba|da|z)?sh"
_LARGEST_SCRIPT = 1 << 20
_WORD = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\$\([^()]*\)|(?<==)\([^()]*\)|[<>]&|\\.|[^\s;&|()'"\\])+"""
_TOKEN = re.compile(rf"#[^\n]*|(?P<word>{_WORD})|(?P<end>[\n;&|()])", re.DOTALL)
_REFERENCE = re.compile(r"""\$(?:\{((?:[^{}'"$\n]|'[^'\n]*'|"[^"$\n]*")*)\}|\{?[#!]?([A-Za-z_]\w*|[\d@*#]))""")
_ARITHMETIC = re.compile(r"\(\((.*?)\)\)")
_HEREDOC = re.compile(r"""(?<!<)<<-?[ \t]*(['"\\]?)([A-Za-z_]\w*)['"]?""")


def read_script(path: str) -> str:
    """Returns the text of a script, or nothing if the file is missing, unreadable or too large to be one."""
    with suppress(OSError, ValueError):  # it may be in the image, or on the hosts alone
        if os.path.isfile(path) and os.path.getsize(path) < _LARGEST_SCRIPT:
            return Path(path).read_text(errors="replace")
    return ""


def is_shell_script(path: str, text: str) -> bool:
    return path.endswith((".sh", ".bash")) or bool(re.match(r"#!.*sh\b", text))


def is_python(word: str) -> bool:
    """Whether the word names a Python interpreter, with or without its folder."""
    return bool(re.fullmatch(PYTHON, os.path.basename(word)))


def possible_paths(script: str) -> list[str]:
    """Returns every piece of shell text that could name a file, even inside quotes."""
    return re.findall(r"[^\s'\";]+", script)


def simple_commands(script: str) -> Iterator[list[str]]:
    """Yields the words of each command of a shell script, roughly as the shell would split them."""
    words: list[str] = []
    for token in _TOKEN.finditer(script.replace("\\\n", " ") + "\n"):
        if token["word"]:
            words.append(re.sub("['\"]", "", token["word"]))
        elif token["end"] and words:
            yield words
            words = []


class Reference(NamedTuple):
    text: str
    """What is between the braces, or the name where there are none."""
    start: int
    end: int
    has_braces: bool
    quoted: str = ""
    """The single-quoted text around it, which this shell leaves alone and another may read."""


def _reference(match: re.Match[str], quoted: str = "") -> Reference:
    return Reference(match[1] or match[2] or "", *match.span(), match[1] is not None, quoted)


def _within(script: str, start: int, end: int, *, is_quoted: bool) -> Iterator[Reference]:
    for match in _REFERENCE.finditer(script, start, end):
        yield _reference(match, script[start:end] * (is_quoted or script[match.start() - 1] == "\\"))


def references(script: str) -> Iterator[Reference]:
    """Yields the script's `$` references in order, except those in comments."""
    at, opened = 0, [""]
    heredocs: list[re.Match[str]] = []
    while at < len(script):
        character, following, in_quotes = script[at], at + 1, opened[-1] == '"'
        if character == "\\":
            if match := _REFERENCE.match(script, following):
                yield _reference(match, " ")
            following += 1
        elif match := _REFERENCE.match(script, at):
            yield _reference(match)
            following = match.end()
        elif character == '"':
            opened = opened[:-1] if in_quotes else [*opened, '"']
        elif character == "(" and (not in_quotes or script[at - 1] == "$"):
            opened.append("(")
            if sums := _ARITHMETIC.match(script, at):
                yield from (Reference(name, at, at, False) for name in re.findall(r"[A-Za-z_]\w*", sums[1]))
        elif in_quotes:
            pass
        elif character == ")" and opened[-1] == "(":
            opened.pop()
        elif character == "'":
            following = script.find("'", following) + 1 or len(script)
            yield from _within(script, at, following, is_quoted=True)
        elif character == "#" and script[at - 1 : at] in " \t\n;":
            following = end if (end := script.find("\n", at)) >= 0 else len(script)
        elif match := _HEREDOC.match(script, at):
            heredocs.append(match)
            following = match.end()
        elif character == "\n":
            for heredoc in heredocs:
                if last := re.compile(rf"(?m)^\t*{heredoc[2]}$").search(script, following):
                    yield from _within(script, following, last.start(), is_quoted=bool(heredoc[1]))
                    following = last.end()
            heredocs = []
        at = following


def reads_arguments(script: str) -> bool:
    """Whether the script can be using its "$@". A file that it sources gets them too."""
    if re.search(r"(?m)\bgetopts\b|\bBASH_ARGV\b|\bfor\s+\w+\s*(;|$|do\b)", script):
        return True
    sourced = re.findall(r"(?m)(?:^|[;&|]|\bthen|\bdo)[ \t]*(?:source|\.)[ \t]+([^\n;&|]+)", script)
    if any(not re.search(r"activate|conda|profile|bashrc|\.env\b", file) for file in sourced):
        return True
    return any(
        re.match(r"[!#]?[1-9@*]|#$", found.text) and (not found.quoted or re.search(r"\beval\b", script))
        for found in references(script)
    )
