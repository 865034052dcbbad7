"""Host paths, and how a rank sees them."""

import os
from typing import NamedTuple

from containerrun.errors import Error

CODE = "code"
"""The folder of a run directory that holds its snapshot."""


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


def behind_links(path: str, code: str, workspace: str) -> str:
    """A path in the snapshot `code` that leads through a link, by the name that every run has for it."""
    is_linked = is_within(path, code) and not is_within(os.path.realpath(path), os.path.realpath(code))
    return _moved(path, code, workspace) if is_linked else path


def frozen_view(live: "View", code: str) -> "View":
    """The view of a run whose snapshot `code` takes the workspace's place.

    A container also gets the workspace under its own name, which is where the snapshot's links lead.
    """
    if not live.mounts:
        return _FrozenHostView(code, live.workspace)
    (workspace, place, _), *others = live.mounts
    # What is mounted inside the workspace must be there at the far end of a link too.
    twins = [m._replace(target=_moved(m.target, place, workspace)) for m in others if is_within(m.target, place)]
    behind = [Mount(workspace, workspace), *twins]
    overlaps = is_within(workspace, place) or is_within(place, workspace)
    mounts = [*behind, *others] if overlaps else [Mount(code, place), *others, *behind]
    return View(code, list({mount.target: mount for mount in mounts}.values()), code if overlaps else "")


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
        """The host path that the user probably meant by a path that the rank cannot see."""
        return self._on_host(os.path.join(self.workspace, path)) or host_path(self._host_workspace, path)


class _FrozenHostView(View):
    def __init__(self, code: str, workspace: str) -> None:
        super().__init__(code)
        self._live = workspace

    def outside(self, path: str) -> str:
        return behind_links(os.path.normpath(os.path.join(self.workspace, path)), self.workspace, self._live)
