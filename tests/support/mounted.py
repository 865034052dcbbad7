"""A project on a machine that mounts the cluster's volume."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from support import Host, Project
from support.kubernetes import Namespace


@contextmanager
def mounted_project(kube: Namespace) -> Iterator[Project]:
    kube.enforce("privileged")  # its pods run as this user, who is root
    with closing(Project(kube.volume / "project", Host())) as project:
        (project.bin / "kubectl").symlink_to(kube.cluster.folder / "bin/kubectl")
        project.env["KUBECONFIG"] = str(kube.cluster.folder / "alice.conf")
        table = kube.table | {"mount": str(kube.volume)}
        project.defaults = {"image": kube.image("busybox"), "nodes": 2, "ranks_per_node": 1, "kubernetes": table}
        yield project
