"""What a run wrote by relative paths: where that is, what went through a link, and what had better be `shared`."""

import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from containerrun.code import snapshot
from containerrun.code.hashes import stamp
from containerrun.code.model import Code
from containerrun.logs.files import read_end
from containerrun.plan.model import Plan
from containerrun.plan.paths import FOR_RESULTS, data_folders, is_borrowed, is_environment, shared_paths
from containerrun.record import event_log, events
from containerrun.record.layout import PRIVATE, RunDir, text_of, write_whole
from containerrun.record.states import Failure, Outcome
from containerrun.text import printable, size, some
from containerrun.trainers.in_rank.model_files import has_sign_of_model
from containerrun.trainers.in_rank.own_copy import make_own, target_of

_LIST = "outputs.json"
_MEMORY = ".snapshots.json"
_MOST_LOOKED_AT, _MOST_KEPT, _MOST_SAMPLED, _MOST_EARLIER = 20_000, 500, 50, 30
_MOST_CHECKED = 2000
_WORTH_SHARING = 8 << 20
_AFTER_AN_OUTPUT_FLAG = re.compile(r"""(?:(?:(?<!\S)-o|\b(?:out|output|save)(?:[-_]?dir)?)[= ]|>) *["']?([\w./-]+)""")
_NOT_THERE = re.compile(
    r"no such file|not ?found|does(n.t| not) exist|(cannot|can.t|failed to|unable to) (open|find)", re.I
)


def _read(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(stored := json.loads(text_of(path)), dict):
            return stored
    return {}


def _remembered(run: RunDir, kind: str) -> list[str]:
    return list(_read(run.path.parent / _MEMORY).get(kind, ()))


def _remember(run: RunDir, kind: str, names: list[str]) -> None:
    memory = _read(path := run.path.parent / _MEMORY)
    write_whole(path, json.dumps(memory | {kind: sorted({*memory.get(kind, ()), *names})}))


def _borrowed_links(run: RunDir, code: Code) -> list[str]:
    return [name for name, target in code.links.items() if is_borrowed(target) and (run.code / name).is_symlink()]


def make_ready(run: RunDir) -> None:
    """Prepare the snapshot for an attempt's writes."""
    if run.plan.config.snapshot:
        _make_shared_folders(run)
        _own_likely_targets(run)


def _make_shared_folders(run: RunDir) -> None:
    """Make the shared folders, as `mkdir` fails on a dangling link. A name with a suffix is taken for a file's."""
    config = run.plan.config
    for name in shared_paths(config):  # one that a rerun or a resume has added
        if not (os.path.lexists(link := run.code / name) or name.startswith("../")):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f"{config.workspace}/{name}")
    for name in (*shared_paths(config), *data_folders(config)):
        if (link := run.code / name).is_symlink() and not link.exists():
            target = link.readlink()
            with suppress(OSError):  # the run then gives the reason, if it does write there
                (target.parent if target.suffix[1:].isalpha() else target).mkdir(parents=True, exist_ok=True)


def _own_likely_targets(run: RunDir) -> None:
    """Replace the links that a program is likely to write through, as only Python's writes can be seen in time."""
    plan, links = run.plan, _borrowed_links(run, Code.read(run))
    words = [*plan.args, *(word for stage in plan.stages for word in (*stage.command, stage.shell))]
    names = [os.path.dirname(re.split(r"[*?[$]", stage.checkpoint_glob)[0]) for stage in plan.stages]
    names += _AFTER_AN_OUTPUT_FLAG.findall(" ".join(words)) + [name for name in links if FOR_RESULTS.fullmatch(name)]
    names = [os.path.normpath(name) for name in names if not name.startswith("/")]
    # A large file that is only named may never be written, and is too dear to copy on a guess.
    names = [name for name in names if name != "." and not (run.code / name).is_file()] + _remembered(run, "written")
    for name in dict.fromkeys(names):
        for way in (*reversed(Path(name).parents), Path(name)):
            if is_borrowed(target_of(str(run.code / way))):
                make_own(str(run.code / way))
        _open_up(str(run.code / name))


def _open_up(top: str) -> None:
    """Make real folders of the linked ones below it, as far as that is quick."""
    folders, entries = deque([top] * (os.path.isdir(top) and not os.path.islink(top))), 0
    while folders and entries < _MOST_LOOKED_AT:
        if is_borrowed(target := target_of(folder := folders.popleft())) and not os.path.islink(target):
            make_own(folder)
        with suppress(OSError):
            paths = [] if os.path.islink(folder) else [f"{folder}/{name}" for name in os.listdir(folder)]
            entries += len(paths)
            folders += filter(os.path.isdir, paths[:_MOST_LOOKED_AT])


def _written(run: RunDir, code: Code) -> Iterator[tuple[str, int]]:
    """Yield the name and size of each file that is new or has been written over, shallow ones first."""
    root, since = os.path.realpath(run.code), run.code_manifest.stat().st_mtime_ns
    folders, looked_at = deque([os.path.realpath(snapshot.top_of(run.code)) if code.place else root]), 0
    while folders and looked_at < _MOST_LOOKED_AT:
        prefix = os.path.relpath(folder := folders.popleft(), root) + "/"
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice((entry for entry in entries if not entry.is_symlink()), _MOST_LOOKED_AT):
                name = prefix.removeprefix("./") + entry.name
                looked_at += name not in code.files
                if entry.is_dir():
                    if entry.name not in (".git", "__pycache__") and not is_environment(entry.path):
                        folders.append(entry.path)
                elif name in code.large:
                    if stamp(entry.path) != code.large[name]:
                        yield name, entry.stat().st_size
                elif name not in code.files or entry.stat().st_mtime_ns > since:
                    yield name, entry.stat().st_size


def _sample(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.sha256(file.read(1 << 16) + read_end(path, 1 << 16)).hexdigest()[:16]
    return ""


def place_of_outputs(run: RunDir, *, is_live: bool) -> str | None:
    """Say where the run's relative outputs are, or None if it is known to have written none."""
    if not run.plan.config.snapshot:
        return None
    if is_live or (files := _read(run.private / _LIST).get("files")) is None:
        return str(run.code)
    if not files:
        return f"{run.code}, on its hosts" if run.plan.is_remote else None
    tops = dict.fromkeys(_top(name) + "/" * (_top(name) != name) for name in files)
    return printable(f"{run.code} ({some(list(tops), 4)})")


def _top(name: str) -> str:
    return "/".join(name.split("/")[: name.count("../") + 1])


def _earlier(plan: Plan, own: Path | None = None) -> Iterator[tuple[RunDir, dict[str, Any]]]:
    """Yield the outputs of the workspace's other runs, newest first. Each name may have a run root of its own."""
    workspace, (above, name) = plan.config.workspace, map(glob.escape, os.path.split(plan.config.run_root))
    roots = {f"{above}/{name.replace(plan.name, '*')}", glob.escape(workspace) + "/log_*"}
    paths = {Path(path) for root in roots for path in glob.glob(f"{root}/[0-9]*")} - {own or Path()}
    newest = sorted(paths, key=lambda path: path.name, reverse=True)
    ranks: Counter[Path] = Counter()
    for path in newest:
        ranks[path.parent] += 1
        if ranks[path.parent] <= _MOST_EARLIER and (stored := _read(path / PRIVATE / _LIST)).get("of") == workspace:
            yield RunDir(path), stored["files"]


def _to_share(plan: Plan, name: str) -> str:
    return printable(f"shared = {json.dumps([*plan.config.shared, name], ensure_ascii=False)}")


def _suggest_sharing(run: RunDir, files: dict[str, Any]) -> None:
    """Suggest `shared` for bytes that two runs both wrote, but not for a model, which they would overwrite."""
    sampled = {name: about for name, about in files.items() if about[1] and not has_sign_of_model(name)}
    for _, theirs in islice(_earlier(run.plan, run.path), 3) if sampled else ():
        same = [name for name, about in sampled.items() if theirs.get(name) == about]
        for top in sorted({_top(name) for name in same} - {*_remembered(run, "suggested")}):
            inside = [name for name in same if _top(name) == top]
            if (total := sum(files[name][0] for name in inside)) >= _WORTH_SHARING:
                _remember(run, "suggested", [top])
                has_model = any(_top(name) == top and has_sign_of_model(name) for name in files)
                line = _to_share(run.plan, os.path.commonpath(inside) if has_model else top)
                message = f"each run writes the same {size(total)} into {printable(top)}. To keep one copy, add: {line}"
                event_log.append(run, events.Warned(message))


def _has_changed_below(folder: Path, since: float) -> bool:
    """Say whether anything in the folder is newer. Of a very large one, only the first entries are looked at."""
    folders, left = deque([str(folder)]), _MOST_CHECKED
    while folders and left:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, left):
                left -= 1
                if since < entry.stat(follow_symlinks=False).st_mtime <= time.time():
                    return True
                folders += [entry.path] * entry.is_dir(follow_symlinks=False)
    return False


def _notice_writes_through_links(run: RunDir, code: Code) -> None:
    def has_changed(name: str) -> bool:
        is_other = stamp(run.code / name) not in (code.large[name], [])
        return is_other or _has_changed_below(run.code / name, run.code_manifest.stat().st_mtime)

    # The folders beside the workspace are anybody's, and change all the time.
    names = [name for name in _borrowed_links(run, code) if name in code.large]
    names = [name for name in names if not name.startswith("../") or os.path.dirname(name) in code.folders]
    if changed := list(filter(has_changed, names)):
        _remember(run, "written", changed)
        message = (
            f"{printable(some(changed))} changed in the workspace during this run, which had only a link there because "
            "of the size. If the run wrote that, it wrote the workspace's own. Later runs get a copy, unless you add: "
        )
        event_log.append(run, events.Warned(message + _to_share(run.plan, changed[0])))


def _hand_over_shared(run: RunDir, code: Code) -> None:
    """Move to the workspace each shared path whose link was replaced, as by a program that saves by renaming."""
    for name in (name for name in shared_paths(run.plan.config) if name in code.links):
        own, target = run.code / name, Path(code.links[name])
        if own.is_symlink() or not own.exists() or not target.is_absolute() or is_borrowed(str(target)):
            continue
        try:
            spare = target.resolve().with_name(f".{target.name}.{run.id}")
            if own.is_dir() and target.exists():
                target.resolve().rmdir()  # only if it is empty: what another run has put there is not ours to remove
            Path(shutil.move(own, spare)).replace(target.resolve())
            own.symlink_to(target)
        except OSError as error:
            message = f"shared: the run replaced {name}, which cannot be moved to the workspace ({error.strerror})"
            event_log.append(run, events.Warned(printable(f"{message}. It is in {own}.")))


def _is_named(name: str, line: str) -> bool:
    """Say whether the line names the file. A plain word, such as `data`, counts only if written as a path."""
    if name.isalpha() and not re.search(rf"['\"/]{name}|{name}(?:['\"/]|: [A-Z])", line):
        return False
    return name in line and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", line))


def made_earlier(plan: Plan, message: str, tree: Path) -> str | None:
    """Return a hint if `message` names something that `tree` lacks, and that an earlier run wrote in its own."""
    for other, files in _earlier(plan, tree.parent) if message else ():
        patterns = [
            os.path.normpath(word).removeprefix(f"{tree}/") for word in re.findall(r"[^\s'\"]*\*[^\s'\",:]*", message)
        ]
        patterns = [pattern.rstrip(".") for pattern in patterns if len(pattern) > 3]
        ways = dict.fromkeys(str(way) for name in files for way in (name, *Path(name).parents[:-1]))
        for name in ways:
            is_meant = _is_named(name, message) or any(fnmatch(name, pattern) for pattern in patterns)
            if is_meant and not (tree / name).exists() and (path := other.code / name).exists():
                shared = os.path.dirname(name) if os.path.dirname(name).strip("./") and path.is_file() else name
                return printable(
                    f"An earlier run wrote {name} in its own tree: {path}. For what one run prepares for the next, "
                    f"give both {_to_share(plan, shared)}, and move it to the workspace or make it again."
                )
    return None


def _hint(run: RunDir, code: Code, failure: Failure) -> str | None:
    lines = os.fsdecode(read_end(run.path / failure.log, 1 << 13)).splitlines()[-20:] if failure.log else []
    for line in (line for line in lines if "Read-only file system" in line):
        if names := [name for name in _borrowed_links(run, code) if _is_named(name, line)]:
            _remember(run, "written", names)
            in_place = _to_share(run.plan, names[0])
            return (
                f"{printable(names[0])} is too large to be copied for every run, and the workspace's is read-only "
                f"here. Start again, and the run has its own copy. Or, to write it in place: {in_place}"
            )
    missing = "\n".join(line for line in lines if _NOT_THERE.search(line))
    if hint := made_earlier(run.plan, missing, run.code):
        return hint
    # A path that the script made absolute names the folders above the copy in place of `..`.
    for levels, above in enumerate(run.code.resolve().parents[:3], 1):
        missing = missing.replace(f"{above}/", "../" * levels)
    for name in re.findall(r"(?:\.\./)+[\w.-]+", missing):
        if os.path.exists(f"{run.plan.config.workspace}/{name}") and not (run.code / name).exists():
            return f"The run's copy of the workspace does not reach {printable(name)}. Add: {_to_share(run.plan, name)}"
    return None


def look_back(run: RunDir, outcome: Outcome) -> Outcome:
    """List what an ended run wrote. Returns the outcome, with a better hint if there is one."""
    if not run.plan.config.snapshot:
        return outcome
    code = Code.read(run)
    _hand_over_shared(run, code)
    built = [os.path.normpath(name) for name in run.plan.config.build.outputs] if run.plan.config.build else []
    written = [(name, length) for name, length in _written(run, code) if name not in built and name[-2:] != ".o"]
    files = {
        name: [length, _sample(run.code / name) if number < _MOST_SAMPLED and length >> 17 else ""]
        for number, (name, length) in enumerate(sorted(written, key=lambda file: -file[1])[:_MOST_KEPT])
    }
    write_whole(run.private / _LIST, json.dumps({"of": run.plan.config.workspace, "files": files}))
    _notice_writes_through_links(run, code)
    _suggest_sharing(run, files)
    if outcome.failure and (hint := _hint(run, code, outcome.failure)):
        return outcome._replace(failure=replace(outcome.failure, hint=hint))
    return outcome
