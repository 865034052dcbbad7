"""Migrates runs of earlier formats as they are read, so that each keeps the meaning that it was started with."""

import json
import os
import re
import shutil
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from containerrun.config.merge import Table, merge
from containerrun.config.placeholders import plain, rewritten
from containerrun.config.spelling import Verbatim, from_json, spelled
from containerrun.errors import Error
from containerrun.plan import dotted_keys
from containerrun.plan.model import FORMAT, Plan, Request, Rules
from containerrun.secrets import hiding

if TYPE_CHECKING:
    from containerrun.record.layout import RunDir

_LITERAL = re.compile(r"""r?'[^']*'|r?"[^"]*"|(?<![\w.])\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]?\d+)""")
_NEVER_FILLED = ("shell", "prelude", "progress_regex")
_BEFORE_FORMAT_3 = Rules(**dict.fromkeys(Rules.__struct_fields__, False))


class _Versioned(msgspec.Struct):
    format: int
    first_format: int = FORMAT
    """How some plans of format 3 say that the run began in an earlier one."""


def _trains_nanogpt(table: Table) -> bool:
    """Tell whether a stage's trainer is nanoGPT, which alone got floats as floats."""
    stages = table.get("stages")
    tables = [table, *(stages if isinstance(stages, list) else [])]
    return any(isinstance(one, dict) and one.get("trainer") == "nanogpt" for one in tables)


def respelled(value: Any, *, keeps_floats: bool = False) -> Any:
    """Spell the numbers in a value as formats 1 and 2 passed them on."""
    value = value.value if isinstance(value, Verbatim) else value
    if isinstance(value, dict):
        return {name: respelled(item, keeps_floats=keeps_floats) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(respelled, value))
    if isinstance(value, float):
        return spelled(repr(float(value))) if keeps_floats else plain(float(value))
    return value


def _expression(source: str, floats: set[str] | None) -> str:
    """Rewrite an expression to give what it gave then. `floats` names the float params, if floats were kept."""

    def literal(match: re.Match[str]) -> str:
        if match[0][0].isdigit():
            return str(respelled(float(match[0]), keeps_floats=floats is not None))
        return "r''" if match[0] in ("''", '""') else match[0]

    source = _LITERAL.sub(literal, source)
    is_sum = re.search(r"[-+*/%]", source) and not re.search(r"""['"<>=]|\b(if|or|int|ceil|float)\b""", source)
    if floats is not None and is_sum and (re.search(r"\d\.|\de", source) or floats & set(re.findall(r"\w+", source))):
        return f"float({source})"
    return source


def _with_expressions(value: Any, floats: set[str] | None) -> Any:
    if isinstance(value, dict):
        return {key: item if key in _NEVER_FILLED else _with_expressions(item, floats) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_expressions(item, floats) for item in value]
    return rewritten(value, partial(_expression, floats=floats)) if isinstance(value, str) else value


def with_earlier_values(table: Table) -> Table:
    """Rewrite a run's keys so that they come to the words that they came to then."""
    migrated, floats = respelled(table), None
    if _trains_nanogpt(table) and isinstance(table.get("params"), dict):
        migrated["params"] = respelled(table["params"], keeps_floats=True)
        floats = {name for name, value in migrated["params"].items() if isinstance(value, float)}
    return dict(_with_expressions(migrated, floats))


def decode_plan(raw: bytes, run_dir: str) -> Plan:
    """Read a plan.json of any format as a plan of today's."""
    version = msgspec.json.decode(raw, type=_Versioned)
    if version.format > FORMAT:
        raise Error(f"{run_dir} has format {version.format}, and this containerrun reads up to {FORMAT}. Upgrade it.")
    if version.format == FORMAT:
        plan: Plan = from_json(raw, Plan)
        return plan if version.first_format == FORMAT else replace(plan, rules=_BEFORE_FORMAT_3)
    stored = json.loads(raw)
    hiding.notice("", stored.get("settings"))  # these formats stored typed secrets
    config = stored["config"] = _with_earlier_defaults(stored["config"])
    config["promote_if"] = config["promote_if"] or "always"
    stored["values"] = respelled(stored.get("values", {}), keeps_floats=_trains_nanogpt(config))
    stored["table"] = with_earlier_values(stored.get("table", {}))
    _unset_default_delay(stored)
    stored["overwrite"] = True  # nothing lists the files that it has saved
    return replace(msgspec.convert(stored, Plan), format=FORMAT, rules=_BEFORE_FORMAT_3)


def _unset_default_delay(stored: dict[str, Any]) -> None:
    """These formats stored the default of retry_delay as if it had been typed, and it would count as a change."""
    typed = [stored["table"], *stored["table"].get("stages", [])]
    if not any("retry_delay" in table for table in typed):
        for table in (stored["config"], *stored["config"].get("stages", [])):
            if table.get("retry_delay") == 10:
                table["retry_delay"] = None


def _with_earlier_defaults(table: Table) -> Table:
    """Fill in the keys that a run leaves out with the defaults from before format 3."""
    defaults: Table = {"snapshot": False, "promote_if": "always", "docker": {"use_entrypoint": False}}
    return merge(defaults | ({"data": {"pin": False}} if table.get("data") else {}), with_earlier_values(table))


def as_first_read(request: Request, stored: Plan) -> Request:
    """Make the request read runs.toml as it was read when the `stored` run started."""
    if stored.rules != _BEFORE_FORMAT_3:
        return request
    return request._replace(rules=stored.rules, migrate=_with_earlier_defaults)


def settings_of(stored: Plan) -> dict[str, Any]:
    """Return the settings to compare. An earlier format's are made anew, as they lack what was a default then."""
    return stored.settings if stored.rules != _BEFORE_FORMAT_3 else dotted_keys.settings(stored)


def code_fields(run: "RunDir") -> dict[str, Any]:
    """Read the fields of a run's `Code`. Without a snapshot, format 2 stored only watched files, and 1 nothing."""
    if run.code_manifest.exists() or run.plan.config.snapshot:
        return dict(json.loads(run.code_manifest.read_bytes()))
    hashes = json.loads(run.code_hashes.read_bytes() or "{}") if run.code_hashes.exists() else {}
    return {"files": hashes, "watched": list(hashes)}


def end_hard_links(run: "RunDir") -> None:
    """Give a trial of format 2 its own files before it goes on, as it shares them with the other trials."""
    for name in code_fields(run)["files"] if (run.private / "originals").exists() else ():
        if os.path.isfile(path := run.code / name) and path.lstat().st_nlink > 1:
            (spare := run.private / "next_file").unlink(missing_ok=True)
            spare.touch(0o600)  # at no moment more readable than the original
            shutil.copy2(path, spare)
            spare.replace(path)
