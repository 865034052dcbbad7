"""The settings that nanoGPT's configurator would arrive at. Its Python files are read, and never run."""

import ast
import operator
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from containerrun.text import suggestion

_LARGEST_FILE = 1 << 20
_UNREADABLE = (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError)
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def split_at_script(words: list[str]) -> tuple[str, list[str]]:
    """The first Python file that the words name, and its arguments."""
    at = next((at for at, word in enumerate(words) if word.endswith(".py")), None)
    return ("", words) if at is None else (words[at], words[at + 1 :])


def last_given(words: list[str], key: str) -> str | None:
    """The value of the last `--key=value`, unless a config file follows it and may set the key again."""
    for word in reversed(words):
        if word.startswith(f"--{key}="):
            return word.partition("=")[2]
        if "=" not in word:
            break
    return None


def _sets_any_name(statement: ast.stmt) -> bool:
    return any(
        (isinstance(node, ast.alias) and node.name == "*")
        or (isinstance(node, ast.Name) and node.id in ("exec", "globals", "locals", "vars"))
        for node in ast.walk(statement)
    )


def _written(text: str, expected: object) -> str:
    """How to write a value so that it has the type of `expected`."""
    if isinstance(expected, bool):
        return "False" if text.lower() in ("0", "false", "no", "off") else "True"
    try:
        return repr(text) if isinstance(expected, str) else repr(type(expected)(float(text)))  # type: ignore[call-arg]
    except _UNREADABLE:
        return repr(expected)


class Settings:
    def __init__(self, workspace: str, words: list[str]) -> None:
        self._workspace = workspace
        self.values: dict[str, Any] = {}
        """None for one that only running the code would tell."""
        self.problems: list[str] = []
        """The arguments at which the stock configurator would stop."""
        script, arguments = split_at_script(words)
        defaults, found, _ = self._text(script).partition("\nconfig_keys = ")
        self.is_stock = bool(found)
        """Whether the script was read, and takes its settings as nanoGPT's does."""
        self._knows_all_keys = self.is_stock
        self._read(defaults if found else "")
        for word in arguments:
            self._take(word)

    def number(self, key: str) -> int | None:
        return value if type(value := self.values.get(key)) is int else None

    def text(self, key: str) -> str | None:
        return value if isinstance(value := self.values.get(key), str) else None

    def _text(self, name: str) -> str:
        path = Path(self._workspace, name)
        try:
            return path.read_text(errors="replace") if path.is_file() and os.path.getsize(path) < _LARGEST_FILE else ""
        except (OSError, ValueError):
            return ""

    def _forget(self) -> None:
        self.values, self._knows_all_keys = dict.fromkeys(self.values), False

    def _value(self, node: ast.expr) -> Any:
        try:
            if isinstance(node, ast.Name):
                return self.values.get(node.id)
            if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
                sides = self._value(node.left), self._value(node.right)
                are_numbers = all(isinstance(side, int | float) and abs(side) < 1e18 for side in sides)
                return _ARITHMETIC[type(node.op)](*sides) if are_numbers else None
            return ast.literal_eval(node)
        except _UNREADABLE:
            return None

    def _read(self, source: str) -> None:
        try:
            statements = ast.parse(source).body
        except _UNREADABLE:
            self._forget()
            return
        for statement in statements:
            if _sets_any_name(statement):
                self._forget()
            plain = statement.targets if isinstance(statement, ast.Assign) else []
            value = self._value(statement.value) if isinstance(statement, ast.Assign) else None
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self.values[node.id] = value if node in plain else None
                elif isinstance(node, ast.alias):
                    self.values[node.asname or node.name] = None

    def _take(self, word: str) -> None:
        flag, equals, text = word.partition("=")
        if not equals and not word.startswith("--"):
            if source := self._text(word):
                self._read(source)
            else:
                self._forget()
            return
        if not (equals and flag.startswith("--")) or ("=" in text and "${" not in text):
            self.problems.append(f"nanoGPT takes only config files and --key=value, with one =, and not {word!r}.")
            return
        key, expected = flag[2:], self.values.get(flag[2:])
        if key not in self.values and self._knows_all_keys:
            self.problems.append(f"nanoGPT has no setting {key!r}. {suggestion(key, self.values, 'Remove it.')}")
        try:
            value = ast.literal_eval(text)
        except _UNREADABLE:
            value = text
        if expected is not None and type(value) is not type(expected) and "${" not in text:
            self.problems.append(
                f"nanoGPT needs {key} to be of type {type(expected).__name__}, and would read {word} as "
                f"{type(value).__name__}. Write {shlex.quote(f'{flag}={_written(text, expected)}')}."
            )
        self.values[key] = value
