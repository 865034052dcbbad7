"""Installing this release on a host. Here the host is a shell of this machine, with a home and a PATH of its own."""

import os
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from containerrun.errors import Error
from containerrun.machines.transport import Connection, Transport
from containerrun.record import release
from containerrun.remote.install import ensure_installed


class BareHost(Transport):
    address = name = "box"

    def __init__(self, home, python=None):
        self.home, self.bin = home, home / "bin"
        self.bin.mkdir(parents=True)
        for name, program in {"head": shutil.which("head"), "cat": shutil.which("cat"), "python3": python}.items():
            if program:
                (self.bin / name).symlink_to(program)

    def argv(self):
        return ["env", "-i", f"HOME={self.home}", f"PATH={self.bin}", "/bin/sh"]

    def install(self, *extras):
        said = []
        with Connection(self) as connection:
            return ensure_installed(connection, said.append, extras=extras), said

    def installed(self):
        return os.listdir(self.home / ".cache/containerrun/installed")


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """This machine's msgspec looks like a Mac's, and pip finds nothing but what is in the returned folder."""
    real, mac = metadata.distribution("msgspec"), tmp_path / "mac"
    (info := mac / f"msgspec-{real.version}.dist-info").mkdir(parents=True)
    for name in ("METADATA", "RECORD"):
        (info / name).write_text(real.read_text(name))
    (info / "WHEEL").write_text("Tag: cp311-cp311-macosx_11_0_arm64\n")
    monkeypatch.syspath_prepend(mac)
    (folder := tmp_path / "wheels").mkdir()
    for name, value in {"NO_INDEX": "1", "FIND_LINKS": str(folder), "CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    tag = real.read_text("WHEEL").partition("Tag: ")[2].split()[0]
    with zipfile.ZipFile(folder / f"msgspec-{real.version}-{tag}.whl", "w") as wheel:
        for file in (file for file in real.files if file.suffix != ".pyc"):
            wheel.write(file.locate(), file)
    return folder


@pytest.mark.cluster
def test_two_first_uses_at_once_from_another_kind_of_machine(tmp_path, wheels):
    host = BareHost(tmp_path / "it's a home", release.python())
    with ThreadPoolExecutor() as pool:
        (python, said), (other, _) = pool.map(lambda _: host.install(), range(2))
    assert python == other and len(host.installed()) == 1 and "downloading msgspec" in said[-1]
    assert host.install() == (python, [])
    (tmp_path / "click.py").write_text("raise SystemExit('the wrong click')")
    env = {"PYTHONPATH": str(tmp_path)}
    assert b"version" in subprocess.check_output([*python, "containerrun", "--version"], cwd=tmp_path, env=env)

    shutil.rmtree(wheels)
    with pytest.raises(Error, match=r"box needs msgspec.* for Python 3.*PIP_FIND_LINKS"):
        BareHost(tmp_path / "second", release.python()).install()


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(Error, match=r"box needs CPython 3\.10 or later.*no Python on its PATH"):
        BareHost(tmp_path / "bare").install()
