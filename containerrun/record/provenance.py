"""Tells whose a run directory is, and whether it is the run's own or a copy of it."""

import os
import tempfile
from pathlib import Path

from containerrun.record import index
from containerrun.record.layout import RunDir
from containerrun.record.links import identity_of


def is_ours(run: RunDir) -> bool:
    """Tell whether this user wrote the run's plan, and so chose the commands in it."""
    try:
        owners = {run.plan_file.lstat().st_uid, run.path.stat().st_uid}
        if owners == {os.geteuid()}:
            return True
        # NFS's root_squash, sshfs and CIFS show our own files under another owner.
        with tempfile.TemporaryFile(dir=run.path) as new:
            return owners == {os.fstat(new.fileno()).st_uid}
    except OSError:
        return False


def original_of(run: RunDir) -> Path | None:
    """Find the directory that this one is a copy of. One that has only been moved has none."""
    plan = run.plan
    if (made_at := Path(plan.config.run_root, run.id)) == run.path:
        return None
    links = [index.state_folder() / "open" / plan.uid, index.identity_folder(plan.identity) / run.id]
    for other in (*index.follow(links), RunDir(made_at)):
        if identity_of(other) and other.plan.uid == plan.uid:
            return None if other.path.samefile(run.path) else other.path
    return None
