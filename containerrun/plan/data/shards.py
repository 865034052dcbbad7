"""Finding a run's shards and counting their tokens."""

import ast
import fnmatch
import glob
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from containerrun import limits
from containerrun.config.schema import Data
from containerrun.errors import Error, Findings
from containerrun.text import counted, duration, some
from containerrun.trainers.token_files import MEGATRON, NotAShard, Shard, count_tokens, index_of, is_index

Progress = Callable[[str], None]
PINNED = ".containerrun/pinned"
SPLITS = ("train", "val")


@dataclass
class Scan:
    """What one pattern matched. Paths are relative to the workspace where the pattern is."""

    shards: list[Shard] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    """The folders and links: a rank that can see these can see every shard."""
    sound: bool = True
    indexes: int = 0
    """How many of the matches are Megatron's .idx files, which are not shards."""
    too_small: list[str] = field(default_factory=list)
    """Those that the trainer could not use, and that wait as the unsettled do."""

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


def is_pinned(data: Data) -> bool:
    return data.pin or data.settle > 0 or data.only_new


def pinned_pattern(pattern: str, suffix: str) -> str:
    """Returns the pattern that matches the pinned links. The links to one folder's files keep those files' names."""
    folder, name = os.path.split(pattern)
    return f"*{suffix}" if glob.has_magic(folder) or name.startswith(".") else name


def tidy_pattern(workspace: str, pattern: str) -> str:
    """Expands `~` in a pattern and makes it relative to the workspace, whose own name may hold glob characters."""
    if pattern.startswith("~"):
        home, slash, rest = pattern.partition("/")
        if not (expanded := os.path.expanduser(home) + slash + rest).startswith(workspace + "/"):
            return glob.escape(os.path.expanduser(home)) + slash + rest
        pattern = expanded
    pattern = pattern.removeprefix(workspace + "/")
    folder, name = os.path.split(pattern)
    if glob.has_magic(folder) and os.path.isdir(os.path.join(workspace, folder)):
        return os.path.join(glob.escape(folder), name)
    return pattern


def _matches(workspace: str, pattern: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    folders, name = os.path.split(pattern)
    wanted = re.compile(("" if name.startswith(".") else r"(?!\.)") + fnmatch.translate(name)).match
    for folder in sorted(glob.glob(folders + "/", root_dir=workspace, recursive=True)) if folders else [""]:
        with os.scandir(os.path.join(workspace, folder)) as entries:
            found = {entry.name: entry for entry in entries if wanted(entry.name) and not entry.is_dir()}
        if found:
            yield folder, [found[name] for name in sorted(found)]


def _index_time(path: str) -> int:
    """Returns when a shard's Megatron index was modified, since the pair has settled only when both files have."""
    try:
        return os.stat(index_of(path)).st_mtime_ns
    except OSError:
        return 0


def no_match(what: str, pattern: str, workspace: str) -> str:
    return f"{what}: no file matches {pattern} in {workspace}. Check the pattern and the workspace."


def scan(workspace: str, pattern: str, data: Data, what: str, findings: Findings, progress: Progress) -> Scan:
    """Read the header of each match. Every fault is added to the findings."""
    result = Scan()
    faults: dict[tuple[str, str], list[str]] = {}
    settled_ns = time.time_ns() - int(data.settle * 1e9) if data.settle else 2**63
    try:
        matches = list(_matches(workspace, pattern))
    except OSError as error:
        findings.add(f"{what}: cannot list {error.filename}: {error.strerror}. Check its permissions.")
        return Scan(sound=False)
    if (total := sum(len(entries) for _, entries in matches)) > limits.SHARDS:
        raise Error(f"{what}: {pattern} matches over {limits.SHARDS:,} files. Narrow it, or merge the shards.")
    seen = 0
    for folder, entries in matches:
        result.places.append(folder or ".")
        for entry in entries:
            path = folder + entry.name
            seen += 1
            if not seen & 255:
                progress(f"reading shard headers: {seen:,}/{total:,}")
            if entry.is_symlink():
                result.places.append(path)
            try:
                descriptor = os.open(entry.path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    stat = os.fstat(descriptor)
                    if path.endswith(".idx") and is_index(descriptor):
                        result.indexes += 1
                        continue
                    if stat.st_mtime_ns > settled_ns or (data.settle and _index_time(entry.path) > settled_ns):
                        result.unsettled.append(path)
                        continue
                    tokens, kind = count_tokens(descriptor, stat.st_size, data.format, entry.path)
                finally:
                    os.close(descriptor)
                result.shards.append(Shard(path, stat.st_size, stat.st_mtime_ns, tokens, kind))
            except NotAShard as fault:
                wrong, fix, detail = fault.args
                faults.setdefault((wrong, fix), []).append(f"{path} ({detail})" if detail else path)
            except OSError as error:
                faults.setdefault((f"cannot be read ({error.strerror})", "Mend or remove it."), []).append(path)

    for (wrong, fix), paths in faults.items():
        findings.add(f"{what}: {some(paths)}: {wrong}. {fix}")
    for kind in {shard.kind for shard in result.shards if shard.kind.startswith(MEGATRON)}:
        if data.format not in ("auto", (indexed := kind.split()[1]), f"u{indexed}"):
            findings.warn(
                f"data.format: it is {data.format}, but the .idx files of {what} say {indexed}, which counts."
            )
    if total and total == result.indexes:
        findings.add(f"{what}: {pattern} matches only .idx files. Have it match the .bin files, which hold the tokens.")
    if result.unsettled:
        findings.warn(f"{what}: left out {some(result.unsettled)}, modified in the last {duration(data.settle)}.")
    if data.only_new and what == "data.train":  # an empty night is a skip, which plan/data/selection.py decides
        result.sound = not faults
        return result
    if not total:
        findings.add(no_match(what, pattern, workspace))
    elif 0 < (waiting := len(result.unsettled)) == total - result.indexes:
        findings.add(f"{what}: none of the {counted(waiting, 'shard')} has settled yet. Wait, or lower data.settle.")
    result.sound = bool(result.shards) and not faults
    return result


def read_data(workspace: str, data: Data, findings: Findings, progress: Progress) -> dict[str, Scan]:
    patterns = {split: getattr(data, split) for split in SPLITS}
    scans = {
        split: scan(workspace, pattern, data, f"data.{split}", findings, progress)
        for split, pattern in patterns.items()
        if pattern
    }
    if len(scans) == len(SPLITS) and (both := _in_both(workspace, scans["train"], scans["val"])):
        findings.add(
            f"data.train: {some(both)}: data.val has this too, so the validation loss would be of trained tokens. "
            'Narrow data.train, as in "data/*_train_*.bin".'
        )
    return scans


def _in_both(workspace: str, train: Scan, val: Scan) -> list[str]:
    """The training shards that are validation shards too, also under another name."""
    # Size and time are known already, and spare nearly every shard a look.
    alike = {shard[1:3] for shard in val.shards}
    real = {os.path.realpath(os.path.join(workspace, shard.path)) for shard in val.shards}
    candidates = (shard.path for shard in train.shards if shard[1:3] in alike)
    return [path for path in candidates if os.path.realpath(os.path.join(workspace, path)) in real]


def pinned_suffixes(scans: dict[str, Scan]) -> dict[str, str]:
    """Returns, by split, the suffix that keeps Megatron's pinned indexes from matching where they did not before."""
    return {
        split: ".bin"
        for split, found in scans.items()
        if not found.indexes
        and any(shard.kind.startswith(MEGATRON) for shard in found.shards)
        and all(shard.path.endswith(".bin") for shard in found.shards)
    }


def shard_table(scans: dict[str, Scan]) -> str:
    """The text of shards.tsv."""
    rows = ["split\tpath\ttokens\tbytes\tmodified_ns\tformat\n"]
    for split, found in scans.items():
        rows += [
            f"{split}\t{path if path.isprintable() else repr(path)}\t{tokens}\t{size}\t{modified}\t{kind}\n"
            for path, size, modified, tokens, kind in found.shards
        ]
    return "".join(rows)


def parse_shard_table(text: str) -> dict[str, Scan]:
    scans: dict[str, Scan] = {}
    for row in text.split("\n")[1:-1]:
        split, path, tokens, size, modified, kind = row.split("\t")
        path = path if path[0] not in "'\"" or "\\" not in path else ast.literal_eval(path)
        scans.setdefault(split, Scan()).shards.append(Shard(path, int(size), int(modified), int(tokens), kind))
    return scans


def shards_for_spare(table: str) -> dict[str, Scan]:
    """Returns the shards that a spare host must have. It may have more: they can have come since the run started."""
    return {split: Scan(scan.shards, sound=False) for split, scan in parse_shard_table(table).items()}


def shard_changes(before: dict[str, Scan], after: dict[str, Scan]) -> list[str]:
    old, new = ({s.path: s[1:3] for scan in scans.values() for s in scan.shards} for scans in (before, after))
    groups = {
        "new": [path for path in new if path not in old],
        "removed": [path for path in old if path not in new],
        "modified": [path for path in new if old.get(path, new[path]) != new[path]],
    }
    return [f"{counted(len(paths), how + ' shard')}: {some(paths)}" for how, paths in groups.items() if paths]


def only_stored(found: dict[str, Scan], stored: dict[str, Scan]) -> dict[str, Scan]:
    """Leave out of `found` the shards that have come since `stored`."""
    paths = {shard.path for scan in stored.values() for shard in scan.shards}
    return {split: Scan([shard for shard in scan.shards if shard.path in paths]) for split, scan in found.items()}
