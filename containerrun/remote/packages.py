"""Gathers the packages that containerrun needs on a host: copies of ours where they fit, and otherwise wheels."""

import io
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from containerrun.errors import Error
from containerrun.remote.install import HostPython

# What must load on the host before an installation counts, for containerrun itself and for each extra.
_MODULES = {
    "": ["containerrun.cli.commands.up", "docker", "pynvml", "rich.live"],
    "report": ["jinja2", "matplotlib.backends.backend_agg"],
    "notify": ["apprise"],
    "search": ["optuna"],
}
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def _platforms(host: HostPython) -> list[str]:
    """List the platform tags of the wheels that load on the host, best first."""
    names = [] if host.glibc else ["musllinux_1_2", "musllinux_1_1"]
    for minor in range(int(host.glibc.split(".")[1]), 4, -1) if host.glibc else ():
        names += filter(None, [f"manylinux_2_{minor}", _OLD_NAMES.get(minor)])
    return [f"{name}_{host.machine}" for name in (*names, "linux")]


def _pip() -> list[str] | None:
    """Find a pip. An installation by uv or pipx may have none of its own, and any will do for a download."""
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if found := shutil.which("pip3") or shutil.which("pip"):
        return [found]
    spec = find_spec("ensurepip")
    bundled = Path(spec.origin).parent.glob("_bundled/pip-*.whl") if spec and spec.origin else ()
    return next(([sys.executable, f"{wheel}/pip"] for wheel in bundled), None)


class Packages:
    """Chooses packages for one host. pip cannot: it would judge their conditions by this machine's Python."""

    def __init__(self, name: str, host: HostPython, say: Callable[[str], None]) -> None:
        self._name, self._host, self._say = name, host, say
        major, minor = map(int, host.version.split(".")[:2])
        self._abi, platforms = f"cp{major}{minor}{host.abiflags}", _platforms(host)
        self._tags = {
            *tags.cpython_tags((major, minor), [self._abi], platforms),
            *tags.compatible_tags((major, minor), f"cp{major}{minor}", platforms),
        }
        self._markers = {
            **dict.fromkeys(("python_full_version", "implementation_version"), host.version),
            "python_version": f"{major}.{minor}",
            "platform_machine": host.machine,
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
        }

    def _required(self, package: metadata.Distribution, extras: set[str]) -> Iterator[Requirement]:
        for wanted in map(Requirement, package.requires or ()):
            if not wanted.marker or any(wanted.marker.evaluate(self._markers | {"extra": e}) for e in {"", *extras}):
                yield wanted

    def _fits(self, package: metadata.Distribution) -> bool:
        """Whether a copy of our own installation of it works on the host."""
        lines = (package.read_text("WHEEL") or "").splitlines()
        built_for = {tag for line in lines if line.startswith("Tag:") for tag in tags.parse_tag(line[4:].strip())}
        pythons = SpecifierSet("".join(package.metadata.get_all("Requires-Python") or ()))
        # A system's package may not list its files, and an editable one lists only a pointer to them.
        is_editable = '"editable":true' in (package.read_text("direct_url.json") or "").replace(" ", "")
        is_listed = package.read_text("RECORD") and not is_editable
        return bool(is_listed and built_for & self._tags and self._host.version in pythons)

    def _download(self, choices: list[str], folder: Path) -> metadata.Distribution:
        """Unpack in `folder` a wheel of the first of these requirements that has one, by the user's pip settings."""
        host = self._host
        where = f"Python {host.version} on {host.machine} Linux"
        self._say(f"downloading {choices[-1]} for {where}")
        words = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--no-input", f"--dest={folder}"]
        words += [f"--python-version={host.version}", "--implementation=cp", f"--abi={self._abi}"]
        words += [f"--platform={name}" for name in _platforms(host)]
        problem = f"there is no pip here. Install it, as with `{sys.executable} -m ensurepip`"
        for choice in choices if (pip := _pip()) else ():
            argv = [*(pip or ()), *words, "--disable-pip-version-check", "--retries=1", choice]
            done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", cwd="/")
            for wheel in () if done.returncode else folder.glob("*.whl"):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(folder)
                return metadata.Distribution.at(next(folder.glob("*.dist-info")))
            problem = "pip says: " + done.stderr.strip().rpartition("\n")[2]
        raise Error(
            f"{self._name} needs {choices[-1]} for {where}, which this machine does not have and cannot download "
            f"({problem}). Let pip reach its index once, or name a folder with that wheel in PIP_FIND_LINKS."
        )

    def _get(self, wanted: Requirement, folder: Path) -> metadata.Distribution:
        choices = [f"{wanted.name}{wanted.specifier}"]
        with suppress(metadata.PackageNotFoundError):
            ours = metadata.distribution(wanted.name)
            if wanted.specifier.contains(ours.version, prereleases=True):
                if self._fits(ours):
                    return ours
                choices.insert(0, f"{wanted.name}=={ours.version}")
        return self._download(choices, folder)

    def archive(self, extra: str, files: dict[str, bytes]) -> tuple[bytes, list[str]]:
        """Zip `files` with all that containerrun, or its extra, depends on. Also returns the modules to try."""
        ours, files = metadata.distribution("containerrun"), dict(files)
        always = list(self._required(ours, set()))
        wanted = [one for one in self._required(ours, {extra}) if one not in always] if extra else always
        if not extra:
            files[f"containerrun-{ours.version}.dist-info/METADATA"] = (ours.read_text("METADATA") or "").encode()
            # Python passes over the folders that do not exist, so an extra counts from the moment that it is there.
            folders = (f"../../../extras/{name}\n" for name in ours.metadata.get_all("Provides-Extra") or ())
            files["extras.pth"] = "".join(folders).encode()
        with tempfile.TemporaryDirectory() as downloads:
            seen = set()
            for one in wanted:  # which grows as we go
                if (name := canonicalize_name(one.name)) not in seen:
                    seen.add(name)
                    package = self._get(one, Path(downloads, name))
                    wanted += self._required(package, one.extras)
                    for file in package.files or ():
                        if not ({"..", "__pycache__"} & {*file.parts}) and Path(file.locate()).is_file():
                            files[file.as_posix()] = file.read_binary()
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
            for file_name, content in files.items():
                archive.writestr(file_name, content)
        return buffer.getvalue(), _MODULES.get(extra, [])
