"""Keeps the `latest` and `promoted` links beside the run directories. Each NAME[:TAG] has its own."""

import os
import stat
from pathlib import Path

from containerrun.errors import Error
from containerrun.plan.model import Identity
from containerrun.record.layout import RunDir

LATEST, PROMOTED = "latest", "promoted"


def identity_of(run: RunDir) -> Identity | None:
    """Return the run's identity, or None for a folder that is not a run of ours."""
    try:
        return run.plan.identity
    except Error:
        return None


def usual(root: str | Path, kind: str, identity: Identity) -> Path:
    return Path(root, f"{kind}.{identity.tag}" if identity.tag else kind)


def _names(root: Path, kind: str, identity: Identity) -> tuple[Path, Path]:
    """Return the usual link, and the one for an identity that shares its run_root with the usual link's owner."""
    link = usual(root, kind, identity)
    return link, root / (link.name + own_mark(identity))


def _target(link: Path) -> RunDir | None:
    return RunDir(link.parent / os.readlink(link)) if link.is_symlink() else None


def linked(root: str | Path, kind: str, identity: Identity) -> RunDir | None:
    targets = map(_target, _names(Path(root), kind, identity))
    return next((run for run in targets if run and identity_of(run) == identity), None)


def broken(root: str | Path, kind: str, identity: Identity) -> Path | None:
    """Find a link that may be the identity's, and that leads to no run that we can read."""
    links = _names(Path(root), kind, identity)
    return next((link for link in links if (run := _target(link)) and not identity_of(run)), None)


def is_promoted(run: RunDir) -> bool:
    targets = map(_target, _names(run.path.parent, PROMOTED, run.plan.identity))
    return any(target and target.id == run.id for target in targets)


def own_mark(identity: Identity) -> str:
    return f"@{identity.name}-{identity.key[:6]}"


def replace_link(link: Path, target: str, run: RunDir) -> None:
    """Replace a link so that a reader finds the old target or the new, and never no link."""
    temporary = link.with_name(f".{link.name}.{run.plan.uid}")
    temporary.unlink(missing_ok=True)
    temporary.symlink_to(target)
    temporary.replace(link)


def _to_write(root: Path, kind: str, identity: Identity) -> Path:
    link, fallback = _names(root, kind, identity)
    owner = (target := _target(link)) and identity_of(target)
    # A runs.toml that has been moved leaves its links to the same name in the new one.
    if owner and owner != identity and (owner[1:] != identity[1:] or os.path.exists(owner.file)):
        return fallback
    return fallback if link.exists() and not link.is_symlink() else link


def check_replaceable(root: Path, identity: Identity) -> None:
    """Refuse a run whose links are another user's, in a folder with the sticky bit, as shared scratch space has."""
    if not (root.exists() and root.stat().st_mode & stat.S_ISVTX):
        return
    for link in (_to_write(root, kind, identity) for kind in (LATEST, PROMOTED)):
        if link.is_symlink() and os.geteuid() not in (0, root.stat().st_uid, link.lstat().st_uid):
            raise Error(
                f"run_root: {link} is another user's, and the folder's sticky bit keeps you from replacing it. "
                "Use a --tag or a run_root of your own."
            )


def point(kind: str, run: RunDir) -> None:
    root, identity = run.path.parent, run.plan.identity
    link, fallback = _to_write(root, kind, identity), _names(root, kind, identity)[1]
    if link != fallback:
        fallback.unlink(missing_ok=True)
    replace_link(link, run.id, run)
