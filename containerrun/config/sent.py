"""Recognizes a project that was sent from another machine, and reads what came with it.

Its files lie under one root, at the paths that they have on the sender. The root's MARK folder holds a record for each
workspace, and a link to the place of the sender's home folder.
"""

import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

MARK = ".containerrun-sent"
ENV_FILES = "CONTAINERRUN_ENV_FILES"
"""The variable that holds the text of each env_file, by the end of its path. They are never written here."""


@cache
def root_of(path: str) -> str:
    """Return the root that the path was sent into, or nothing if it is this machine's own."""
    return next((str(folder) for folder in Path(path).parents if os.path.isdir(folder / MARK)), "")


def record_file(root: str, workspace: str) -> Path:
    return Path(root, MARK, hashlib.sha256(os.fsencode(workspace.removeprefix(root))).hexdigest()[:16])


def record_of(workspace: str) -> dict[str, Any]:
    """Read what the sender said of a workspace. It is empty for one that was not sent."""
    try:
        return dict(json.loads(record_file(root, workspace).read_bytes())) if (root := root_of(workspace)) else {}
    except (OSError, ValueError):
        return {}


def workspace_of(file: str, text: str) -> str:
    """Return where the workspace that runs.toml gives as an absolute path now is. One that was not sent stays."""
    if not (root := root_of(file)) or not text.startswith(("/", "~")):
        return text
    top = os.path.realpath(f"{root}/{MARK}/home") if text.startswith("~") else root
    moved = os.path.normpath(top + text.removeprefix("~"))
    return moved if record_file(root, moved).exists() else text


def env_file_text(path: str) -> str | None:
    texts: dict[str, str] = json.loads(os.environ.get(ENV_FILES) or "{}")
    return texts.get(max(filter(path.endswith, texts), key=len, default=""))
