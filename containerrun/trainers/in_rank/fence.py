"""Ends a rank before it saves, if a spare has taken its node's place. backends/direct/fence.py is the other half."""

from __future__ import annotations

import os
from contextlib import suppress


def fence_line(node_folder: str) -> str:
    return f"fenced {os.path.basename(node_folder)}"


def end_if_fenced(node_folder: str) -> None:
    """Reads the stage's requests. With the file server out of reach this waits, as the save itself would."""
    lines = []
    with suppress(OSError), open(os.path.join(os.path.dirname(node_folder), "requests")) as requests:
        lines = requests.read().split("\n")
    if fence_line(node_folder) in lines:
        os._exit(1)
