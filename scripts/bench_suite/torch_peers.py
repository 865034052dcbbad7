"""The real trainer under torchrun and NVIDIA's ft_launcher."""

import itertools
import re
import subprocess
from pathlib import Path

from support import Project, Running, wait_until
from support.paths import TESTBED, provide

from bench_suite.training import NODE, Blame, Fault, Stamp, Training

# Later releases have wheels only for glibc 2.39, and Debian 12 has 2.36.
_FT_PACKAGES = ["nvidia-resiliency-ext==0.4.1", "defusedxml==0.7.1", "nvidia-ml-py"]
_PORTS = itertools.count(24000)
_FAILED, _UNHEALTHY = r"failed \(exitcode: -?\d+\) local_rank", "has an unhealthy GPU"


class Torchrun(Training):
    """An agent on the first two of `hosts`. A third starts the moment that a node is lost, as by a perfect scheduler.

    It does not wait in the rendezvous: in torch 2.13 one that does can make the others restart without end.
    """

    program = ("torchrun",)

    def __init__(self, project: Project, hosts: list[str], timeout: float) -> None:
        super().__init__(project)
        self.hosts, self._timeout = hosts, timeout
        self.variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or gloo meets the last start's addresses
        self._agents: dict[str, Running] = {}
        self._blamed: dict[Running, int] = {}
        self._port = 0

    def _start(self, host: str) -> None:
        meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={self.hosts[0]}:{self._port}", "--rdzv-id=b"]
        trainer = ["train.py", "--out", self.folder, "--timeout", self._timeout]
        argv = [*self.program, *meeting, "--max-restarts=1000", *trainer]
        self._agents[host] = self.project.spawn(*argv, env=self.variables, on=host)

    def launch(self) -> None:
        self._port, self._agents = next(_PORTS), {}
        for host in self.hosts[:2]:
            self._start(host)

    def strike(self, fault: Fault, victim: Stamp) -> None:
        super().strike(fault, victim)
        if fault.kind == NODE:
            for host in set(self.hosts) - set(self._agents):
                self._start(host)

    def has_ended(self) -> bool:
        return self._agents[self.hosts[0]].done

    def output(self) -> str:
        return "\n".join(f"-- {host}\n{agent.stderr[-2500:]}" for host, agent in self._agents.items())

    def blame(self, hosts: list[str]) -> Blame:
        """By the launcher's own lines: the workers that it says have failed, unless it names an unhealthy node."""
        said = {}
        for host, agent in self._agents.items():
            text = agent.stderr
            said[host], self._blamed[agent] = text[self._blamed.get(agent, 0) :], len(text)
        named = [{rank for rank, host in enumerate(hosts) if re.search(p, said[host])} for p in (_UNHEALTHY, _FAILED)]
        return Blame(named[0] or named[1])


class FtLauncher(Torchrun):
    """Its heartbeats need calls in the trainer, so it has none. Its check of the cards needs none."""

    has_spare = True

    def __init__(self, project: Project, hosts: list[str], timeout: float) -> None:
        super().__init__(project, hosts, timeout)
        folder = project.root / "ft"
        _install_ft_launcher(folder)
        self.variables |= {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
        # The simulated nodes have no InfiniBand to watch.
        self.program = (str(folder / "bin/ft_launcher"), "--ft-enable-nic-monitor=false")

    def refill(self) -> None:
        for host in self.hosts[1:]:
            if host not in self._agents or self._agents[host].done:
                self._start(host)
                tables = [self.project.bed.host(host).path(f"/proc/1/net/{name}") for name in ("tcp", "tcp6")]
                connected = f":{self._port:04X} 01 "
                wait_until(lambda: any(connected in table.read_text() for table in tables), self.output)  # noqa: B023


def _install_ft_launcher(folder: Path) -> None:
    """With a copy of the simulated NVML that claims driver 570, below which it checks no cards."""
    pip = [provide("torch") / "bin/pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([*pip, "--target", folder, *_FT_PACKAGES], check=True, capture_output=True)
    source, changes = re.subn(r'"550\.[\d.]+"', '"570.86.15"', TESTBED.with_name("nvml.c").read_text())
    assert changes, "nvml.c has another driver version now"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-o", folder / "libnvidia-ml.so.1", "-"]
    subprocess.run(compiler, input=source, text=True, check=True)
