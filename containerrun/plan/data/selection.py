"""Chooses a run's training shards, leaving out those that the model has seen and those that are too small.

A seen shard stays seen when it is touched, renamed or moved. A copy under a second name is new, and so is all of one
whose content has changed. A small edit that keeps the size can go unnoticed. Each run lists all that its model has
seen, so pointing `promoted` at an older run makes the later shards new again.
"""

import dataclasses
import glob
import hashlib
import os
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from containerrun.errors import Error, Findings
from containerrun.plan.bind import Binding, Facts, known_values
from containerrun.plan.data.shards import PINNED, Scan, no_match
from containerrun.plan.model import Plan, trainer_of
from containerrun.text import counted, some
from containerrun.trainers.token_files import Shard

Key = tuple[str | int, ...]
_BLOCKS, _BLOCK_BYTES = 16, 4096


class SeenShard(msgspec.Struct, frozen=True):
    path: str
    size: int
    modified_ns: int
    sample: str = ""
    """A hash of parts of its content. It is empty where the run that trained on it took none."""


class Sorted(NamedTuple):
    new: list[Shard]
    rewritten: list[str]
    """The new ones that have the path of a seen one."""
    seen: list[SeenShard]
    """All seen so far, with those that have been renamed or touched as they are now."""


def _sample(path: str, size: int) -> str:
    """Hash evenly spaced blocks: reading a whole data set would take hours."""
    last = max(0, size - _BLOCK_BYTES)
    total = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            for offset in sorted({last * number // (_BLOCKS - 1) for number in range(_BLOCKS)}):
                total.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    except OSError as error:
        raise Error(f"data.train: cannot read {path}: {error.strerror}. Mend or remove it.") from None
    return total.hexdigest()[:32]


def as_seen(workspace: str, shard: Shard) -> SeenShard:
    # JSON holds only valid text, and a file's name need not be.
    path = os.fsencode(shard.path).decode(errors="backslashreplace")
    return SeenShard(path, shard.size, shard.modified_ns, _sample(os.path.join(workspace, shard.path), shard.size))


def _forms(shard: SeenShard) -> tuple[SeenShard, SeenShard]:
    """Returns the shard as a record with a content hash would have it, and as one without."""
    return shard, SeenShard(shard.path, shard.size, shard.modified_ns)


def _place(shard: SeenShard) -> Key:
    return shard.path, shard.size, shard.sample or shard.modified_ns


def _marks(shard: SeenShard) -> list[Key]:
    """Returns keys that still identify a shard after it is renamed, or copied to another folder."""
    renamed = (shard.size, shard.sample, shard.modified_ns)
    return [renamed, (shard.size, shard.sample, os.path.basename(shard.path))] if shard.sample else [renamed]


def sort_out(workspace: str, shards: list[Shard], seen: list[SeenShard]) -> Sorted:
    """Tell the new shards from the seen ones. A deleted shard stays seen, in case it comes back."""
    unchanged = {(old.path, old.size, old.modified_ns): old for old in seen if old.sample}
    now = [unchanged.get(shard[:3]) or as_seen(workspace, shard) for shard in shards]
    present = {_place(form) for shard in now for form in _forms(shard)}
    in_place = {_place(old) for old in seen} & present
    gone = [old for old in seen if _place(old) not in in_place]
    by_mark: dict[Key, list[SeenShard]] = {}
    for old in gone:
        for mark in _marks(old):
            by_mark.setdefault(mark, []).append(old)
    paths, moved = {old.path for old in seen}, set()
    result = Sorted([], [], [])
    for shard, found in zip(shards, now, strict=True):
        if in_place.isdisjoint(map(_place, _forms(found))):
            origins = (old for form in _forms(found) for mark in _marks(form) for old in by_mark.get(mark, ()))
            if not (origin := next((old for old in origins if old not in moved), None)):
                result.new.append(shard)
                result.rewritten.extend([shard.path] * (found.path in paths))
                continue
            moved.add(origin)
        result.seen.append(found)
    result.seen.extend(old for old in gone if old not in moved)
    return result


class Selection(NamedTuple):
    scans: dict[str, Scan]
    too_little: str = ""
    """Why there is nothing to train on. The training scan then has no shards."""
    seen: list[SeenShard] | None = None
    """With `data.only_new`: all that the model will have seen after this run."""


def _with_tokens(plan: Plan, shards: list[Shard]) -> Plan:
    return replace(plan, train_tokens=sum(shard.tokens for shard in shards))


def _least_tokens(plan: Plan) -> int:
    """The smallest shard that every stage which reads the pinned ones can use."""
    least = 0
    for stage in plan.stages:
        binding = Binding(plan, stage, Facts())
        with suppress(Error):  # pre-flight reports it, with its key
            argv = binding.trainer_argv(binding.scope(rank=0, local_rank=0, node_rank=0), 0, 0)
            if any(f"{PINNED}/train/" in word for word in argv):
                least = max(least, trainer_of(stage).least_shard_tokens(argv))
    return least


def _large_enough(plan: Plan, shards: list[Shard], findings: Findings) -> list[Shard]:
    usable, limit = shards, 0
    # The batch size may depend on the number of tokens, which changes with each shard that is left out.
    while usable and (least := _least_tokens(_with_tokens(plan, usable))) > min(shard.tokens for shard in usable):
        usable, limit = [shard for shard in usable if shard.tokens >= least], least
    if small := [f"{shard.path} ({shard.tokens:,} tokens)" for shard in shards if shard.tokens < limit]:
        findings.warn(f"data.train: left out {some(small)}, as the trainer needs {limit:,} tokens in each shard.")
    return usable


def _too_little(plan: Plan, usable: list[Shard], waiting: int) -> str:
    if not usable:
        why = f"{counted(waiting, 'shard')} must settle or grow" if waiting else "no shard is new to the promoted model"
        return f"nothing to train on: {why}"
    with suppress(Error):
        values = known_values(Binding(_with_tokens(plan, usable), None, Facts()).scope())
        if values.get("steps_per_epoch") == 0:
            return (
                f"too little to train on: {counted(values['train_tokens'], 'token')} in "
                f"{counted(len(usable), 'shard')}, and a step takes {values.get('total_batch_size')}"
            )
    return ""


def check_only_new(plan: Plan, findings: Findings) -> None:
    if not (plan.config.data and plan.config.data.only_new):
        return
    if not plan.config.data.train:
        findings.add("data.only_new: it needs data.train. Set it to the glob of the training shards.")
    text = repr([plan.config, plan.args]).lower()
    if "train_pattern" not in text:
        findings.warn("data.only_new: only ${train_pattern} leaves out the seen shards. See that the trainer reads it.")
    if not (plan.uses_previous_checkpoint or "promoted" in text):
        findings.warn("data.only_new: start from ${previous_checkpoint}, or each model knows only its own shards.")


def _folder_exists(workspace: str, pattern: str) -> bool:
    folder = os.path.dirname(pattern)
    while glob.has_magic(folder):
        folder = os.path.dirname(folder)
    return os.path.isdir(os.path.join(workspace, folder))


def select(plan: Plan, scans: dict[str, Scan], seen: list[SeenShard], findings: Findings) -> Selection:
    data, workspace, train = plan.config.data, plan.config.workspace, scans.get("train")
    if not (data and (data.only_new or data.settle) and train and train.sound):
        return Selection(scans)
    shards = train.shards
    if data.only_new:
        # Shards may be deleted once they are seen. A folder that is gone is more likely a disk that is not mounted.
        if not (shards or train.unsettled or (seen and _folder_exists(workspace, data.train))):
            findings.add(no_match("data.train", data.train, workspace))
        shards, rewritten, seen = sort_out(workspace, shards, seen)
        if rewritten:
            findings.warn(f"data.train: {some(rewritten)}: changed since the promoted model saw it, so it is new.")
    usable = _large_enough(plan, shards, findings)
    too_small = sorted({shard.path for shard in shards} - {shard.path for shard in usable})
    too_little = _too_little(plan, usable, len(too_small + train.unsettled)) if data.only_new or too_small else ""
    usable = [] if too_little else usable
    scans = scans | {"train": dataclasses.replace(train, shards=usable, too_small=too_small)}
    will_have_seen = seen + [as_seen(workspace, shard) for shard in usable] if data.only_new else None
    return Selection(scans, too_little, will_have_seen)
