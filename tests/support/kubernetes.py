"""The Kubernetes cluster of scripts/testbed/kbed, as tests drive it."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from support.paths import TESTBED
from support.waiting import wait_until

PYTHON_IMAGE = f"python:3.{sys.version_info.minor}-slim"


class Cluster:
    """One for all workers, which take turns. One that was up already is left up."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._turn: int | None = None
        self._was_up = False

    def kbed(self, *words: str | Path) -> str:
        env = {**os.environ, "KBED_DIR": str(self.folder)}
        done = subprocess.run([TESTBED.with_name("kbed"), *words], env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"kbed {words}: {done.stdout}{done.stderr}"
        return done.stdout

    def start(self) -> None:
        if self._turn is not None:
            return
        self._turn = os.open(f"{self.folder}.lock", os.O_CREAT | os.O_RDWR)
        fcntl.flock(self._turn, fcntl.LOCK_EX)
        self._was_up = self.folder.exists()
        if not self._was_up:
            self.kbed("up")
        self.kbed("load", "python", f"docker.io/library/{PYTHON_IMAGE}")

    def stop(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            try:
                if not self._was_up:
                    self.kbed("down")
            finally:
                os.close(turn)


class Namespace:
    """One test's part of the cluster. It enforces the `restricted` Pod Security level, and has the claim `shared`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.name = cluster, f"test-{os.urandom(4).hex()}"
        self.volume = cluster.folder / "volumes" / self.name
        self.table = {"namespace": self.name, "volume": "shared"}
        self._undo: list[tuple[str, ...]] = []
        cluster.kbed("namespace", self.name)
        self.enforce("restricted")

    def kubectl(self, *words: str) -> str:
        """Run kubectl here, as the administrator."""
        return self.cluster.kbed("kubectl", "--namespace", self.name, *words)

    def image(self, name: str, tag: str = "") -> str:
        """Load `busybox` or `gcc` on both nodes, and return its name, or `tag`, which is like user/name:version."""
        tag = tag or f"testbed/{name}:1"
        self.cluster.kbed("load", name, f"docker.io/{tag}")
        return tag

    def enforce(self, level: str) -> None:
        self.kubectl("label", "--overwrite", "namespace", self.name, f"pod-security.kubernetes.io/enforce={level}")

    def pods(self, selector: str = "batch.kubernetes.io/job-completion-index") -> list[dict[str, Any]]:
        """List pods, by default those of runs."""
        return json.loads(self.kubectl("get", "pods", "--selector", selector, "--output", "json"))["items"]

    def objects(self) -> list[str]:
        return self.kubectl("get", "jobs,pods,services,secrets,configmaps", "--output", "name").split()

    def assert_nothing_left(self) -> None:
        __tracebackhide__ = True
        assert [name for name in self.objects() if name != "configmap/kube-root-ca.crt"] == []

    def drain(self, node: str) -> None:
        self._undo.append(("kubectl", "uncordon", node))
        self.kubectl("drain", node, "--force", "--delete-emptydir-data", "--timeout=90s")

    def cut(self, node: str) -> None:
        self._undo.append(("reconnect", node))
        self.cluster.kbed("cut", node)

    def close(self) -> None:
        while self._undo:
            self.cluster.kbed(*self._undo.pop())
        self.kubectl("delete", "jobs", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        wait_until(lambda: not self.kubectl("get", "pods", "--output", "name"), "the test's pods to go")
