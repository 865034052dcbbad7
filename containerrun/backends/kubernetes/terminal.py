"""Runs the user's own command in a pod: a live run's for `exec`, and a new one for `shell` and `debug`."""

import json
import math
import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack

from containerrun.backends.base import Terminal
from containerrun.backends.kubernetes import cluster, helper_pod, manifest
from containerrun.backends.kubernetes.kubectl import Kubectl
from containerrun.config.schema import Stage
from containerrun.gpu.cards import Gpu, GpuRequest
from containerrun.machines.interactive import has_terminal, run_here
from containerrun.machines.local import LocalMachine
from containerrun.nodes.node import Node
from containerrun.nodes.runtimes.base import RUN_VARIABLE, Image, Runtime
from containerrun.nodes.runtimes.pod import PodRuntime
from containerrun.nodes.task import Task
from containerrun.plan.model import Plan
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.secrets.references import Secrets, revealed

# A shell's pod lasts while we hold a pipe in it open, so that it gives its cards back even if we are killed.
_PIPE = "/dev/shm/.containerrun-shell"
_LAST = f"mkfifo {_PIPE} && {{ {{ sleep 300; : <>{_PIPE}; }} & cat {_PIPE}; }}"
_HOLD = f"until [ -p {_PIPE} ]; do sleep 0.1; done; exec cat >{_PIPE}"


def _run_in(kubectl: Kubectl, pod: str, container: str, argv: list[str]) -> int:
    flags = ["--stdin", *["--tty"] * has_terminal(), f"--container={container}"]
    return run_here(kubectl.argv("exec", *flags, pod, "--", *argv), {})


class _ThroughKubectl(PodRuntime):
    def __init__(self, plan: Plan, kubectl: Kubectl, pod: str = "") -> None:
        super().__init__(plan, LocalMachine())
        self._kubectl, self._pod = kubectl, pod

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image:
        """Only the node that gets the pod can look for it."""
        return Image(stage.image, stage.image)

    def exec(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        """The container has the run's secrets already."""
        container = manifest.container_of(self.plan, self.plan.stage(task.stage))
        return _run_in(self._kubectl, self._pod, container, ["env", f"{RUN_VARIABLE}={self.plan.uid}", *argv])

    def shell(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        plan, kubectl, settings, values = self.plan, self._kubectl, manifest.settings_of(self.plan), secrets()
        name, stage = manifest.new_job_name(plan), plan.stage(task.stage)
        container = manifest.users_container(plan, stage, name, task.mounts, values, ["sh", "-c", _LAST])
        job = helper_pod.helper_job(settings, name, container, os.getuid(), os.getgid(), settings.queue)

        def make() -> None:
            owner = helper_pod.create(kubectl, settings, revealed(job))
            for secret in manifest.companions(plan, name, dict(values), owner)[1:]:
                kubectl.run("create", "-f", "-", stdin=json.dumps(secret))

        with ExitStack() as afterwards:
            afterwards.callback(helper_pod.delete, kubectl, name, wait=True)
            pod = helper_pod.await_pod(kubectl, name, make, math.inf)
            hold = kubectl.argv("exec", "--stdin", f"--container={container['name']}", pod, "--", "sh", "-c", _HOLD)
            null = subprocess.DEVNULL
            holder = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True)
            afterwards.enter_context(holder)
            afterwards.callback(holder.kill)
            return _run_in(kubectl, pod, container["name"], argv)


class _PodNode(Node):
    """Its files are read here, where the volume is mounted too."""

    def __init__(self, plan: Plan, rank: int, runtime: Runtime) -> None:
        super().__init__(plan, rank, runtime.machine)
        self._runtime = runtime

    @property
    def host_name(self) -> str:
        return "Kubernetes"

    def runtime(self, name: str) -> Runtime:
        return self._runtime

    def take_gpus(self, request: GpuRequest) -> None:
        """The cluster chooses them, and a container numbers its own from 0."""
        self.gpus = [Gpu(number, str(number), "", "") for number in range(manifest.gpu_count(self.plan))]


class PodTerminal(Terminal):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def shell_node(self) -> Node:
        return _PodNode(self._plan, 0, _ThroughKubectl(self._plan, cluster.kubectl_for(self._plan)))

    def exec(
        self, run: RunDir, history: History, task: Task, command: tuple[str, ...], enter: Callable[[Node], int]
    ) -> int:
        kubectl, pod = cluster.kubectl_for(self._plan, history), cluster.pod_name(run, history, task.node)
        return enter(_PodNode(self._plan, task.node, _ThroughKubectl(self._plan, kubectl, pod)))
