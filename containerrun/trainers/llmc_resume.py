"""Whether llm.c will go on from a checkpoint: its own assertions, made from the files beforehand."""

import glob
import os
import re
from collections.abc import Iterator

from containerrun.text import counted
from containerrun.trainers.base import Checkpoint, Setup
from containerrun.trainers.files import File, Files, inside
from containerrun.trainers.llmc_files import Loader, Model, SavedState, read_model, read_state
from containerrun.trainers.llmc_flags import Flags
from containerrun.trainers.llmc_shuffle import batches_in, shards_opened
from containerrun.trainers.token_files import HEADER_BYTES

UNEQUAL_SHARDS_REMEDY = (
    "Make the training shards the same size, or merge them into one; or have llm.c's load_state call "
    'dataloader_resume just before it asserts shard_num_samples, and set skip_checks = ["unequal-shards"].'
)
_MOST_WITNESSES = 3


def _fits(file: File, model: Model, files: Files) -> bool:
    return bool((state := read_state(file, model, files)) and state.loader)


def is_torn(model_file: File, states: list[File], files: Files) -> bool:
    """Whether a file is provably cut short. Raises OSError.

    A fork may write smaller files, so a state file in the folder must show that this program keeps llm.c's layout.
    """
    if not ((model := read_model(model_file.path, files)) and model.parameters):
        return False
    read = (read_state(file, model, files) for file in {file.size: file for file in states}.values())
    if model_file.size >= model.size and not any(state and state.ends_early for state in read):
        return False
    others = inside(files, os.path.dirname(model_file.path), "state_*.bin").values()
    largest = sorted({file.size: file for file in others}.values(), key=lambda file: -file.size)
    return any(_fits(file, model, files) for file in largest[:_MOST_WITNESSES])


def train_shards(flags: Flags, setup: Setup) -> list[int]:
    """Each shard's tokens, in the order of llm.c's glob. Empty if they cannot be seen from here."""
    if not (pattern := flags.train_pattern):
        return []
    folder = os.path.dirname(re.split(r"[*?[]", pattern)[0])
    if not (on_host := setup.host_path(folder or ".")):
        return []
    found = setup.files.glob(os.path.join(glob.escape(on_host), pattern[len(folder) :].lstrip("/")))
    return [(file.size - HEADER_BYTES) // 2 for file in sorted(found, key=lambda file: os.fsencode(file.path))]


def _other_settings(state: SavedState, flags: Flags, state_files: int) -> Iterator[str]:
    if (ranks := flags.number("-pn") or state_files) != state.ranks:
        yield f"it was written by {counted(state.ranks, 'rank')}, and llm.c resumes only with as many, not {ranks}."
    if not state.loader:
        return
    if (wanted := flags.number("-w")) is not None and bool(wanted) != state.has_master_weights:
        yield f"it was written with -w {int(state.has_master_weights)}, and llm.c resumes only with the same."
    if state.loader.is_sharded and flags.number("-z") not in (None, 1):
        yield "it was written with -z 1, and llm.c resumes only with the same."


def refusals(checkpoint: Checkpoint, setup: Setup) -> Iterator[tuple[str, str]]:
    """The check's name and the reason, for each assertion that would fail. Raises OSError."""
    flags, files = Flags(setup.argv), setup.files
    folder, pattern = os.path.dirname(checkpoint.path), f"state_{checkpoint.step:08}_*.bin"
    states = [file for file in sorted(inside(files, folder, pattern).values()) if file.path in checkpoint.files]
    model = read_model(checkpoint.path, files)
    if not (states and (state := read_state(states[0], model, files))):
        return
    yield from (("resume", reason) for reason in _other_settings(state, flags, len(states)))
    if not (model and (saved := state.loader)):
        return
    if flags.number("-z") == 1 and state.ranks > 1 and not (saved.is_sharded or model.parameters % state.ranks):
        yield "resume", "it was written without -z 1, and llm.c resumes only with the same."
    if not (saved.shards and (tokens := train_shards(flags, setup))):
        return
    if saved.shards != len(tokens):
        were = counted(saved.shards, "training shard")
        yield "resume", f"it was written with {were}, and llm.c resumes only with as many, not {len(tokens)}."
    elif micro_batch := flags.micro_batch(state.ranks):
        batches = [batches_in(count, micro_batch) for count in tokens]
        yield from _other_batches(states, saved, batches, model, files)


def _other_batches(
    states: list[File], rank0: Loader, batches: list[int], model: Model, files: Files
) -> Iterator[tuple[str, str]]:
    for rank, file in enumerate(states):
        wanted = batches[next(shards_opened(batches, rank))]
        # The ranks' files differ only by 4 bytes a batch, so one that will be accepted need not be read.
        if file.size - states[0].size == 4 * (wanted - rank0.batches):
            continue
        if not ((state := read_state(file, model, files)) and state.loader) or state.loader.batches == wanted:
            continue
        was = f"rank {rank} was saved in a shard of {state.loader.batches:,} batches"
        if state.loader.batches in batches:
            why = f"{was}, and llm.c resumes only in one as long as the first that the rank opens, of {wanted:,}."
            yield "unequal-shards", f"{why} A new run can take its weights with -e. {UNEQUAL_SHARDS_REMEDY}"
        else:
            yield "resume", f"{was}, and no shard has that many now. llm.c needs the same -b, -t and shards."
