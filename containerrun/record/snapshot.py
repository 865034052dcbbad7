"""A run's frozen copy of the source, and the manifest that says which of its files are the frozen ones."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from containerrun.errors import Error
from containerrun.plan.code_hashes import differing, hash_file
from containerrun.plan.source import Source, is_code, list_source
from containerrun.record.layout import RunDir, text_of, write_whole


class Manifest(NamedTuple):
    files: dict[str, str]
    """The SHA-256 of each."""
    untracked: list[str]
    folders: dict[str, int]
    links: dict[str, str]


def read_manifest(run: RunDir) -> Manifest:
    try:
        stored = json.loads(run.code_manifest.read_bytes())
        return Manifest(*(stored[name] for name in Manifest._fields))
    except (OSError, ValueError, KeyError) as error:
        raise Error(f"cannot read {run.code_manifest}, which lists the frozen code: {error}.") from None


def read_hashes(run: RunDir) -> dict[str, str]:
    """What a run without a snapshot recorded of its files of code. One of an earlier release has none."""
    hashes: dict[str, str] = json.loads(text_of(run.code_hashes) or "{}")
    return hashes


def copy_file(source: str, target: str) -> str:
    """Copy a file with its mode and time, and return its hash. It is at no moment more readable than the original."""
    with open(source, "rb", buffering=0) as file:
        content, found = file.read(), os.fstat(file.fileno())
    copy, left = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), memoryview(content)
    try:
        while left:
            left = left[os.write(copy, left) :]
        os.chmod(copy, found.st_mode & 0o777)
        os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
    finally:
        os.close(copy)
    return hashlib.sha256(content).hexdigest()


def _lay_out(tree: Path, folders: dict[str, int], links: dict[str, str]) -> None:
    for name, mode in folders.items():
        (tree / name).mkdir(0o700)
        (tree / name).chmod(mode | 0o700)
    for name, target in links.items():
        os.symlink(target, tree / name)


def copy_source(workspace: str, source: Source, tree: Path) -> Manifest:
    """`tree` must not exist yet."""
    _lay_out(tree, source.folders, source.links)
    files = {name: copy_file(f"{workspace}/{name}", f"{tree}/{name}") for name in source.files}
    return Manifest(
        files, [name for name, file in source.files.items() if not file.tracked], source.folders, source.links
    )


def write_manifest(run: RunDir, manifest: Manifest) -> None:
    write_whole(run.code_manifest, json.dumps(manifest._asdict()))  # unlike msgspec, it takes any file's name


def originals_folder(run: RunDir) -> Path:
    return run.private / "originals"


def originals(run: RunDir, manifest: Manifest) -> dict[str, str]:
    """By name, where a trial keeps each frozen file out of its own reach. Other runs have nothing there."""
    folder = originals_folder(run)
    return {
        name: f"{folder}/{hashlib.sha256(os.fsencode(known + name)).hexdigest()[:32]}"
        for name, known in manifest.files.items()
    }


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        copy_file(source, target)


def copy_from(origin: RunDir, run: RunDir, *, share: bool) -> None:
    """Give `run` the frozen files of `origin`, and none of its outputs. With `share`, through hard links."""
    manifest, theirs, ours = read_manifest(origin), str(origin.code), str(run.code)
    _lay_out(run.code, manifest.folders, manifest.links)
    for name, original in originals(origin, manifest).items():
        is_kept = os.path.exists(original)
        try:
            if share and is_kept:
                link_or_copy(original, f"{ours}/{name}")
            else:
                manifest.files[name] = copy_file(original if is_kept else f"{theirs}/{name}", f"{ours}/{name}")
        except FileNotFoundError:
            del manifest.files[name]
    write_manifest(run, manifest)


def lost(run: RunDir) -> list[str]:
    """The frozen files of which the run no longer has a true copy."""
    manifest = read_manifest(run)
    return [
        name
        for name, original in originals(run, manifest).items()
        if (hash_file(original) or hash_file(f"{run.code}/{name}")) != manifest.files[name]
    ]


def altered(run: RunDir) -> list[str]:
    """The frozen files that have been written over or removed since, by the run itself or by hand."""
    return differing(str(run.code), read_manifest(run).files)


def altered_code(run: RunDir) -> list[str]:
    """Those that are sources. A build may well write over others."""
    return differing(str(run.code), {name: known for name, known in read_manifest(run).files.items() if is_code(name)})


def differences(run: RunDir) -> list[str]:
    """The files of code in which the workspace now differs from the run's copy. runs.toml counts as settings."""
    plan, manifest = run.plan, read_manifest(run)
    root, now, untracked = plan.config.workspace, list_source(plan).files, set(manifest.untracked)
    names = {name for name in manifest.files if is_code(name, name not in untracked)}
    names |= {name for name, file in now.items() if is_code(name, file.tracked)}
    names.discard(os.path.relpath(plan.file, root))
    return sorted(name for name in names if hash_file(f"{root}/{name}") != manifest.files.get(name, ""))


def frozen_paths(run: RunDir) -> list[str]:
    """Relative to the run directory, each folder before what is in it."""
    manifest = read_manifest(run)
    names = [*manifest.folders, *manifest.files, *manifest.links]
    return [os.path.normpath(f"{run.code.name}/{name}") for name in names]


def add_build_outputs(run: RunDir) -> None:
    """A build that was cached, or made on another host, has not left its outputs in the working directory."""
    for output in run.plan.config.build.outputs if run.plan.config.build else ():
        built, target = run.build / output, run.code / output
        if built.is_dir():
            shutil.copytree(built, target, dirs_exist_ok=True, copy_function=_replace)
        elif built.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace(str(built), str(target))


def _replace(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # it may be shared with other trials
    shutil.copy2(source, target)


def replace_code(run: RunDir, old: Manifest, new: Manifest, fresh: Path, attic: Path) -> None:
    """Move the snapshot in `fresh` into the run's tree, and the old one to `attic`. The run's outputs stay."""
    untracked = set(old.untracked)
    written = {name for name in altered(run) if not is_code(name, name not in untracked)}
    for name in [*old.files, *old.links]:
        if name not in written and os.path.lexists(path := run.code / name):
            (attic / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(attic / name)
    for name in sorted(old.folders.keys() - new.folders.keys(), reverse=True):
        with suppress(OSError):  # it holds outputs
            (run.code / name).rmdir()
    for name, mode in new.folders.items():
        (run.code / name).mkdir(mode | 0o700, exist_ok=True)
    for name in [*new.files, *new.links]:
        if os.path.lexists(path := run.code / name) and not (name in new.files and is_code(name)):
            new.files.pop(name, None)
            new.links.pop(name, None)
            continue
        (fresh / name).replace(path)
        if name in new.files and new.files[name] != old.files.get(name):
            os.utime(path)  # or make would keep what it compiled from the old file, after this one was edited
    write_manifest(run, new)
    shutil.rmtree(fresh)
