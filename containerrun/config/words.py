"""Splitting a command into words as a shell would, with no shell and with placeholders left whole."""

import re

from containerrun.config.placeholders import Expression, pieces
from containerrun.errors import Error

_TOKEN = re.compile(
    r"""(?P<space>\s+|\\[ \t]*\n)|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"|\\(?P<escaped>.)"""
    r"|(?P<bare>\w+|.)",
    re.DOTALL,
)
_SHELL_EXPANSION = re.compile(r"\$(?:\w+|[(@*?])|`")
_SHELL_OPERATOR = re.compile(r"[|&;<>]+")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
_LONG_DASHES = "\u2013\u2014\u2212"
_LIFTED = re.compile("\0(\\d+)\0")


def _needs_shell(found: str) -> Error:
    return Error(
        f"{found} means something only to a shell, and none reads these words. "
        "Use `shell` instead of `command`, or put it in single quotes to pass it on as text."
    )


def _double_quoted(text: str) -> str:
    if found := _SHELL_EXPANSION.search(re.sub(r"\\.", " ", text)):
        raise _needs_shell(found[0])
    return re.sub(r'\\([$`"\\])|\\\n', lambda match: match[1] or "", text)


def _check_bare(line: str, position: int) -> None:
    if found := _SHELL_OPERATOR.match(line, position) or _SHELL_EXPANSION.match(line, position):
        raise _needs_shell(found[0])
    if line[position] in _CURLY_QUOTES:
        raise Error(f"{line[position]} is a curly quote. Use straight quotes: ' or \".")
    if line[position] in "'\"":
        raise Error(f"a {line[position]} is never closed. Close it, or put a backslash before it.")


def split_words(command: str) -> list[str]:
    """The words of `command`, each still a template. A placeholder's value can never become two words."""
    lifted: list[str] = []
    parts = []
    for piece in pieces(command):
        if isinstance(piece, Expression):
            parts.append(f"\0{len(lifted)}\0")
            lifted.append(piece)
        else:
            parts.append(piece)
    line = "".join(parts)

    words: list[list[str]] = []
    between, position = True, 0
    while token := _TOKEN.match(line, position):
        position = token.end()
        kind = token.lastgroup or ""
        text = token[kind]
        if kind == "space":
            between = True
            continue
        if kind == "bare" and between and text == "#":
            position = end if (end := line.find("\n", position)) >= 0 else len(line)
            continue
        if kind == "bare" and between and text in _LONG_DASHES and line[position : position + 1].isalpha():
            raise Error(f"{text} is a long dash, as word processors write one. Type - or --, or put it in quotes.")
        if kind == "bare" and between and line.startswith("~/", token.start()):
            text = f"\0{len(lifted)}\0"
            lifted.append("env.HOME")
        elif kind == "bare":
            _check_bare(line, token.start())
        elif kind == "double":
            text = _double_quoted(text)
        if between:
            words.append([])
        words[-1].append(text)
        between = False
    return [_template("".join(word), lifted) for word in words]


def _template(word: str, lifted: list[str]) -> str:
    # Quoting can bring a literal $ next to a { or a placeholder, where it would be read as syntax.
    word = re.sub("\\$(?=[{\0])", "${'$'}", word)
    return _LIFTED.sub(lambda match: f"${{{lifted[int(match[1])]}}}", word)
