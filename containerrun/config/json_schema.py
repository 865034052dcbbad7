"""The JSON Schema of runs.toml, for editors. After a change to schema.py:

python -m containerrun.config.json_schema > containerrun/templates/runs.schema.json
"""

import json
from typing import Any

from msgspec import Struct

from containerrun.config import kinds
from containerrun.config.schema import Key, Run, Stage, keys

Json = dict[str, Any]
_SCALAR = {"type": ["string", "number", "boolean"]}
_PLACEHOLDER = {"type": "string", "pattern": r"\$\{"}
_DROPPED = {"enum": [False], "description": "Drops the inherited table."}


def _reference(table: type[Struct]) -> Json:
    return {"$ref": f"#/definitions/{table.__name__}"}


def _value(kind: kinds.Kind | type[Struct]) -> Json:
    if kind is Stage:
        return {"anyOf": [{"type": "array", "items": _reference(Stage)}, _DROPPED]}
    if isinstance(kind, type):
        return {"anyOf": [_reference(kind), _DROPPED]}
    if kind.choices:
        return {"anyOf": [{"enum": list(kind.choices)}, *[_PLACEHOLDER] * kind.filled]}
    if "object" in kind.types:
        values = {"additionalProperties": _SCALAR} if kind is kinds.ENVIRONMENT else {}
        return {"anyOf": [{"type": "object", **values}, _DROPPED]}
    types = dict.fromkeys([*kind.types, *["string"] * kind.filled])
    return {"type": list(types), **({"items": _SCALAR} if "array" in types else {})}


def _property(key: Key, default: Any) -> Json:
    # An empty default means "not set", or one that is worked out, as the meaning says.
    shown = {"default": default} if default and isinstance(default, str | int | float) else {}
    return {"description": key.meaning, **_value(key.kind), **shown}


def _table(table: type[Struct]) -> Json:
    # A stage's defaults are its run's values.
    defaults = None if table is Stage else table()
    properties = {name: _property(key, getattr(defaults, name, None)) for name, key in keys(table).items()}
    required = {"required": ["name"]} if table is Stage else {}
    return {"type": "object", "properties": properties, "additionalProperties": False, **required}


def json_schema() -> Json:
    tables: list[type[Struct]] = [Run, *(key.kind for key in keys(Run).values() if isinstance(key.kind, type))]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "containerrun's runs.toml",
        "type": "object",
        "properties": {
            "defaults": {"description": "Keys that lie under every run.", "allOf": [_reference(Run)]},
            "runs": {"description": "The runs, by name.", "type": "object", "additionalProperties": _reference(Run)},
        },
        "additionalProperties": False,
        "definitions": {table.__name__: _table(table) for table in tables},
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
