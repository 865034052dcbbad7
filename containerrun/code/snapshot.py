"""Writes a snapshot: copies the listed files into a tree, copies that to another run, or replaces it."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from containerrun.code.git import give_own_git
from containerrun.code.hashes import hash_file, stamp
from containerrun.code.listing import Source, is_code
from containerrun.code.model import Code
from containerrun.code.walking import levels_up
from containerrun.errors import Error
from containerrun.record.layout import RunDir
from containerrun.trainers.in_rank.own_copy import borrowed

_FICLONE = 0x40049409
_WAYS_ON = "Mend that, set run_root to another disk, or run in the workspace with --set snapshot=false."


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


def _copy_large(source: str, target: str, *, only_if_free: bool) -> bool:
    """Clone or copy a file. Returns False where the file system cannot clone, and only that was allowed."""
    with open(source, "rb") as file, open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, file.fileno())
        except OSError:
            if only_if_free:
                os.unlink(target)
                return False
            shutil.copyfileobj(file, copy, 1 << 20)
        found = os.fstat(file.fileno())
    os.chmod(target, found.st_mode & 0o777)
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
    return True


def top_of(tree: Path) -> Path:
    """Return the real place of a copy that has folders above it. `tree` is then a link into this."""
    return tree.with_name(tree.name + "_tree")


def remove_tree(tree: Path) -> None:
    if tree.is_symlink():
        tree.unlink()
    for folder in (tree, top_of(tree)):
        shutil.rmtree(folder, ignore_errors=True)


def _lay_out(tree: Path, folders: dict[str, int], links: dict[str, str], place: str) -> None:
    if place:
        (top_of(tree) / place).mkdir(parents=True)
        tree.symlink_to(f"{top_of(tree).name}/{place}")
    for name, mode in folders.items():
        (tree / name).mkdir(0o700, exist_ok=not name)
        (tree / name).chmod(mode | 0o700)
    for name, target in links.items():
        os.symlink(target, tree / name)


def _cannot_copy(what: str, error: OSError) -> Error:
    return Error(f"snapshot: cannot copy {what}: {error.strerror or error}. {_WAYS_ON}")


@contextmanager
def _with_the_reason(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        raise _cannot_copy(what, error) from None


def _add_large(workspace: str, source: Source, tree: Path) -> dict[str, str]:
    """Clone, copy or link the large files. Returns the links of those that could not be cloned."""
    links, can_clone = {}, True
    for name in source.large:
        with _with_the_reason(f"{name} to {tree}"), suppress(FileNotFoundError):
            if name not in source.links:
                _copy_large(f"{workspace}/{name}", f"{tree}/{name}", only_if_free=False)
            elif not (can_clone := can_clone and _copy_large(source.links[name], f"{tree}/{name}", only_if_free=True)):
                os.symlink(source.links[name], tree / name)
                links[name] = source.links[name]
    return links


def copy_source(workspace: str, source: Source, tree: Path) -> Code:
    """Copy the listed files to a new `tree`. Raises FileNotFoundError if a file of code has gone since."""
    links, files = {name: target for name, target in source.links.items() if name not in source.large}, {}
    with _with_the_reason(f"the workspace to {tree}"):
        _lay_out(tree, source.folders, links, source.place)
    for name, file in source.files.items():
        try:
            files[name] = copy_file(f"{workspace}/{name}", f"{tree}/{name}")
        except FileNotFoundError:
            if is_code(name, file.tracked):
                raise
        except OSError as error:
            raise _cannot_copy(f"{name} to {tree}", error) from None
    links |= _add_large(workspace, source, tree)
    large = {name: found for name in source.large if (found := stamp(tree / name))}
    checkouts = add_own_git(workspace, source, tree)
    return Code.of(source._replace(links=links, checkouts=checkouts), files, large)


def add_own_git(workspace: str, source: Source, tree: Path) -> list[str]:
    """Give each checkout in the copy a `.git` of its own. Returns those that git could read."""
    copied = {*source.files, *source.folders, *(source.large.keys() - source.links.keys())}
    with _with_the_reason(f"git's index to {tree}"):
        return [top for top in source.checkouts if give_own_git(workspace, top, tree, copied, source.links)]


def _true_copy(run: RunDir, name: str, known: str) -> str:
    """Find a path that still has the file's frozen content, if any has. The run may have written over its own."""
    paths = (f"{run.code}/{name}", f"{run.plan.config.workspace}/{name}")
    return next((path for path in paths if hash_file(path) == known), "")


def copy_from(origin: RunDir, run: RunDir) -> Code:
    """Give `run` the frozen files of `origin`, and none of its outputs."""
    code, workspace = Code.read(origin), origin.plan.config.workspace
    with _with_the_reason(f"{origin.code} to {run.code}"):
        _lay_out(run.code, code.folders, code.links, code.place)
        for name, known in list(code.files.items()):
            second_best = f"{origin.code if is_code(name) else workspace}/{name}"
            try:
                code.files[name] = copy_file(_true_copy(origin, name, known) or second_best, f"{run.code}/{name}")
            except FileNotFoundError:
                del code.files[name]
        for name, was in code.large.items():
            if name not in code.links and stamp(origin.code / name) == was:
                _copy_large(f"{origin.code}/{name}", f"{run.code}/{name}", only_if_free=False)
            elif name not in code.links:
                code.links[name] = borrowed(os.path.normpath(f"{workspace}/{name}"))
                os.symlink(code.links[name], run.code / name)
            code.large[name] = stamp(run.code / name)
        for name in code.checkouts:
            with suppress(FileNotFoundError):
                shutil.copytree(origin.code / name / ".git", run.code / name / ".git", symlinks=True)
    return code


def set_aside(origin: RunDir, folder: Path) -> RunDir:
    """Copy a run's code and its record to a folder that no rank writes to and no `keep` removes."""
    shutil.rmtree(folder, ignore_errors=True)
    spare = RunDir(folder)
    folder.mkdir(0o700)
    spare.private.mkdir()
    copy_from(origin, spare).write(spare)
    for file in (origin.git_ignore, origin.git_diff, origin.plan_file):
        with suppress(FileNotFoundError):
            shutil.copy(file, folder)
    return spare


def lost(run: RunDir) -> list[str]:
    """List the files of code of which there is no true copy any more."""
    code = Code.read(run)
    return [name for name in code.sources() if not _true_copy(run, name, code.files[name])]


def add_build_outputs(run: RunDir) -> None:
    """Put the build's outputs in the working directory, where a cached or remote build has not left them."""
    for output in run.plan.config.build.outputs if run.plan.config.build else ():
        built, target = run.build / output, run.code / output
        if built.is_dir():
            shutil.copytree(built, target, dirs_exist_ok=True, copy_function=_replace)
        elif built.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace(str(built), str(target))


def _replace(source: str, target: str) -> None:
    Path(target).unlink(missing_ok=True)  # it may be a link
    shutil.copy2(source, target)


def _move_down(tree: Path, old: str, new: str) -> None:
    """Give a copy more folders above it."""
    top, spare = top_of(tree), tree.with_name(".moving")
    (top / old.split("/")[0] if old else tree).rename(spare)
    remove_tree(tree)
    (inner := top.joinpath(*new.split("/")[: len(new.split("/")) - old.count("/")])).parent.mkdir(parents=True)
    spare.rename(inner)
    tree.symlink_to(f"{top.name}/{new}")


def replace_code(run: RunDir, old: Code, new: Code, fresh: Path, attic: Path, undo: ExitStack) -> Code:
    """Move the snapshot in `fresh` into the run's tree, and the old one to `attic`. The run's outputs stay."""
    if new.place.count("/") > old.place.count("/") and not run.plan.is_remote:
        _move_down(run.code, old.place, new.place)
        old = replace(old, place=new.place)
    else:  # other hosts have outputs where the tree is now
        new = replace(new, place=old.place)
    undo.callback(old.write, run)

    def move_to_attic(name: str) -> None:
        if os.path.lexists(path := run.code / name):
            (kept := attic / name.replace("../", "above/")).parent.mkdir(parents=True, exist_ok=True)
            path.rename(kept)
            undo.callback(kept.rename, path)

    written = set(old.altered(run.code, [name for name in old.files if not is_code(name)]))
    written |= {name for name in old.links if not (run.code / name).is_symlink()}
    written |= {name for name, known in old.large.items() if name not in old.links and stamp(run.code / name) != known}
    for name in {*old.files, *old.links, *old.large, *(os.path.join(name, ".git") for name in old.checkouts)} - written:
        move_to_attic(name)
    for name in sorted(old.folders.keys() - new.folders.keys(), reverse=True):
        with suppress(OSError):  # it holds outputs
            (run.code / name).rmdir()
            undo.callback((run.code / name).mkdir, old.folders[name] | 0o700)
    levels = new.place.count("/")
    new.checkouts[:] = [name for name in new.checkouts if levels_up(name) <= levels]
    for name, mode in list(new.folders.items()):
        if levels_up(name) > levels or not (run.code / os.path.dirname(name)).is_dir():
            del new.folders[name]
        elif not os.path.lexists(run.code / name):
            (run.code / name).mkdir(mode | 0o700)
            undo.callback((run.code / name).rmdir)
    for name in {*new.files, *new.links, *new.large}:
        is_taken = os.path.lexists(path := run.code / name) and not (name in new.files and is_code(name))
        if is_taken or levels_up(name) > levels or not path.parent.is_dir():
            new.files.pop(name, None), new.links.pop(name, None), new.large.pop(name, None)
            continue
        move_to_attic(name)
        (fresh / name).replace(path)
        undo.callback(path.unlink)
        if name in new.files and is_code(name) and new.files[name] != old.files.get(name):
            os.utime(path)  # or make would keep what it compiled from the old file, after this one was edited
    for name in new.checkouts:
        if not os.path.lexists(path := run.code / name / ".git"):
            (fresh / name / ".git").rename(path)
            undo.callback(remove_tree, path)
    new.write(run)
    remove_tree(fresh)
    return new
