"""Tells beforehand whether llm.c can resume from a checkpoint, by making its own assertions on the files."""

import glob
import os
import re
from collections.abc import Iterator

from containerrun.text import counted
from containerrun.trainers.base import Checkpoint, Setup
from containerrun.trainers.files import File, Files, inside
from containerrun.trainers.llmc.files import Model, SavedState, read_model, read_state
from containerrun.trainers.llmc.flags import Flags
from containerrun.trainers.llmc.unequal import RankResume, batches_in, rank_resumes
from containerrun.trainers.token_files import HEADER_BYTES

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


def train_shards(flags: Flags, setup: Setup) -> dict[str, int]:
    """Returns each shard's tokens, by the rank's path for it, in llm.c's order. Empty if they cannot be seen."""
    if not (pattern := flags.train_pattern):
        return {}
    folder = os.path.dirname(re.split(r"[*?[]", pattern)[0])
    if not (on_host := setup.host_path(folder or ".")):
        return {}
    shards = {}
    for file in setup.files.glob(os.path.join(glob.escape(on_host), pattern[len(folder) :].lstrip("/"))):
        shards[os.path.join(folder, os.path.relpath(file.path, on_host))] = (file.size - HEADER_BYTES) // 2
    return dict(sorted(shards.items(), key=lambda item: os.fsencode(item[0])))


def _other_settings(state: SavedState, flags: Flags, state_files: int) -> Iterator[str]:
    if (ranks := flags.number("-pn") or state_files) != state.ranks:
        yield f"it was written by {counted(state.ranks, 'rank')}, and llm.c resumes only with as many, not {ranks}."
    if not state.loader:
        return
    if (wanted := flags.number("-w")) is not None and bool(wanted) != state.has_master_weights:
        yield f"it was written with -w {int(state.has_master_weights)}, and llm.c resumes only with the same."
    if state.loader.is_sharded and flags.number("-z") not in (None, 1):
        yield "it was written with -z 1, and llm.c resumes only with the same."


def _state_files(checkpoint: Checkpoint, files: Files) -> list[File]:
    found = inside(files, os.path.dirname(checkpoint.path), f"state_{checkpoint.step:08}_*.bin")
    return [file for file in sorted(found.values()) if file.path in checkpoint.files]


def unequal_resumes(checkpoint: Checkpoint, setup: Setup) -> list[RankResume]:
    """Returns what each rank needs to resume. Empty if the shards are of one size, or unknown. Raises OSError."""
    flags, files = Flags(setup.argv), setup.files
    states, tokens = _state_files(checkpoint, files), train_shards(flags, setup)
    micro_batch = flags.micro_batch(len(states))
    batches = [batches_in(count, micro_batch) for count in tokens.values()] if micro_batch else []
    if len(set(batches)) < 2 or min(batches) < 1 or "unequal-shards" in setup.skip_checks:
        return []
    model = read_model(checkpoint.path, files)
    saved = [(file, state.loader) for file in states if (state := read_state(file, model, files)) and state.loader]
    if len(saved) < len(states) or any(len(loader.order) != len(batches) for _, loader in saved):
        return []
    read = (checkpoint.step or 0) * flags.batch(len(states)) // micro_batch
    return list(rank_resumes(saved, batches, read, one_listing="-pr" not in flags.given))


def refusals(checkpoint: Checkpoint, setup: Setup) -> Iterator[tuple[str, str]]:
    """Yields the check's name and the reason, for each assertion that would fail. Raises OSError."""
    flags, files = Flags(setup.argv), setup.files
    states, model = _state_files(checkpoint, files), read_model(checkpoint.path, files)
    if not (states and (state := read_state(states[0], model, files))):
        return
    yield from (("resume", reason) for reason in _other_settings(state, flags, len(states)))
    if not (model and (saved := state.loader)):
        return
    if flags.number("-z") == 1 and state.ranks > 1 and not (saved.is_sharded or model.parameters % state.ranks):
        yield "resume", "it was written without -z 1, and llm.c resumes only with the same."
    if not (saved.order and (tokens := train_shards(flags, setup))):
        return
    if len(saved.order) != len(tokens):
        were = counted(len(saved.order), "training shard")
        yield "resume", f"it was written with {were}, and llm.c resumes only with as many, not {len(tokens)}."
    elif micro_batch := flags.micro_batch(state.ranks):
        batches = [batches_in(count, micro_batch) for count in tokens.values()]
        resumes = unequal_resumes(checkpoint, setup)
        if saved.batches not in batches or any(resume.saved.batches != batches[resume.shard] for resume in resumes):
            yield "resume", "it was saved in a shard of another length. llm.c needs the same -b, -t and shards."
        elif any(resume.saved.batches > resume.first_batches for resume in resumes):
            why = "on shards of unequal size each rank needs its own -i, and here all ranks have one command line."
            yield "unequal-shards", f'{why} Start them with launcher = "llmc".'
