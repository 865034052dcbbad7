"""The `latest` and `promoted` links beside the run directories. They never cross identities."""

import os
from pathlib import Path

from containerrun.errors import Error
from containerrun.plan.model import Identity
from containerrun.record.layout import RunDir

LATEST, PROMOTED = "latest", "promoted"


def identity_of(run: RunDir) -> Identity | None:
    """None for a folder that is not a run of ours."""
    try:
        return run.plan.identity
    except Error:
        return None


def usual(root: str | Path, kind: str, identity: Identity) -> Path:
    return Path(root, f"{kind}.{identity.tag}" if identity.tag else kind)


def _names(root: Path, kind: str, identity: Identity) -> tuple[Path, Path]:
    """The usual link, and the one for an identity that shares its run_root with the usual link's owner."""
    link = usual(root, kind, identity)
    return link, root / (link.name + own_mark(identity))


def _target(link: Path) -> RunDir | None:
    return RunDir(link.parent / os.readlink(link)) if link.is_symlink() else None


def linked(root: str | Path, kind: str, identity: Identity) -> RunDir | None:
    targets = map(_target, _names(Path(root), kind, identity))
    return next((run for run in targets if run and identity_of(run) == identity), None)


def broken(root: str | Path, kind: str, identity: Identity) -> Path | None:
    """A link that may be the identity's, and that leads to no run that we can read."""
    links = _names(Path(root), kind, identity)
    return next((link for link in links if (run := _target(link)) and not identity_of(run)), None)


def is_promoted(run: RunDir) -> bool:
    targets = map(_target, _names(run.path.parent, PROMOTED, run.plan.identity))
    return any(target and target.id == run.id for target in targets)


def own_mark(identity: Identity) -> str:
    return f"@{identity.name}-{identity.key[:6]}"


def replace_link(link: Path, target: str, run: RunDir) -> None:
    """A reader finds the old target or the new, and never no link."""
    temporary = link.with_name(f".{link.name}.{run.plan.uid}")
    temporary.unlink(missing_ok=True)
    temporary.symlink_to(target)
    temporary.replace(link)


def point(kind: str, run: RunDir) -> None:
    identity = run.plan.identity
    link, fallback = _names(run.path.parent, kind, identity)
    owner = (target := _target(link)) and identity_of(target)
    # A runs.toml that has been moved leaves its links to the same name in the new one.
    if (owner and owner != identity and (owner[1:] != identity[1:] or os.path.exists(owner.file))) or (
        link.exists() and not link.is_symlink()
    ):
        link = fallback
    else:
        fallback.unlink(missing_ok=True)
    replace_link(link, run.id, run)
