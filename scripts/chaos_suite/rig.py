"""One job's test bed, with a small tmpfs that all its hosts see."""

import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from support import Bed

from chaos_suite import victims


class Rig(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.bed = Bed(folder)
        self.root = folder.with_name(f"{folder.name}-work")
        self.disk = self.root / "disk"
        self.image = ""
        self.start_up_s: dict[str, float] = {}
        """By place: how long `up` last took to make its run directory."""

    def start(self) -> None:
        self.disk.mkdir(parents=True)
        self.callback(shutil.rmtree, self.root)
        # Before the hosts boot: they get a copy of the mounts as they are then.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "chaos", self.disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", self.disk], check=True)
        self.callback(self.bed.testbed, "down")
        self.callback(self.bed.close)
        self.bed.testbed("up")
        self.image = self.bed.image("gcc")

    def clear(self) -> None:
        self.bed.restore()
        for process in (one for node in self.bed.nodes for one in victims.processes(self.bed.host(node))):
            if " ".join(process.argv) == victims.HALF_STARTED_CONTAINER:
                process.send(signal.SIGKILL)
        for path in (*self.disk.iterdir(), *self.root.iterdir()):
            if path.is_file():
                path.unlink()
            elif path != self.disk:
                shutil.rmtree(path)
