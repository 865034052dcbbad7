"""Host paths, and how a rank sees them."""

import os
import re
from typing import NamedTuple

from containerrun.config.schema import Run
from containerrun.config.scripts import RUNS_PYTHON
from containerrun.errors import Error
from containerrun.trainers.in_rank.own_copy import BORROWED

CODE = "code"
"""The folder of a run directory that holds its snapshot."""
FOR_RESULTS = re.compile(r"(out(puts?)?|checkpoints?|ckpts?|results?|logs?|runs|saved?|experiments?)([-_]\w+)?")
_STARTS_PYTHON = re.compile(rf"(.*/)?({RUNS_PYTHON}|uv|.*\.py)")
_SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".jl", ".lua", ".yaml", ".yml", ".toml", ".gin", ".jsonnet", ".json")


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.read_only else ''}"


def host_path(workspace: str, path: str) -> str:
    return os.path.normpath(os.path.join(workspace, os.path.expanduser(path)))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _moved(path: str, old: str, new: str) -> str:
    return os.path.normpath(os.path.join(new, path[len(old) :].lstrip("/")))


def parse_mount(workspace: str, text: str) -> Mount:
    source, *rest = text.rsplit(":", 2 if text.endswith((":ro", ":rw")) else 1)
    mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "rw"
    source = host_path(workspace, source)
    target = os.path.expanduser(rest[0]) if rest else source
    if not target.startswith("/") or os.path.normpath(target) == "/":
        raise Error(f'mounts: cannot read {text!r}. Write "src:dst" or "src:dst:ro", with dst an absolute path.')
    return Mount(source, os.path.normpath(target), mode == "ro")


def is_borrowed(target: str) -> bool:
    """Whether a snapshot's link with this target is only for reading, and gives way to a copy when it is written."""
    return BORROWED in target


def has_unguarded_writers(config: Run) -> bool:
    """Whether a write through a borrowed link may pass both Python's hook and a container's read-only mount."""
    on_host = (stage for stage in config.stages if not stage.runtime_kind.is_container)
    return any(not (stage.command and _STARTS_PYTHON.fullmatch(stage.command[0])) for stage in on_host)


def is_environment(path: str) -> bool:
    return os.path.exists(f"{path}/pyvenv.cfg") or os.path.exists(f"{path}/conda-meta")


def shared_paths(config: Run) -> list[str]:
    """Returns the `shared` paths, relative to the workspace. One outside it is written in place anyway."""
    paths = {host_path(config.workspace, text): text for text in config.shared}
    inside = (path for path, text in paths.items() if is_within(path, config.workspace) or text.startswith("../"))
    return [os.path.relpath(path, config.workspace) for path in inside]


def data_folders(config: Run) -> list[str]:
    """Returns the folders of [data]'s relative patterns, up to any wildcard. The workspace itself is never one."""
    patterns = [text for text in (config.data.train, config.data.val) if text] if config.data else []
    paths = (host_path(config.workspace, os.path.dirname(re.split(r"[*?[]", text)[0])) for text in patterns)
    return [
        os.path.relpath(path, config.workspace)
        for path, text in zip(paths, patterns, strict=True)
        if not is_within(config.workspace, path) and (is_within(path, config.workspace) or text.startswith("../"))
    ]


def written_in_place(config: Run) -> list[str]:
    """The workspace's folders that a container must be able to write to."""
    root = config.workspace
    paths = [host_path(root, name) for name in (*shared_paths(config), *data_folders(config))]
    # A file is replaced through its folder, and one that has yet to be made cannot be mounted.
    paths = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    paths += [path for path in (f"{root}/.venv", f"{root}/venv") if is_environment(path)]
    real = os.path.realpath(root)
    return [path for path in paths if os.path.isdir(path) and is_within(os.path.realpath(path), real)]


def behind_links(path: str, code: str, workspace: str) -> str:
    """Maps a path in the snapshot `code` to the workspace's own, if writes to it go there through a link."""
    reached = code
    for part in path[len(code) + 1 :].split("/") if is_within(path, code) else ():
        if os.path.islink(reached := f"{reached}/{part}") and os.path.isabs(target := os.readlink(reached)):
            if not is_borrowed(target):
                return _moved(path, code, workspace)
            break
    # A program that tidies `code/../out` by its letters would end up beside the link.
    return _moved(path, code, _start_in(code)) if is_within(path, code + "/..") else path


def _start_in(code: str) -> str:
    """Returns the ranks' working directory. If `code` is a link it is followed, so that `cd ..` works in a shell."""
    return os.path.join(os.path.dirname(code), os.readlink(code)) if os.path.islink(code) else code


def frozen_view(live: "View", code: str, config: Run, *, is_contained: bool) -> "View":
    """The view of a run whose snapshot `code` takes the workspace's place.

    A container also gets the workspace under its own name, which is where the snapshot's links lead. If
    `is_contained`, it can write there only to the run root and to what is shared.
    """
    if not live.mounts:
        return _FrozenHostView(code, live.workspace)
    (workspace, place, _), *others = live.mounts
    # What is mounted inside the workspace must be there at the far end of a link too.
    twins = [m._replace(target=_moved(m.target, place, workspace)) for m in others if is_within(m.target, place)]
    if is_within(workspace, place) or is_within(place, workspace):
        mounts, start = [Mount(workspace, workspace), *twins, *others], _start_in(code)
    elif is_contained and not any(is_within(workspace, m.target) for m in others if m.target != config.cluster_files):
        writable = [Mount(path, path) for path in (config.run_root, *written_in_place(config))]
        twins = [twin for twin in twins if os.path.lexists(twin.target)]  # no mount point can be made there
        mounts, start = [Mount(code, place), Mount(workspace, workspace, True), *writable, *others, *twins], ""
    else:
        mounts, start = [Mount(code, place), *others, Mount(workspace, workspace), *twins], ""
    return View(code, list({mount.target: mount for mount in mounts}.values()), start)


def in_the_copy(text: str, workspace: str, code: str, seen_as: str) -> str:
    """Redirects absolute paths to the workspace's programs, and `cd`s into the workspace, to the snapshot."""
    spellings, home = [workspace], os.path.expanduser("~")
    if is_within(workspace, home):
        spellings += [start + workspace[len(home) :] for start in ("~", "$HOME", "${HOME}")]
    # The copy's path takes the place of one that is quoted in some way, so it must need no more quoting than that.
    if not re.fullmatch(r"[\w./@%+=-]*", seen_as.removeprefix(workspace)):
        return text

    def moved(found: re.Match[str]) -> str:
        cd, rest = found[1] or "", found[2] or ""
        is_program = rest.endswith(_SOURCE_SUFFIXES) and os.path.isfile(code + rest) and not os.path.islink(code + rest)
        return cd + seen_as + rest if is_program or (cd and os.path.isdir(code + rest)) else found[0]

    names = "|".join(map(re.escape, spellings))
    return re.sub(rf"""(\b(?:cd|pushd) +["']?)?(?<![\w./~-])(?:{names})(/[^\s"';&|)]*)?(?![^\s"';&|)])""", moved, text)


class View:
    """The file system as a rank sees it. With no mounts it is the host's."""

    def __init__(self, workspace: str, mounts: list[Mount] | None = None, start: str = "") -> None:
        """`start` is the rank's working directory, where that is not the first mount."""
        self.mounts = mounts or []
        self._host_workspace = workspace
        self.workspace = start or (self.mounts[0].target if self.mounts else workspace)
        self._real = [mount._replace(source=os.path.realpath(mount.source)) for mount in self.mounts]

    def inside(self, path: str) -> str:
        """The rank's name for an absolute host path. A path that no mount covers keeps its name."""
        for mounts in (self.mounts, self._real):
            if covering := [mount for mount in mounts if is_within(path, mount.source)]:
                mount = max(covering, key=lambda mount: len(mount.source))
                return _moved(path, mount.source, mount.target)
        return path

    def _on_host(self, path: str) -> str | None:
        if not (covering := [mount for mount in self._real if is_within(path, mount.target)]):
            return None
        mount = max(covering, key=lambda mount: len(mount.target))
        return _moved(path, mount.target, mount.source)

    def outside(self, path: str) -> str | None:
        """The host path that the rank would open, following links as it would; None if no mount covers it."""
        if not self.mounts:
            return os.path.normpath(os.path.join(self.workspace, path))
        remaining, reached = os.path.join(self.workspace, path).split("/")[::-1], "/"
        links = 0
        while remaining:
            reached = os.path.normpath(os.path.join(reached, remaining.pop()))
            if (real := self._on_host(reached)) and os.path.islink(real) and links < 40:
                links += 1
                remaining += os.path.join(os.path.dirname(reached), os.readlink(real)).split("/")[::-1]
                reached = "/"
        return self._on_host(reached)

    def meant(self, path: str) -> str:
        """Returns the host path that the user probably meant by a path that the rank cannot see."""
        return self._on_host(os.path.join(self.workspace, path)) or host_path(self._host_workspace, path)


class _FrozenHostView(View):
    def __init__(self, code: str, workspace: str) -> None:
        super().__init__(_start_in(code))
        self._code, self._live = code, workspace

    def outside(self, path: str) -> str:
        path = os.path.normpath(os.path.join(self.workspace, path))
        if is_within(path, self.workspace):
            return behind_links(_moved(path, self.workspace, self._code), self._code, self._live)
        return path
