"""One job's test bed, with a small tmpfs that all its hosts see."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from support import Bed
from support.gpus import Gpus

from chaos_suite.installation import Installation


class Rig(ExitStack):
    def __init__(self, folder: Path, installation: Installation) -> None:
        super().__init__()
        self.bed, self.installation = Bed(folder), installation
        self.root = folder.with_name(f"{folder.name}-work")
        self.disk = self.root / "disk"
        self.start_up_s: dict[str, float] = {}
        """By place: how long `up` last took to make its run directory."""
        self._images: dict[str, str] = {}

    def start(self) -> None:
        self.disk.mkdir(parents=True)
        self.callback(shutil.rmtree, self.root)
        # Before the hosts boot: they get a copy of the mounts as they are then.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "chaos", self.disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        self.callback(self.bed.testbed, "down")
        self.callback(self.bed.close)
        self.bed.testbed("up")
        # OpenSSH's default key exchange is two thirds of a connection's cost.
        (self.bed.folder / "home/.ssh/config").write_text("KexAlgorithms curve25519-sha256\n")

    def image(self, name: str) -> str:
        if name not in self._images:
            self._images[name] = self.bed.image(name)
        return self._images[name]

    def mend_cards(self) -> None:
        """As a reboot would. `testbed up` does this too, among much else."""
        for node in self.bed.nodes:
            for state in self.bed.host(node).path("/etc/testbed-gpu-state").iterdir():
                state.unlink()
            for gpu in Gpus(self.bed.host(node)).all():
                for note in Path("/tmp/containerrun-gpus/faults").glob(f"{gpu.uuid}*"):
                    note.unlink()

    def clear(self, *, only_files: bool = False) -> None:
        if not only_files:
            self.bed.restore()
            self.mend_cards()
        for path in (*self.disk.iterdir(), *self.root.iterdir()):
            if path.is_file():
                path.unlink()
            elif path != self.disk:
                shutil.rmtree(path)
