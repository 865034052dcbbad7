"""`${...}`: finding placeholders in text, and working out their values."""

import ast
import math
import operator
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import simpleeval

from containerrun import limits
from containerrun.config.spelling import Spelled, spelled, toml_float
from containerrun.errors import Error
from containerrun.text import suggestion

_PLACEHOLDER = re.compile(r"""\$\$\{|\$\{((?:[^}'"]|'[^']*'|"[^"]*")*)\}|\$\{""")
_STAGE_NAME = re.compile(r"stages\.[\w.-]+\.(checkpoint|host|port)")
_NUMBER = re.compile(r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
WILDCARD = re.compile(r"[*?]|\[[!^]?[\w.,:+-]+\]")


class Late(str):
    """Text that still holds a `${name}`, because that value is known only once the run has started."""


class NoWord(str):
    """The literal '' of a conditional, as in `${'--amp' if amp else ''}`. It adds no word to a command."""


class Pattern(str):
    """A word with a wildcard. `shell` is how to write it so that a shell expands that, and nothing else in it."""

    shell: str


class Expression(str):
    """What stands between `${` and `}`."""


class Unusable(Error):
    """An error that already names the key or param at fault."""


class _NotYet(Exception):
    pass


class _Unset:
    def __init__(self, name: str) -> None:
        self.error = Error(f"{name} is not set in the environment. Set it, or write ${{env.{name} or 'default'}}.")

    def __bool__(self) -> bool:
        return False


def pieces(template: str) -> Iterator[str]:
    """Splits a template into its literal text and its Expressions, in order."""
    position = 0
    for match in _PLACEHOLDER.finditer(template):
        if match.start() > position:
            yield template[position : match.start()]
        if match[0] == "${":
            raise Error(f"{template[match.start() :][:40]!r} is never closed. Add the }}, or write $${{ for a literal.")
        yield Expression("'${'") if match[1] is None else Expression(match[1].strip())
        position = match.end()
    if position < len(template):
        yield template[position:]


def rewritten(template: str, rewrite: Callable[[str], str]) -> str:
    """Returns the template with `rewrite` applied to each of its expressions."""
    return _PLACEHOLDER.sub(lambda match: f"${{{rewrite(match[1])}}}" if match[1] else match[0], template)


def _formatted(value: Any) -> Any:
    """Turns a computed float that is a whole number into an integer."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 1e18 else value


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(_formatted(value))
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return "" if value is None else str(value)


def plain(value: Any) -> Any:
    """Returns a value as it will be once stored: Late text becomes ordinary text, and a number prints as before."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value := _formatted(value), float):
        return spelled(str(value)) if math.isfinite(value) else str(value)
    return str(value) if isinstance(value, str) else value


def differ(one: Any, other: Any) -> bool:
    """Whether two values reach a program as different text: 3.1 is not 3.10, but "32" is 32."""
    if isinstance(one, str | int | float) and isinstance(other, str | int | float):
        return as_text(one) != as_text(other)
    return bool(one != other) or (isinstance(one, list) and as_text(one) != as_text(other))


def as_number(value: Any) -> Any:
    """Converts text that spells a number to that number, and returns anything else as it is."""
    if isinstance(value, _Unset):
        raise value.error
    if isinstance(value, str) and len(value) < 64 and _NUMBER.fullmatch(value.strip()):
        digits = value.strip().replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if isinstance(value, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,16}", value):
        return int(value, 16)
    return float(value) if isinstance(value, Spelled) else value


def _unquoted(value: Any) -> Any:
    """Converts a param typed as "32" to the number, as long as that prints as it was typed."""
    return number if as_text(number := as_number(value)) == value else value


def _pattern(parts: list[Any]) -> Pattern:
    word = Pattern("".join(map(as_text, parts)))
    word.shell = "".join(part.shell if isinstance(part, Pattern) else shlex.quote(as_text(part)) for part in parts)
    return word


def _wildcard(text: str) -> Pattern:
    if not WILDCARD.fullmatch(text):
        raise ValueError(f"{text!r} is no wildcard")
    word = Pattern(text)
    word.shell = text
    return word


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        a, b = as_number(left), as_number(right)
        if not (isinstance(a, int | float) and isinstance(b, int | float)):
            if operation is operator.add:
                return as_text(left) + as_text(right)
            raise TypeError(f"{b if isinstance(a, int | float) else a!r} is not a number")
        if (operation is operator.pow and abs(b) > 1024) or abs(result := operation(a, b)) > 1e100:
            raise OverflowError("the result is too large")
        return result

    return apply


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*map(as_number, values))


_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_OTHERS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{node: _arithmetic(function) for node, function in _ARITHMETIC.items()},
    **{node: _on_numbers(function) for node, function in _OTHERS.items()},
    ast.Not: operator.not_,
}
_PLAIN_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "int": int, "abs": abs, "ceil": math.ceil}
_FUNCTIONS = {name: _on_numbers(function) for name, function in _PLAIN_FUNCTIONS.items()}
_FUNCTIONS |= {"float": _on_numbers(lambda number: spelled(repr(float(number)))), "glob": _wildcard}
_CONSTANTS = {"true": True, "false": False}
_SYNTAX = (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Constant, ast.Name, ast.Attribute)


def _dotted(node: ast.expr) -> str:
    """Returns `a.b.c` as text, or nothing for any other expression."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _dotted(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


@lru_cache(maxsize=1024)
def _parse(source: str) -> tuple[ast.expr, list[str], list[str]]:
    """Returns an expression's tree, and the names and environment variables that it uses."""
    if len(source) > limits.EXPRESSION_CHARACTERS:
        raise Error(f"an expression is over {limits.EXPRESSION_CHARACTERS:,} characters. Split it into params.")
    try:
        tree = ast.parse(f"({source})", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        fix = "It holds a name or an expression, such as ${env.NAME or 'default'}."
        fix = "Use straight quotes." if re.search("[\u2018\u2019\u201c\u201d]", source) else fix
        raise Error(f"cannot read ${{{source}}}. {fix}") from None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    if not (
        all(isinstance(node, _SYNTAX) for node in nodes)
        and all(re.fullmatch(r"env|after|metrics|stages(\.\w+)?", _dotted(node)) for node in owners)
        and all(isinstance(node, ast.Name) and node.id in _FUNCTIONS for node in called)
    ):
        raise Error(
            f"${{{source}}} may use only bare names, env.NAME, quoted text, arithmetic, comparisons, or, if, "
            f"and the functions {', '.join(_FUNCTIONS)}."
        )
    names = [name for node in nodes if node not in owners + called and (name := _dotted(node))]
    variables = [name.removeprefix("env.") for name in names if name.startswith("env.")]
    return tree, [name for name in names if not name.startswith("env.")], variables


def _constant(source: str, tree: ast.expr, node: ast.Constant) -> Any:
    typed = ast.get_source_segment(f"({source})", node) or ""
    if isinstance(node.value, float):
        return toml_float(typed) if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", typed) else node.value
    branches = (branch for one in ast.walk(tree) if isinstance(one, ast.IfExp) for branch in (one.body, one.orelse))
    return NoWord() if typed in ("''", '""') and node in branches else node.value


def names_in(source: str) -> list[str]:
    """Returns the names that an expression uses, such as `lr` and `metrics.mfu`. Raises Error on bad syntax."""
    return [source] if _STAGE_NAME.fullmatch(source) else _parse(source)[1]


class Scope:
    """The names that placeholders may use. Each is worked out once, when it is first needed.

    A built-in may be a function of no arguments. `used_environment` gathers the variables that were read.
    """

    def __init__(self, params: Mapping[str, Any], builtins: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        self.params = params
        self.builtins = builtins
        self.environment = environment
        self.used_environment: dict[str, str | None] = {}
        self._values: dict[str, Any] = {}
        self._pending: list[str] = []

    def names(self) -> list[str]:
        return list({**self.builtins, **self.params})

    def __getitem__(self, name: str) -> Any:
        # A param shadows a built-in name, but may itself be written in terms of that built-in.
        is_param = name in self.params and not (name in self.builtins and self._pending[-1:] == [f"params.{name}"])
        key = f"params.{name}" if is_param else name
        if key not in self._values:
            if key in self._pending:
                circle = " -> ".join([*self._pending[self._pending.index(key) :], key])
                raise Unusable(f"{key} depends on itself: {circle}. Give one of them a plain value.")
            if len(self._pending) > limits.PLACEHOLDER_DEPTH:
                raise Unusable(f"{self._pending[0]}: params are nested over {limits.PLACEHOLDER_DEPTH} deep.")
            self._pending.append(key)
            try:
                found = self.fill(self.params[name], key) if is_param else self.builtins[name]
                self._values[key] = found() if callable(found) else _unquoted(found) if is_param else found
            finally:
                self._pending.pop()
        return self._values[key]

    def fill(self, value: Any, key: str) -> Any:
        """Fills in the placeholders of the value of `key`. One placeholder alone keeps its type."""
        if isinstance(value, list):
            return [self.fill(item, key) for item in value]
        if isinstance(value, dict):
            return {name: self.fill(item, f"{key}.{name}") for name, item in value.items()}
        if not isinstance(value, str) or ("${" not in value and len(value) * 4 <= limits.VALUE_BYTES):
            return value
        try:
            parts = [self.evaluate(piece) if isinstance(piece, Expression) else piece for piece in pieces(value)]
            if sum(len(as_text(part)) for part in parts) > limits.VALUE_BYTES:
                raise Error(f"the value is over {limits.VALUE_BYTES:,} characters. Put it in a file.")
            if sum(len(as_text(part).encode(errors="replace")) for part in parts) > limits.VALUE_BYTES:
                raise Error(f"the value is over {limits.VALUE_BYTES:,} bytes of UTF-8. Put it in a file.")
        except Unusable:
            raise
        except Error as error:
            raise Unusable(f"{key}: {error}") from None
        if len(parts) == 1:
            return parts[0]
        text = "".join(map(as_text, parts))
        if any(isinstance(part, Late) for part in parts):
            return Late(text)
        if parts and all(isinstance(part, NoWord) for part in parts):
            return NoWord()
        return _pattern(parts) if any(isinstance(part, Pattern) for part in parts) else text

    def text(self, template: str, key: str) -> str:
        return as_text(self.fill(template, key))

    def words(self, templates: list[str], key: str) -> list[str]:
        return [word for template in templates if not isinstance(word := self.text(template, key), NoWord)]

    def evaluate(self, source: str) -> Any:
        if source in self.params or source in self.builtins:
            return self[source]
        tree, names, variables = _parse(source)
        self.used_environment |= {variable: self.environment.get(variable) for variable in variables}
        for name in names:
            if name not in self.params and name not in self.builtins and name not in _CONSTANTS:
                otherwise = f"Add it to [params], or write env.{name} for an environment variable."
                raise Error(f"unknown name {name} in ${{{source}}}. {suggestion(name, self.names(), otherwise)}")
        evaluator = simpleeval.SimpleEval(_OPERATORS, _FUNCTIONS, self._name)
        evaluator.nodes[ast.Attribute] = self._attribute
        evaluator.nodes[ast.Constant] = partial(_constant, source, tree)
        try:
            result = evaluator.eval(source, ast.Expr(tree))
        except _NotYet:
            return Late(f"${{{source}}}")
        except (simpleeval.InvalidExpression, ArithmeticError, TypeError, ValueError, RecursionError) as error:
            raise Error(f"cannot work out ${{{source}}}: {error}.") from None
        if isinstance(result, _Unset):
            raise result.error
        if not isinstance(result, str | int | float | list | None):
            raise Error(f"${{{source}}} gives neither text nor a number.")
        return _formatted(result)

    def _name(self, node: ast.expr) -> Any:
        value = _CONSTANTS[name] if (name := _dotted(node)) in _CONSTANTS else self[name]
        if isinstance(value, Late):
            raise _NotYet
        return value

    def _attribute(self, node: ast.Attribute) -> Any:
        if _dotted(node.value) != "env":
            return self._name(node)
        value = self.environment.get(node.attr)
        return _Unset(node.attr) if value is None else value
