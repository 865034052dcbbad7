"""The `host` runtime: no container."""

from containerrun.nodes.runtimes.base import WrappingRuntime
from containerrun.nodes.task import Task


class HostRuntime(WrappingRuntime):
    def wrap(self, task: Task, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        return argv, env
