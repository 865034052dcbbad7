"""Importing docker-py without the optional libraries that it would load and that we never use."""

import sys
import warnings

# ssh:// goes through the ssh command, and an engine answers in UTF-8.
_UNUSED = ("paramiko", "chardet", "charset_normalizer")


def import_docker_py() -> None:
    if "docker" in sys.modules:
        return
    warnings.filterwarnings("ignore", "Unable to find acceptable character detection")
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        import docker  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]
