"""Turns statuses, plans and logs into what the commands show."""

from containerrun.status.model import Status


def step_text(status: Status) -> str:
    progress = status.progress or {}
    return "/".join(str(progress[name]) for name in ("step", "total") if progress.get(name) is not None)
