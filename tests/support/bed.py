"""The test bed, as tests drive it: hosts, images, faults, and putting it all back."""

import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import docker

from support.gpus import Gpu, Gpus
from support.host import Host
from support.paths import CHECKOUT, TESTBED, provide
from support.waiting import wait_until

REGISTRY = "127.0.0.1:5000"


class Bed:
    nodes = ("node1", "node2")

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._harmed = False
        self._bare: set[str] = set()
        self._private: list[tuple[str, Path]] = []
        self._gpus: dict[str, list[Gpu]] = {}
        self._engines: dict[str, docker.DockerClient] = {}

    def testbed(self, *words: str | Path) -> None:
        done = subprocess.run(
            [TESTBED, *words], env={**os.environ, "TESTBED_DIR": str(self.folder)}, capture_output=True, text=True
        )
        assert done.returncode == 0, f"testbed {words[0]}: {done.stdout}{done.stderr}"

    def host(self, name: str, user: str = "root") -> Host:
        return Host(name, user, self.folder / name)

    def is_on(self, name: str) -> bool:
        try:
            return self.host(name).path("/etc/hosts").exists()
        except FileNotFoundError:
            return False

    def docker_url(self, node: str) -> str:
        """A DOCKER_HOST that works from anywhere, even while the node is cut off."""
        return f"unix://{self.folder}/{node}/docker.sock"

    def docker(self, node: str = "node1") -> docker.DockerClient:
        if node not in self._engines:
            self._engines[node] = docker.DockerClient(self.docker_url(node), timeout=120)
        return self._engines[node]

    def gpus(self, node: str = "node1") -> Gpus:
        gpus = Gpus(self.host(node))
        self._gpus.setdefault(node, gpus.all())
        return gpus

    # Things to run

    def image(self, name: str, tag: str | None = None) -> str:
        """Load `busybox`, `gcc` or `python` on every node and return its name, or `tag`, a second name for it."""
        self.testbed("load", name)
        if tag:
            for node in self.nodes:
                self.docker(node).images.get(f"testbed/{name}").tag(tag)
        return tag or f"testbed/{name}"

    def publish(self, node: str, name: str, repository: str) -> str:
        """Push an image to a registry on that node's loopback; return a name that the node must pull."""
        self.testbed("registry", node)
        reference = f"{REGISTRY}/{repository}"
        self.host(node).output("docker", "tag", self.image(name), reference)
        self.host(node).output("docker", "push", reference)
        self.host(node).output("docker", "rmi", reference)
        return reference

    def apptainer(self) -> Path:
        """Install Apptainer on the nodes and return the gcc image as an image file."""
        self.testbed("load", "apptainer")
        return provide("sif")

    @property
    def torch(self) -> Path:
        """A virtual environment with torch and the trainers. Mounted at its own path, it works in the python image."""
        return provide("torch")

    @property
    def chromium(self) -> str:
        provide("browser")
        return shutil.which("chromium") or "chromium"

    @functools.cached_property
    def public_bin(self) -> Path:
        """This checkout, installed where alice and bob can read it: .venv and its Python may be in root's home."""
        venv, dependencies = self.folder / "venv", provide("dependencies")
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--clear", "--without-pip", venv], check=True)
        packages = next(venv.glob("lib/*/site-packages"))
        (packages / "dependencies.pth").write_text(f"{dependencies / packages.relative_to(venv)}\n")
        shutil.copytree(CHECKOUT / "containerrun", packages / "containerrun")
        command = venv / "bin/containerrun"
        command.write_text((dependencies / "bin/containerrun").read_text().replace(str(dependencies), str(venv)))
        command.chmod(0o755)
        subprocess.run(["chmod", "-R", "a+rX", venv], check=True)
        return venv / "bin"

    @contextmanager
    def slurm_settings(self, **settings: object) -> Iterator[None]:
        """Have the controller use these lines of slurm.conf for a while."""
        login = self.host("login")
        file = login.path("/etc/slurm/slurm.conf")
        before = file.read_text()
        try:
            file.write_text(before + "".join(f"{name}={value}\n" for name, value in settings.items()))
            login.output("scontrol", "reconfigure")
            yield
        finally:
            file.write_text(before)
            login.output("scontrol", "reconfigure")

    # Faults

    def _harm(self, *words: str) -> None:
        self._harmed = True
        self.testbed(*words)

    @contextmanager
    def controller_down(self) -> Iterator[None]:
        login = self.host("login")
        pid = int(login.output("cat", "/run/slurmctld.pid"))
        login.output("kill", str(pid))
        wait_until(lambda: not login.is_running(pid))
        try:
            yield
        finally:
            login.output("sh", "-c", "setsid -f flock -o /run/slurmctld.lock slurmctld -D </dev/null >/dev/null 2>&1")
            wait_until(lambda: "is UP" in login.output("sh", "-c", "scontrol ping || true"))

    def cut(self, host: str) -> None:
        self._harm("cut", host)

    def reconnect(self, host: str) -> None:
        self.testbed("reconnect", host)

    def power_off(self, node: str) -> None:
        self._harm("power-off", node)

    def power_on(self, node: str) -> None:
        self.testbed("power-on", node)

    def kill_docker(self, node: str) -> None:
        self._harm("kill-docker", node)

    def start_docker(self, node: str) -> None:
        self.testbed("start-docker", node)

    def remove_toolkit(self, node: str) -> None:
        """Restart dockerd without the NVIDIA Container Toolkit."""
        self.kill_docker(node)
        self._bare.add(node)
        self.testbed("start-docker", node, "bare")

    def make_private(self, host: str, folder: Path) -> Path:
        """Give a host its own copy of a folder, as it is now, and return the test's way into that copy."""
        self.testbed("private", host, folder)
        self._private.append((host, folder))
        return self.host(host).path(folder)

    # Putting it back

    def heal(self) -> None:
        """Undo the faults, so that every node can be reached."""
        while self._bare:
            self.testbed("kill-docker", self._bare.pop())
        if self._harmed:
            self.testbed("up")
            self._harmed = False

    def restore(self) -> None:
        """Leave nothing of one test for the next, apart from images."""
        self.heal()
        for crontab in self.folder.glob("*/spool/cron/crontabs/*"):
            self.host(crontab.parents[3].name).run("crontab", "-r", "-u", crontab.name)
        login = self.host("login")
        if jobs := login.output("squeue", "-ho", "%i").split():
            login.run("scancel", *jobs)
            wait_until(lambda: not login.output("squeue", "-h"), "Slurm's queue to empty")
            self.testbed("up")  # a job that would not die drains its node
        for node in self.nodes:
            if containers := [found["Id"] for found in self.docker(node).api.containers(all=True)]:
                self.host(node).run("docker", "rm", "-f", *containers)
        while self._private:
            self.testbed("share", *self._private.pop())
        while self._gpus:
            node, gpus = self._gpus.popitem()
            Gpus(self.host(node)).write(gpus)

    def close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()
