"""The command that installs one of our extras."""

import json
import os
import shlex
import sys
from contextlib import suppress


def how_to_install(extra: str) -> str:
    """From where this copy came. Never by name alone: on PyPI that would be a stranger's package."""
    from importlib import metadata
    from urllib.parse import unquote, urlsplit

    pip = [sys.executable, "-m", "pip", "install"]
    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("containerrun").read_text("direct_url.json") or "")
        if vcs := origin.get("vcs_info"):
            return shlex.join([*pip, f"containerrun[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"])
        if (url := urlsplit(origin["url"])).scheme == "file" and os.path.exists(path := unquote(url.path)):
            editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
            return shlex.join([*pip, *editable, f"{path}[{extra}]"])
    return shlex.join([*pip, f".[{extra}]"]) + "  # in a clone of containerrun"
