"""Finding processes by their environment. From outside the test bed, /proc shows every host and container."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path


def carrying(variables: Collection[str]) -> dict[int, str]:
    """The pid and command line of each process that was started with one of these NAME=VALUE."""
    wanted = {variable.encode() for variable in variables}
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if wanted.intersection((folder / "environ").read_bytes().split(b"\0")):
                found[int(folder.name)] = (folder / "cmdline").read_bytes().decode(errors="replace").replace("\0", " ")
        except OSError:
            continue  # gone, or another user's
    return found


def runs_on(pid: int, init_pid: int) -> bool:
    """Whether a process is on the node that has this first process, in a container or not."""
    with contextlib.suppress(OSError):
        while pid > 1:
            if os.path.samefile(f"/proc/{pid}/ns/pid", f"/proc/{init_pid}/ns/pid"):
                return True
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return False
