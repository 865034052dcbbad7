"""Installs this release in the user's cache on another host, which needs Python and no internet."""

import hashlib
import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from shlex import join
from typing import NamedTuple

from containerrun.errors import Error, Unreachable
from containerrun.machines.transport import Connection
from containerrun.record import release

_INSTALLER = Path(__file__).with_name("installer.py")
# Ours comes first: its packages can be copied, so nothing has to be downloaded.
_NAMES = (f"python3.{sys.version_info.minor}", "python3", "python", *(f"python3.{n}" for n in range(15, 9, -1)))
# Where users without root keep a Python, which only their interactive shells may have on the PATH.
_PLACES = (
    "~/.local/bin/python3 ~/.local/bin/python3.?? ~/*conda*/bin/python3 ~/*forge*/bin/python3 "
    "~/micromamba/bin/python3 ~/.local/share/uv/python/*/bin/python3 ~/.pyenv/versions/*/bin/python3"
)


class HostPython(NamedTuple):
    """The Python that was found on a host."""

    python: str
    version: str
    abiflags: str
    system: str
    machine: str
    glibc: str
    """Empty with another C library, such as Alpine's musl."""
    folder: str
    """Where this release is, or will be."""
    parts: list[str]
    """What is installed: "" for containerrun itself, and the names of extras."""


@cache
def own_files() -> dict[str, bytes]:
    """Read this package's files, by their names in a folder of packages."""
    top = Path(__file__).parent.parent
    files = (path for path in release.files_of(top) if "__pycache__" not in path.parts)
    return {path.relative_to(top.parent).as_posix(): path.read_bytes() for path in files}


def _release_name() -> str:
    """Name this release by its contents, since an edit leaves the version as it is."""
    digest = hashlib.sha256()
    for name, content in own_files().items():
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()[:16]


def _find_python(connection: Connection) -> HostPython:
    each = f'for python in {" ".join(_NAMES)} {_PLACES}; do python=$(command -v "$python") || continue'
    describe = join(["-I", "-c", _INSTALLER.read_text(), "describe", _release_name()])
    said = connection.sh(f"""
        {each}; "$python" {describe} 2>/dev/null && exit; done
        {each}; echo "$python ($("$python" -V 2>&1 | head -n 1))"; done; true""")
    lines = said.decode(errors="replace").splitlines()
    if not (lines and lines[-1].startswith("{")):
        found = f"It has only {', '.join(dict.fromkeys(lines))}." if lines else "It has no Python on its PATH."
        raise Error(
            f"{connection.name} needs CPython 3.10 or later, with zlib. {found} Put one on the PATH there, "
            "or link one as ~/.local/bin/python3. One from conda, uv or `module load` needs no root."
        )
    host = HostPython(**json.loads(lines[-1]))
    if host.system != "Linux":
        raise Error(f"{connection.name} runs {host.system}, and runs need Linux. Name another host.")
    return host


def ensure_installed(connection: Connection, say: Callable[[str], None], *, extras: tuple[str, ...] = ()) -> list[str]:
    """Install this release and these extras there, unless they are. Returns the words that stand for `python -m`."""
    host = _find_python(connection)
    for extra in (part for part in ("", *extras) if part not in host.parts):
        from containerrun.remote.packages import Packages  # slow to import, and needed once a release

        what = f"containerrun[{extra}]" if extra else "containerrun"
        say(f"installing {what} on {connection.name}, in {host.folder}")
        archive, modules = Packages(connection.name, host, say).archive(extra, {} if extra else own_files())
        words = [host.python, "-I", "-c", _INSTALLER.read_text(), "install", host.folder, extra, *modules]
        try:
            connection.sh(join(words), archive)
        except Unreachable:
            raise
        except Error as error:
            raise Error(
                f"cannot install {what} on {connection.name}, with {host.python}: {error}\n"
                "It needs a folder with room from which programs may run. To use another, set XDG_CACHE_HOME there."
            ) from None
    # With -I, neither the working directory nor the user's PYTHONPATH can stand in for one of our modules.
    return [f"{host.folder}/bin/python", "-I", "-m"]
