"""Fixtures for the tests on Kubernetes. The cluster is up from the first of them in a row to the last."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
from support import Host, Project
from support.kubernetes import PYTHON_IMAGE, Cluster, Namespace

_RUN = os.environ.get("PYTEST_XDIST_TESTRUNUID") or os.getpid()
_CLUSTER = Cluster(Path(os.environ.get("KBED_DIR") or f"/tmp/kbed-{_RUN}").resolve())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem: pytest.Item | None):
    try:
        return (yield)
    finally:
        if not (nextitem and "kube" in nextitem.fixturenames):
            _CLUSTER.stop()  # even an idle one takes CPU from the other tests


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    yield _CLUSTER
    _CLUSTER.stop()


@pytest.fixture
def kube(cluster: Cluster) -> Iterator[Namespace]:
    cluster.start()
    with closing(Namespace(cluster)) as namespace:
        yield namespace


@pytest.fixture
def project(kube: Namespace, tmp_path: Path) -> Iterator[Project]:
    """A project on a machine that has kubectl, as the ordinary user alice, and does not mount the volume."""
    with closing(Project(tmp_path, Host())) as project:
        (project.bin / "kubectl").symlink_to(kube.cluster.folder / "bin/kubectl")
        project.env["KUBECONFIG"] = str(kube.cluster.folder / "alice.conf")
        project.defaults = {"image": PYTHON_IMAGE, "kubernetes": kube.table}
        yield project
