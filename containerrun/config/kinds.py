"""Parses and checks each type of value that a key can take, such as a duration, a size or a list of GPUs."""

import math
import re
import signal
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from cronsim import CronSim, CronSimError

from containerrun import limits
from containerrun.config import objective
from containerrun.config.placeholders import as_number, as_text
from containerrun.config.words import split_words
from containerrun.errors import Error
from containerrun.text import suggestion


class Kind(NamedTuple):
    """A type of value. `types` are its JSON types, and `filled` says that its placeholders are filled when planning."""

    name: str
    read: Callable[[Any], Any]
    types: tuple[str, ...]
    filled: bool = True
    choices: tuple[str, ...] = ()


def _expected(what: str, value: Any) -> Error:
    found = "a table" if isinstance(value, dict) else repr(value) if isinstance(value, str | list) else as_text(value)
    return Error(f"expected {what}, not {found[:80]}.")


def text(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        raise _expected("text", value)
    return as_text(value)


def _line(value: Any) -> str:
    line = text(value).strip()
    if re.search(r"[\x00-\x1f\x7f]", line):
        raise _expected("one line of plain text", value)
    return line


def name(value: Any) -> str:
    """Checks that a name is safe in a file name, a container name and `NAME:TAG`."""
    if not re.fullmatch(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{limits.NAME_CHARACTERS - 1}}}", text(value)):
        what = f"up to {limits.NAME_CHARACTERS} letters, digits, '_', '-' and '.', not starting with '-' or '.'"
        raise _expected(what, value)
    return text(value)


def whole(least: int, most: int = 2**62) -> Kind:
    def read(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*\d{1,3}(,\d{3})+\s*", value):
            value = value.replace(",", "")
        number = as_number(value)
        if type(number) not in (int, float) or not least <= number <= most or number != int(number):
            span = f"of at least {least}" if most == 2**62 else f"from {least} to {most:,}"
            raise _expected(f"a whole number {span}", value)
        return int(number)

    return Kind("whole number", read, ("number", "string"))


def _flag(value: Any) -> bool:
    word = as_text(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise _expected("true or false", value)
    return word in ("true", "yes", "on", "1")


_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800}


def duration(value: Any) -> float:
    """Returns the seconds in a value such as 90, "90s", "1h30m", "2 days" or "1:30:00"."""
    seconds = as_number(value)
    if isinstance(seconds, str):
        typed = seconds.strip().lower()
        if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", typed):
            typed = "{}d{}h{}m{}s".format(*clock.groups("0"))
        if len(typed) < 64 and re.fullmatch(r"(\d+(\.\d+)?\s*[a-z]+\s*)+", typed):
            seconds = sum(
                float(amount) * _SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s"), math.nan))
                for amount, unit in re.findall(r"([\d.]+)\s*([a-z]+)", typed)
            )
    if type(seconds) not in (int, float) or not 0 <= seconds <= 1e9:
        raise _expected('a duration such as 90, "90s" or "1h30m"', value)
    return float(seconds)


def _limit(value: Any) -> float:
    return 0.0 if as_text(value).lower() in ("false", "none", "off", "never") else duration(value)


def _stall(value: Any) -> float | str:
    try:
        return "auto" if as_text(value).lower() == "auto" else _limit(value)
    except Error:
        raise _expected('"auto", or a duration such as 90, "90s" or "1h30m"', value) from None


def _interval(value: Any) -> float:
    if (seconds := duration(value)) < 0.05:
        raise _expected('at least "50ms"', value)
    return seconds


def _size(value: Any) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmgtp]?)(i?)(b?)", as_text(as_number(value)).strip().lower())
    if not found:
        raise _expected('a size such as "50G"', value)
    base = 1000 if found[4] and not found[3] else 1024
    return int(float(found[1]) * base ** " kmgtp".index(found[2] or " "))


def _gpu_list(value: Any) -> list[int | str]:
    if isinstance(value, str) and (span := re.fullmatch(r"\s*(\d{1,3})\s*-\s*(\d{1,3})\s*", value)):
        value = list(range(int(span[1]), int(span[2]) + 1)) or [value]
    items = value if isinstance(value, list) else re.findall(r"[^\s,]+", as_text(value))
    gpus: list[int | str] = []
    for item in (as_text(item).strip() for item in items):
        if not re.fullmatch(r"[0-9]{1,4}|GPU-[0-9A-Za-z-]+", item):
            raise _expected('GPU indexes or UUIDs, such as [0, 1] (`gpus` also takes a count or "all")', value)
        gpus.append(int(item) if item.isdigit() else item)
    if len(set(gpus)) < len(gpus):
        raise _expected("each GPU once (`ranks_per_node` puts several ranks on one)", value)
    return gpus


def _gpus(value: Any) -> list[int | str] | int | str:
    word = as_text(value).strip().lower()
    if value == "0":
        raise Error('"0" could mean no GPUs or the first one. Write 0 for none, or [0] for the first.')
    if isinstance(value, list):
        return _gpu_list(value)
    if word in ("all", "none", "false"):
        return "all" if word == "all" else 0
    if isinstance(as_number(value), int | float):
        return int(whole(0, limits.RANKS_PER_NODE).read(value))
    return _gpu_list(value)


def _list_of(read: Callable[[Any], str]) -> Callable[[Any], list[str]]:
    return lambda value: [read(item) for item in (value if isinstance(value, list) else [value] if value != "" else [])]


def _separated(read: Callable[[Any], str]) -> Callable[[Any], list[str]]:
    return lambda value: _list_of(read)(re.findall(r"[^\s,]+", value) if isinstance(value, str) else value)


def _variable(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text(value)):
        # The value is not quoted back: someone may have typed NAME=secret.
        raise Error(f"{text(value).partition('=')[0]!r} must be a variable's bare name: letters, digits and '_'.")
    return text(value)


def _host(value: Any) -> str:
    if not re.fullmatch(r"[\w\[][\w.@:/\[\]-]*", _line(value), re.ASCII):
        raise _expected('a host as ssh takes it, such as "node1" or "me@10.0.0.2"', value)
    return _line(value)


def _word(value: Any) -> str:
    return as_text(value) if isinstance(value, bool) else text(value)


def _words(value: Any) -> list[str]:
    return [_word(word) for word in value] if isinstance(value, list) else split_words(_script(value))


def _script(value: Any) -> str:
    lines = map(text, value) if isinstance(value, list) else [text(value)]
    return "\n".join(lines).replace("\r\n", "\n")


def _shell_lines(value: Any) -> str:
    if len((script := _script(value)).encode(errors="replace")) > limits.VALUE_BYTES:
        raise Error(f"the value is over {limits.VALUE_BYTES:,} bytes. Put it in a file.")
    return script


def _hook(value: Any) -> str | list[str]:
    return _words(value) if isinstance(value, list) else _script(value)


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _expected("a table", value)
    return value


def _tables(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise _expected("a list of tables", value)
    return list(map(_table, value))


def _environment(value: Any) -> dict[str, str]:
    return {_variable(key): _word(item) for key, item in _table(value).items()}


def _params(value: Any) -> dict[str, Any]:
    for key, item in _table(value).items():
        if isinstance(item, dict):
            raise Error(f"{key} is a table. A param is text, a number, true, false or a list of those.")
    return _table(value)


def _regex(value: Any) -> str:
    try:
        groups = set(re.compile(text(value)).groupindex)
    except (re.error, OverflowError, RecursionError) as error:
        raise Error(f"not a regular expression: {error}.") from None
    if text(value) and not groups:
        raise Error(r"name its groups, such as step and loss, as in 'iter (?P<step>\d+) loss (?P<loss>\S+)'.")
    return text(value)


def _objective(value: Any) -> str:
    return _line(value) and str(objective.parse(_line(value)))


_CRON_NAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@weekly": "0 0 * * 0"}
_CRON_NAMES |= {"@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *"}


def _cron(value: Any) -> str:
    fields = _CRON_NAMES.get(_line(value), _line(value)).split()
    try:
        if len(fields) != 5 or re.search(r"#|\bL|\dL", " ".join(fields), re.IGNORECASE):
            raise CronSimError("cron takes five plain fields")
        CronSim(" ".join(fields), datetime.now())
    except CronSimError as error:
        raise _expected(f'a cron expression such as "0 3 * * *" ({error})', value) from None
    return " ".join(fields)


def _slurm_time(value: Any) -> str:
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", _line(value)):
        return _line(value)
    return str(math.ceil(duration(value) / 60))


def _slurm_signal(value: Any) -> str:
    word, _, lead = _line(value).partition("@")
    word = word.upper().removeprefix("B:").removeprefix("SIG")
    if f"SIG{word}" not in signal.Signals.__members__ or word in ("KILL", "STOP"):
        raise _expected('a signal that the ranks can catch, such as "USR2" or "USR2@5m"', value)
    return f"{word}@{duration(lead):g}" if lead else word


def choice(*choices: str) -> Kind:
    def read(value: Any) -> str:
        word = text(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise Error(f"{text(value)!r} is not one of {', '.join(choices)}. {suggestion(word, choices)}".strip())
        return word

    return Kind(" | ".join(choices), read, ("string",), choices=choices)


_STRING, _EITHER, _SCALAR = ("string",), ("string", "array"), ("string", "number")
TEXT = Kind("text", text, _STRING)
LINE = Kind("text", _line, _SCALAR)
NAME = Kind("name", name, _STRING, filled=False)
NAMES = Kind("names", _separated(name), _EITHER)
TEXTS = Kind("list of text", _list_of(text), _EITHER)
LINES = Kind("list of text", _list_of(_line), _EITHER)
FLAG = Kind("true or false", _flag, ("boolean", "string"))
DURATION = Kind("duration", duration, _SCALAR)
LIMIT = Kind("duration, or false", _limit, (*_SCALAR, "boolean"))
STALL = Kind('duration, "auto" or false', _stall, LIMIT.types)
INTERVAL = Kind("duration", _interval, _SCALAR)
SIZE = Kind("size", _size, _SCALAR)
GPUS = Kind('list, count or "all"', _gpus, (*_SCALAR, "array"))
GPU_LIST = Kind("list of GPUs", _gpu_list, (*_SCALAR, "array"))
HOST = Kind("host", _host, _STRING)
HOSTS = Kind("list of hosts", _separated(_host), _EITHER)
VARIABLES = Kind("list of names", _separated(_variable), _EITHER)
CHANGES = Kind(
    "list of data, code, settings, image", _separated(choice("data", "code", "settings", "image").read), _EITHER
)
TABLE = Kind("table", _table, ("object",))
TABLES = Kind("list of tables", _tables, ("array",))
OBJECTIVE = Kind("text", _objective, _STRING)
CRON = Kind("cron expression", _cron, _STRING)
SLURM_TIME = Kind("Slurm time or duration", _slurm_time, _SCALAR)
SLURM_SIGNAL = Kind("signal", _slurm_signal, _STRING)
REGEX = Kind("regular expression", _regex, _STRING, filled=False)
SCRIPT = Kind("shell lines", _shell_lines, _EITHER, filled=False)
# These keep their placeholders until a process is started, when the late names are known.
TEMPLATE = Kind("text", text, _STRING, filled=False)
WORDS = Kind("words", _words, _EITHER, filled=False)
HOOK = Kind("shell line or words", _hook, _EITHER, filled=False)
ENVIRONMENT = Kind("table", _environment, ("object",), filled=False)
PARAMS = Kind("table", _params, ("object",), filled=False)
