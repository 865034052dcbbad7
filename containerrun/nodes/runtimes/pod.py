"""Stands for the container that a cluster has made already: its backend starts the tasks there."""

from containerrun.nodes.runtimes.base import WrappingRuntime
from containerrun.nodes.task import Task


class PodRuntime(WrappingRuntime):
    shell_defaults = ('[ -w "${HOME-}" ] && [ "$HOME" != / ] || export HOME=/tmp',)

    def wrap(self, task: Task, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        return argv, env
