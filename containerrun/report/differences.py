"""Finds what differs between runs: their settings, code, packages and data."""

import difflib
import os
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from containerrun.code import inputs
from containerrun.code.hashes import hash_file
from containerrun.code.left_behind import is_named_as_output
from containerrun.code.listing import is_code
from containerrun.nodes.packages import package_changes
from containerrun.plan.data.shards import parse_shard_table, shard_changes
from containerrun.plan.model import digest
from containerrun.record import events
from containerrun.record.layout import RunDir, text_of
from containerrun.status.model import Status
from containerrun.text import some

_LARGEST_SHOWN = 1 << 20
_MOST_COMPARED = 4


class Part(NamedTuple):
    differences: list[str]
    unknown: list[str]
    """Why the runs may differ in more than that."""


def _code_of(statuses: list[Status], found: list[inputs.RunInputs]) -> list[dict[str, str]]:
    named = inputs.all_data(found)
    return [inputs.only_code(own, named, status.run.plan) for status, own in zip(statuses, found, strict=True)]


def _why_unsure(status: Status, found: inputs.RunInputs) -> str:
    run, history = status.run, status.history
    if not found.is_whole:
        return f"{run.label} has no full record of its code"
    if edited := [name for event in history.of_kind(events.CodeDiffers) for name in event.files]:
        return f"{run.label} ran another version of {some(list(dict.fromkeys(edited)))} than it recorded"
    if any(event.key == "code" for event in history.of_kind(events.Changed)):
        return f"{run.label} began with other code than it went on with"
    return ""


class Versions(NamedTuple):
    what: str
    labels: list[str]
    """For each run. Those with the same code, packages or data have the same."""
    files: list[str]
    unknown: list[str]

    @property
    def text(self) -> str:
        """Empty if the runs had the same. Many have no list of packages, so only doubt of the code is told."""
        differs = [f"The {self.what} differ{'s' * (self.what != 'packages')}: {some(self.files)}."] * bool(self.files)
        return " ".join(differs + [f"The code may differ: {why}." for why in self.unknown[:1] if self.what == "code"])


def _code_versions(statuses: list[Status]) -> Versions:
    found = [inputs.read(status.run) for status in statuses]
    each = _code_of(statuses, found)
    tracked, left = {name for own in found for name in own.tracked}, {name for own in found for name in own.earlier}
    names = dict.fromkeys(name for code in each if code != each[0] for name in inputs.differing(each[0], code))
    # Results that runs have left in the workspace are frozen too, but are not code.
    names = {name: None for name in names if name in tracked or not (name in left or is_named_as_output(name))}
    # A record that is not whole says nothing by lacking a file.
    files = [name for name in names if all(own.is_whole or name in own.code for own in found)]
    files.sort(key=lambda name: not is_code(name))
    unsure = [_why_unsure(status, own) for status, own in zip(statuses, found, strict=True)]
    labels = [
        (digest(repr([code.get(name) for name in files]), 6) if code or not why else "") + "?" * bool(why)
        for code, why in zip(each, unsure, strict=True)
    ]
    commits = {status.run.plan.git_commit for status in statuses}
    unknown = [why for why in unsure if why]
    if unknown and not files and len(commits) > 1:
        unknown.insert(0, "the git commits do, and not every run has a full record of its files")
    return Versions("code", labels, files, unknown)


def _lines(run: RunDir, name: str, version: str | None, others: list[RunDir]) -> list[str] | None:
    """Read the file as the run had it, from any copy that still has that content."""
    if version is None:
        return []
    folders = [folder for each in (run, *others) for folder in (each.code, each.plan.config.workspace)]
    for path in (f"{folder}/{name}" for folder in folders):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SHOWN and hash_file(path) == version:
            with open(path, errors="replace", newline="\n") as file:
                return None if "\0" in (text := file.read()) else text.splitlines()
    return None


def _how(name: str, before: dict[str, str], after: dict[str, str]) -> str:
    return f"{'added' if name not in before else 'removed' if name not in after else 'changed'}: {name}"


def code(first: Status, second: Status) -> tuple[Part, list[str]]:
    """Compare two runs' code, with a patch for the files of which both versions are at hand."""
    statuses, runs = [first, second], [first.run, second.run]
    found = [inputs.read(run) for run in runs]
    before, after = _code_of(statuses, found)
    names = [name for name in inputs.differing(before, after) if all(it.is_whole or name in it.code for it in found)]
    patch: list[str] = []
    for name in (name for name in names if name in found[1].tracked or not is_named_as_output(name)):
        old, new = _lines(runs[0], name, before.get(name), runs), _lines(runs[1], name, after.get(name), runs)
        if old is not None and new is not None:
            patch += difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm="")
    unknown = [why for why in map(_why_unsure, statuses, found) if why]
    return Part([_how(name, before, after) for name in names], unknown), patch


def _package_lists(status: Status, stage: str) -> Iterator[str]:
    run = status.run
    yield text_of(run.packages(stage))
    yield from (text_of(run.packages(stage, attempt)) for attempt in range(2, status.history.attempt + 1))


def _environment(status: Status, name: str) -> tuple[str, str]:
    """The id of the stage's image, or else its last list of packages. Either is empty if it is not known."""
    if image := status.run.plan.stage(name).image_name:
        return (used.id if (used := status.history.images.get(image)) else ""), ""
    return "", ["", *filter(None, _package_lists(status, name))][-1]


def packages(first: Status, second: Status) -> Part:
    part = Part([], [])
    names = [[stage.name for stage in status.run.plan.stages] for status in (first, second)]
    if names[0] != names[1]:
        part.unknown.append("the runs have different stages")
    for name in (name for name in names[0] if name in names[1]):
        prefix = f"{name}: " * (len(names[0]) > 1)
        (old_image, old), (new_image, new) = found = [_environment(status, name) for status in (first, second)]
        if lacking := [status.run.label for status, own in zip((first, second), found, strict=True) if not any(own)]:
            part.unknown.append(f"{prefix}none are recorded for {' or '.join(dict.fromkeys(lacking))}")
        elif old_image != new_image:
            part.differences.append(f"{prefix}image {old_image[:19] or 'none'} -> {new_image[:19] or 'none'}")
        else:
            part.differences.extend(prefix + change for change in package_changes(old, new))
    return part


def data(first: Status, second: Status) -> Part:
    runs = [first.run, second.run]
    before, after = found = [inputs.read(run) for run in runs]
    lines = shard_changes(*(parse_shard_table(text_of(run.shards)) for run in runs))
    partial = [run for run, own in zip(runs, found, strict=True) if not own.is_whole]
    unknown = [f"{run.label} has no full record of its data" for run in partial]
    if not unknown:
        lines += [_how(name, before.data, after.data) for name in inputs.differing(before.data, after.data)]
    previous = [run.plan.previous_checkpoint * run.plan.uses_previous_checkpoint or "none" for run in runs]
    lines += [f"previous_checkpoint: {previous[0]} -> {previous[1]}"] * (previous[0] != previous[1])
    places = {name: (before.large.get(name), after.large.get(name)) for name in before.large | after.large}
    lines += [f"{name}: {old} -> {new}" for name, (old, new) in places.items() if old and new and old != new]
    unknown += [f"{name} holds too many files to list" for name in places]
    unknown += dict.fromkeys(f"could not look at {what}" for what in before.unseen + after.unseen)
    return Part(lines, unknown)


def _versions(
    what: str, statuses: list[Status], record_of: Callable[[Status], object], compare: Callable[[Status, Status], Part]
) -> Versions:
    """Label the runs by one part. Only runs whose records are not the very same are compared in full."""
    keys = [digest(repr(record_of(status)), 6) for status in statuses]
    kinds, labels, found = dict[str, Status](), dict[str, str](), Part([], [])
    for key, status in dict(zip(keys, statuses, strict=True)).items():
        found.unknown.extend(doubts := compare(status, status).unknown)
        parts = {label: compare(other, status) for label, other in islice(kinds.items(), _MOST_COMPARED)}
        alike = next((label for label, part in parts.items() if not (part.differences or part.unknown)), None)
        labels[key] = (alike or key) + "?" * bool(doubts)
        if not alike:
            kinds[key] = status
            found.differences.extend(line for part in parts.values() for line in part.differences)
            found.unknown.extend(why for part in parts.values() for why in part.unknown)
    return Versions(what, [labels[key] for key in keys], *(list(dict.fromkeys(lines)) for lines in found))


def all_versions(statuses: list[Status]) -> list[Versions]:
    """Tell the runs apart by their code, their packages and their data."""

    def packages_of(status: Status) -> object:
        return [(stage.name, _environment(status, stage.name)) for stage in status.run.plan.stages]

    def data_of(status: Status) -> object:
        own, plan = inputs.read(status.run), status.run.plan
        previous = plan.previous_checkpoint * plan.uses_previous_checkpoint
        return own.data, own.large, own.unseen, own.is_whole, text_of(status.run.shards), previous

    if len(statuses) < 2:
        return []
    others = _versions("packages", statuses, packages_of, packages), _versions("data", statuses, data_of, data)
    return [_code_versions(statuses), *others]
