"""Says what `remote_workspace` means to a run whose project was sent to this machine."""

import os

from msgspec.structs import replace

from containerrun.config import sent
from containerrun.config.schema import Run
from containerrun.plan.paths import host_path, written_in_place


def remote_workspace(file: str, config: Run) -> str:
    """Return the folder that has the run's data, or nothing for a project that is this machine's own."""
    is_used = config.remote_workspace and sent.root_of(file)
    return host_path(os.path.expanduser("~"), config.remote_workspace) if is_used else ""


def remote_mounts(file: str, config: Run) -> list[str]:
    """List the mounts that a container needs to follow the workspace's links into that folder."""
    if not ((folder := remote_workspace(file, config)) and any(it.runtime_kind.is_container for it in config.stages)):
        return []
    writable = written_in_place(replace(config, workspace=folder)) if config.snapshot else [folder]
    modes = {folder: "ro"} | dict.fromkeys(writable, "rw")
    taken = {text.removesuffix(":ro").removesuffix(":rw").rpartition(":")[2] for text in config.mounts}
    return [f"{path}:{path}:{mode}" for path, mode in modes.items() if path not in taken]
