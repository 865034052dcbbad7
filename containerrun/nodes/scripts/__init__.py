"""Holds the scripts that run on the nodes."""

from pathlib import Path


def script_text(name: str) -> str:
    """Read a script. Call this at import, so that an upgrade cannot change a run that is under way."""
    return Path(__file__).with_name(name).read_text()
