"""File systems as sites have them, mounted on the hosts of the test bed."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.bed import Bed
from support.paths import SYSTEM_PATH
from support.waiting import wait_until

HOSTS = ("login", "node1", "node2")


def _output(*argv: str | Path) -> str:
    return subprocess.check_output(argv, env={"PATH": SYSTEM_PATH}, text=True, stderr=subprocess.STDOUT).strip()


@contextmanager
def whole_seconds(bed: Bed, folder: Path) -> Iterator[Path]:
    """ext4 with small inodes keeps whole seconds, as Lustre does."""
    image, mount = folder / "image", folder / "mount"
    mount.mkdir(parents=True)
    _output("mkfs.ext4", "-q", "-I", "128", image, "32M")
    with ExitStack() as undo:
        device = _output("losetup", "--find", "--show", image)
        undo.callback(_output, "losetup", "--detach", device)
        for host in map(bed.host, HOSTS):
            host.output("mount", device, mount)
            undo.callback(host.run, "umount", "--lazy", mount)
        yield mount


class FileServer:
    """Stands in for NFS. Each host mounts `export` through its own bindfs, and remembers missing names for an hour."""

    def __init__(self, bed: Bed, folder: Path, cache_seconds: int = 3600) -> None:
        self._cache_seconds = cache_seconds
        self._bed, self.export, self.mount = bed, folder / "export", folder / "mount"
        self._daemons = {}

    def __enter__(self) -> "FileServer":
        for folder in (self.export, self.mount):
            folder.mkdir(parents=True)
        options = f"attr_timeout=0,entry_timeout=0,negative_timeout={self._cache_seconds}"
        for host in map(self._bed.host, HOSTS):
            self._daemons[host] = host.start("bindfs", "-f", "--multithreaded", "-o", options, self.export, self.mount)
            wait_until(lambda host=host: str(self.mount) in host.output("cat", "/proc/mounts"), "bindfs")
        return self

    def __exit__(self, *_: object) -> None:
        for host, daemon in self._daemons.items():
            host.run("umount", "--lazy", self.mount)
            daemon.kill()

    @contextmanager
    def paused(self) -> Iterator[None]:
        for daemon in self._daemons.values():
            daemon.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for daemon in self._daemons.values():
                daemon.signal(signal.SIGCONT)
