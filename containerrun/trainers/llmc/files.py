"""Describes the layouts of llm.c's model and state files."""

import struct
from typing import BinaryIO, NamedTuple

from containerrun.trainers.files import File, Files
from containerrun.trainers.token_files import HEADER_BYTES, MODEL_MAGIC

_STATE_MAGIC = 20240527
_PRECISIONS = {3: ("FP32", 4), 5: ("BF16", 2)}
GENERATOR_BYTES = 2520
_MOST_SHARDS = 1 << 20


class Model(NamedTuple):
    precision: str
    longest_sequence: int
    vocabulary: int
    parameters: int
    """0 if the header gives no shape."""
    size: int
    """Of the whole file."""


class Loader(NamedTuple):
    """Holds what a state file has after the optimizer's arrays."""

    order: tuple[int, ...]
    """The places in llm.c's list of shards, as this epoch reads them. Empty where the data is not shuffled."""
    position: int
    """In `order`, of the shard that was being read."""
    batches: int
    """In that shard."""
    is_sharded: bool
    """Whether ZeRO gave the rank only its part of the arrays."""


class SavedState(NamedTuple):
    ranks: int
    has_master_weights: bool
    loader: Loader | None = None
    """Only if the whole file is as llm.c lays it out."""
    ends_early: bool = False


def _header(stream: BinaryIO) -> tuple[int, ...]:
    data = stream.read(HEADER_BYTES)
    return struct.unpack("<256i", data if len(data) == HEADER_BYTES else bytes(HEADER_BYTES))


def read_model(path: str, files: Files) -> Model | None:
    """Reads a model file's header, or returns None for any other kind of file. Raises OSError."""
    with files.open(path) as stream:
        magic, version, longest, vocabulary, layers, _, channels, padded = _header(stream)[:8]
    if magic != MODEL_MAGIC or version not in _PRECISIONS:
        return None
    parameters = channels * (padded + longest + layers * (12 * channels + 13) + 2)
    parameters = parameters if min(longest, layers, channels, padded) > 0 else 0
    precision, width = _PRECISIONS[version]
    return Model(precision, longest, vocabulary if parameters else 0, parameters, HEADER_BYTES + parameters * width)


def _loader_at(stream: BinaryIO, offset: int, size: int) -> tuple[tuple[int, ...], int, int] | None:
    """Reads the order of shards, the count of batches, and the size that the file should have, if they are there."""
    if size < offset + 8:
        return (), 0, offset + 8
    stream.seek(offset)
    if not 0 < (shards := int.from_bytes(stream.read(8), "little")) <= _MOST_SHARDS:
        return None
    end = offset + 16 + 4 * shards
    if len(data := stream.read(4 * shards + 8)) < 4 * shards + 8:
        return (), 0, end
    *order, batches = struct.unpack(f"<{shards}IQ", data)
    size = end + 4 * batches + GENERATOR_BYTES
    return (tuple(order), batches, size) if sorted(order) == list(range(shards)) else None


def read_state(file: File, model: Model | None, files: Files) -> SavedState | None:
    """Reads a state file's header and loader, or returns None for any other kind of file. Raises OSError."""
    with files.open(file.path) as stream:
        magic, version, ranks, _, master_weights, is_shuffled = (header := _header(stream))[:6]
        if (magic, version) != (_STATE_MAGIC, 1) or ranks < 1:
            return None
        state = SavedState(ranks, bool(master_weights))
        if not (model and model.parameters):
            return state
        for parts in sorted({1, 1 if model.parameters % ranks else ranks}):
            offset = HEADER_BYTES + model.parameters // parts * (12 if master_weights else 8)
            if found := _loader_at(stream, offset, file.size) if is_shuffled else ((), 0, offset):
                order, batches, size = found
                if size == file.size:
                    return SavedState(ranks, bool(master_weights), Loader(order, header[30], batches, parts > 1))
                state = state._replace(ends_early=state.ends_early or file.size < size)
        return state
