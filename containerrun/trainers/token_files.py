"""Counts the tokens in a shard from its header alone."""

import ast
import math
import os
import re
import struct
from typing import NamedTuple

HEADER_BYTES = 1024
GPT2 = "llm.c GPT-2"
MODEL_MAGIC = 20240326
_SHARDS = {20240520: (GPT2, 1, 2), 20240801: ("llm.c Llama-3", 7, 4)}  # magic: kind, version, bytes a token
_NOT_SHARDS = {
    MODEL_MAGIC: "model",
    20240527: "optimizer state",
    20240522: "evaluation set",
    20240327: "debug state",
    20240328: "tokenizer",
    20240803: "Llama-3 model",
}
_HEADERLESS = {"uint16": 2, "uint32": 4}
MEGATRON = "Megatron"
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9xQBQQ")  # version, type code, sequences, documents
_INDEX_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}
first_three = struct.Struct("<3i").unpack_from


class Shard(NamedTuple):
    path: str
    size: int
    modified_ns: int
    tokens: int
    kind: str


class NotAShard(Exception):
    """A file is no sound shard. The arguments are what is wrong, the fix, and any detail of this one file."""


def _check_size(size: int, expected: int, source: str = "its header") -> None:
    if size != expected:
        what = "truncated" if size < expected else f"longer than {source} says"
        raise NotAShard(what, "Write it again, or remove it.", f"{size:,} bytes, expected {expected:,}")


def _npy_tokens(descriptor: int, size: int) -> int:
    head = os.pread(descriptor, 4096, 0)
    try:
        start = 10 if head[6] == 1 else 12
        end = start + int.from_bytes(head[8:start], "little")
        header = ast.literal_eval(head[start:end].decode("latin-1").strip())
        tokens, element = int(math.prod(map(int, header["shape"]))), str(header["descr"])
    except (ValueError, SyntaxError, LookupError, TypeError, ArithmeticError, RecursionError, MemoryError):
        raise NotAShard("a .npy file with a damaged header", "Write it again, or remove it.", "") from None
    if not re.fullmatch(r"[<>|=]?[iu][1248]", element):
        raise NotAShard("a .npy file that does not hold integers", "Narrow the pattern.", element[:20])
    _check_size(size, end + tokens * int(element[-1]))
    return tokens


def index_of(path: str) -> str:
    """Returns where Megatron looks for the index of a .bin file. Nothing, for any other name."""
    return path.removesuffix(".bin") + ".idx" if path.endswith(".bin") else ""


def is_index(descriptor: int) -> bool:
    return os.pread(descriptor, len(_INDEX_MAGIC), 0) == _INDEX_MAGIC


def _indexed_tokens(index: int, size: int) -> tuple[int, str]:
    """Counts tokens by a Megatron index: a header, each sequence's length (int32) and offset (int64), documents."""
    start, index_size = _INDEX_HEADER.size, os.fstat(index).st_size
    version, code, sequences, documents = _INDEX_HEADER.unpack(os.pread(index, start, 0).ljust(start, b"\0"))
    if index_size == start - 8 + 12 * sequences:  # fairseq's, from which Megatron's comes, has no documents
        start, documents = start - 8, 0
    if index_size < start or (version == 1 and index_size < start + 12 * sequences + 8 * documents):
        raise NotAShard("its .idx is incomplete", "Write the pair again, or remove it.", "")
    if code not in _INDEX_TYPES:
        raise NotAShard("its .idx says that it does not hold integers", "Narrow the pattern.", f"type {code}")
    width = int(_INDEX_TYPES[code].partition("int")[2]) // 8
    expected = -(-size // width) * width
    if version == 1 and sequences:  # other versions are forks' own, and only the type is sure to be in its place
        (length,) = struct.unpack("<i", os.pread(index, 4, start + 4 * sequences - 4))
        (offset,) = struct.unpack("<q", os.pread(index, 8, start + 12 * sequences - 8))
        expected = offset + length * width
    _check_size(size, expected, "its .idx")
    return size // width, f"{MEGATRON} {_INDEX_TYPES[code]}"


def _count_by_index(path: str, size: int) -> tuple[int, str] | None:
    """Counts a shard's tokens by its Megatron index, or returns None if it has none."""
    try:
        index = os.open(index_of(path), os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        return _indexed_tokens(index, size) if is_index(index) else None
    finally:
        os.close(index)


def count_tokens(descriptor: int, size: int, token_type: str, path: str = "") -> tuple[int, str]:
    """Returns the open file's count of tokens and its kind of shard. With its path, an index is looked for."""
    head = os.read(descriptor, 12)
    magic, version, tokens = first_three(head.ljust(12, b"\0"))
    if magic in _SHARDS:
        kind, known_version, width = _SHARDS[magic]
        _check_size(size, HEADER_BYTES + max(tokens, 0) * width)
        if version != known_version or tokens < 0:
            raise NotAShard("a shard with a damaged or unknown header", "Write it again.", f"version {version}")
        return tokens, kind
    if magic in _NOT_SHARDS:
        raise NotAShard(f"an llm.c {_NOT_SHARDS[magic]}, not a token shard", "Narrow the pattern.", "")
    if head.startswith(b"\x93NUMPY"):
        return _npy_tokens(descriptor, size), ".npy"
    if size == 0:
        raise NotAShard("empty", "Write it again, or remove it.", "")
    if indexed := _count_by_index(path, size):
        return indexed
    if token_type not in _HEADERLESS:
        fix = 'If it holds bare tokens, set data.format = "uint16" or "uint32"; otherwise narrow the pattern.'
        raise NotAShard("not a shard with a known header (bad magic)", fix, "")
    width = _HEADERLESS[token_type]
    _check_size(size, -(-size // width) * width)
    return size // width, token_type
