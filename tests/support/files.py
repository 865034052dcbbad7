"""The contents of files that tests write: shards, models and TOML."""

import json
import struct
from pathlib import Path
from typing import Any

SHARD_MAGIC, MODEL_MAGIC = 20240520, 20240326
# Text, so that the demo trainer has something to learn.
TOKENS = "the quick brown fox jumps over the lazy dog. ".encode("utf-16-le")


def header(*fields: int) -> bytes:
    """llm.c's 256 little-endian int32."""
    return struct.pack("<256i", *fields, *[0] * (256 - len(fields)))


def shard(tokens: int) -> bytes:
    return header(SHARD_MAGIC, 1, tokens) + (TOKENS * (2 * tokens // len(TOKENS) + 1))[: 2 * tokens]


def model(precision: str = "FP32", seq_len: int = 1024) -> bytes:
    """A bare header, which the demo trainer takes for fresh weights."""
    return header(MODEL_MAGIC, 3 if precision == "FP32" else 5, seq_len)


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False).replace("\x7f", "\\u007f")


def toml_table(name: str, keys: dict[str, Any]) -> str:
    return f"\n[{name}]\n" + "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items())
