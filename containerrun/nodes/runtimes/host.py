"""Runs tasks on the host, with no container."""

import os

from containerrun.nodes.runtimes.base import WrappingRuntime
from containerrun.nodes.task import Task
from containerrun.nodes.task_files import carry_functions


class HostRuntime(WrappingRuntime):
    shell_defaults = ("cr_inherited_path=$PATH",)  # python.sh tells by it whether `env` names another Python

    def wrap(self, task: Task, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        return argv, env if self.machine.host else env | carry_functions(os.environ)
