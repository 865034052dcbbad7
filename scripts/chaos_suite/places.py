"""The places of the test bed: one node, or two that a third machine reaches by ssh or Slurm."""

from pathlib import Path
from typing import Any

from support import Project

from chaos_suite.cases import place
from chaos_suite.trial import Trial

_MOSTLY_HOST = ("host", "host", "docker")
SEVERAL_NODES = ("ssh", "ssh-unshared", "slurm")
DIRECT = ("host", "docker", "ssh", "ssh-unshared")

place("host", 84)(Trial)
place("docker", 9, runtimes=("docker",))(Trial)


class _FromLogin(Trial):
    def make_project(self) -> Project:
        return Project(self.rig.root, self.bed.host("login"), self.bed)

    def leftovers(self, away: list[str] | None = None) -> list[str]:
        left = super().leftovers(away)
        return left if left or away else [f"process: {command}" for command in self.project.processes().values()]


@place("ssh", 2, nodes=2, runtimes=_MOSTLY_HOST)
class OverSsh(_FromLogin):
    def place_keys(self) -> dict[str, Any]:
        return super().place_keys() | {"hosts": [node.name for node in self.nodes]}


@place("ssh-unshared", 1.8, nodes=2, runtimes=_MOSTLY_HOST)
class Unshared(OverSsh):
    unshared = True

    def _private(self) -> set[Path]:
        return {self.project.dir, self.run_root.parent}

    def prepare(self) -> None:
        for node in self.nodes:
            for folder in self._private():
                self.bed.make_private(node.name, folder)
            for path in [path for path in self.guarded if path.is_relative_to(self.project.dir)]:
                self.guard(node.path(path))

    def folders(self) -> list[Path]:
        return [*super().folders(), *(node.path(folder) for node in self.nodes for folder in self._private())]


@place("slurm", 2.2, nodes=2, runtimes=_MOSTLY_HOST)
class UnderSlurm(_FromLogin):
    def place_keys(self) -> dict[str, Any]:
        # A requeue waits for the job's credential to expire, which takes a minute here.
        return super().place_keys() | {"nodes": len(self.nodes), "slurm": {"requeue": False}}

    def folders(self) -> list[Path]:
        return [*super().folders(), *self.bed.folder.glob("*/spool/slurm*")]

    def leftovers(self, away: list[str] | None = None) -> list[str]:
        left = super().leftovers(away)
        return left if left or away else [f"Slurm job {job}" for job in self.jobs()]

    def jobs(self) -> list[str]:
        return self.project.host.output("squeue", "-ho", "%i").split()
