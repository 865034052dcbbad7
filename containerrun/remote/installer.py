"""Installs containerrun on the host. It is sent there as text, and uses nothing but Python's standard library.

The result is a virtual environment, made by hand because many hosts have neither pip nor venv.
"""

import hashlib
import json
import os
import sys
import zlib  # noqa: F401 (a Python that was built without it cannot unpack what we send)

_ABANDONED_SECONDS = 86400
_LAUNCHER = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/python" -I -m containerrun "$@"\n'


def _interpreter() -> str:
    """Find the interpreter itself, which outlasts any virtual environment that it was started from."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _is_whole(folder: str) -> bool:
    return all(os.path.exists(os.path.join(folder, name)) for name in ("pyvenv.cfg", "bin/python"))


def describe(release: str) -> None:
    """Print what decides which wheels fit here, where the release belongs, and which of its parts are there."""
    try:
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (ValueError, OSError):
        glibc = ""
    system, version = os.uname(), ".".join(map(str, sys.version_info[:3]))
    facts = {"version": version, "abiflags": sys.abiflags, "system": system.sysname, "machine": system.machine}
    # Hosts that share a home may have different Pythons or processors.
    kind = hashlib.sha256(ascii((_interpreter(), sys.version_info[:2], system.machine, glibc)).encode()).hexdigest()
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = cache if os.path.isabs(cache) else os.path.expanduser("~/.cache")
    folder = os.path.join(cache, "containerrun", "installed", f"{release}-{kind[:8]}")
    parts = ["", *os.listdir(os.path.join(folder, "extras"))] if _is_whole(folder) else []
    print(json.dumps({**facts, "glibc": glibc, "python": _interpreter(), "folder": folder, "parts": parts}))


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def _make_environment(folder: str) -> str:
    """Make an empty virtual environment that can be moved, and return its folder for packages."""
    major, minor = sys.version_info[:2]
    packages = os.path.join(folder, "lib", f"python{major}.{minor}{'t' * ('t' in sys.abiflags)}", "site-packages")
    for name in (packages, "bin", "extras"):
        os.makedirs(os.path.join(folder, name))
    os.symlink(_interpreter(), os.path.join(folder, "bin/python"))
    settings = f"home = {os.path.dirname(_interpreter())}\ninclude-system-site-packages = false\n"
    _write(os.path.join(folder, "pyvenv.cfg"), settings)
    _write(os.path.join(folder, "bin/containerrun"), _LAUNCHER)
    os.chmod(os.path.join(folder, "bin/containerrun"), 0o755)
    return packages


def install(folder: str, extra: str, *modules: str) -> None:
    """Unpack the zip on stdin as the release or as one of its extras, and check that these modules load.

    It appears by one rename, so a cut leaves nothing half made, and of two commands at once the first wins.
    """
    import io
    import shutil
    import subprocess
    import time
    import zipfile
    from contextlib import suppress

    archive, top = zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read())), os.path.dirname(folder)
    os.makedirs(top, exist_ok=True)
    for name in os.listdir(top):
        with suppress(OSError):
            if name.startswith(".partial-") and time.time() - os.stat(f"{top}/{name}").st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(f"{top}/{name}")
    partial = f"{top}/.partial-{os.urandom(8).hex()}"
    target = f"{folder}/extras/{extra}" if extra else folder
    try:
        archive.extractall(packages := partial if extra else _make_environment(partial))
        load = "import sys; sys.path.append(sys.argv[1]); [*map(__import__, sys.argv[2:])]"
        python = f"{folder if extra else partial}/bin/python"
        tried = subprocess.run([python, "-I", "-c", load, packages, *modules], capture_output=True, errors="replace")
        if tried.returncode:
            sys.exit(tried.stderr.strip().rpartition("\n")[2] or f"Python ended with code {tried.returncode}")
        if not extra and os.path.exists(folder) and not _is_whole(folder):  # something has cleaned the cache
            os.rename(folder, f"{partial}-damaged")
        try:
            os.rename(partial, target)
        except OSError:
            if not os.path.isdir(target):
                raise
    finally:
        for left in (partial, f"{partial}-damaged"):
            shutil.rmtree(left, ignore_errors=True)


if __name__ == "__main__":
    if sys.version_info < (3, 10) or sys.implementation.name != "cpython":
        sys.exit(1)
    try:
        describe(sys.argv[2]) if sys.argv[1] == "describe" else install(*sys.argv[2:])
    except OSError as error:
        sys.exit(f"{error.filename or sys.argv[2]}: {error.strerror}")
