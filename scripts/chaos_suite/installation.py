"""A fixed copy of containerrun for the cases to run, so that an edit to the checkout disturbs none of them."""

import shutil
import subprocess
from pathlib import Path

from support import CHECKOUT
from support.paths import provide


class Installation:
    def __init__(self, folder: Path, revision: str | None = None, edits: tuple[tuple[str, str, str], ...] = ()) -> None:
        """Install the working tree or a git revision. Each edit is a file, a text in it, and what replaces that."""
        self.folder, self.bin = folder, folder / "bin"
        dependencies = provide("dependencies")
        # The system's Python, which every user can read and which starts faster than most.
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--clear", "--without-pip", folder], check=True)
        packages = next(folder.glob("lib/*/site-packages"))
        self.package = packages / "containerrun"
        (packages / "dependencies.pth").write_text(f"{dependencies / packages.relative_to(folder)}\n")
        if revision:
            archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", revision, "containerrun"])
            subprocess.run(["tar", "-xC", packages], input=archive, check=True)
        else:
            shutil.copytree(CHECKOUT / "containerrun", self.package)
        for name, old, new in edits:
            text = (self.package / name).read_text()
            assert old in text, f"containerrun/{name} no longer has the text that a broken build replaces: {old}"
            (self.package / name).write_text(text.replace(old, new))
        subprocess.run([self.bin / "python3", "-m", "compileall", "-qq", self.package], check=True)
        command = self.bin / "containerrun"
        command.write_text((dependencies / "bin/containerrun").read_text().replace(str(dependencies), str(folder)))
        command.chmod(0o755)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder)
