"""Starts a pod that belongs to no run: the gateway, or that of `shell`. Its Job removes itself when it ends."""

import json
import sys
import time
from collections.abc import Callable

from msgspec.structs import replace

from containerrun.backends.kubernetes import manifest
from containerrun.backends.kubernetes.kubectl import Kubectl
from containerrun.backends.kubernetes.manifest import Object
from containerrun.config.schema import Kubernetes
from containerrun.errors import Error, Unreachable
from containerrun.log import passed_over
from containerrun.text import printable

_LABEL = "containerrun/helper"
_HOPELESS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerError")
_QUIET_SECONDS = 8
_MOST_TRIES = 4


def helper_job(settings: Kubernetes, name: str, container: Object, uid: int, gid: int, queue: str = "") -> Object:
    """Make a Job of one container. What the `pod` table says of other containers is left out."""
    pod = dict(settings.pod)
    if isinstance(listed := pod.get("containers"), list):
        pod["containers"] = [one for one in listed if isinstance(one, dict) and one.get("name") == container["name"]]
    if container["name"] == manifest.DRIVER:
        pod = {key: value for key, value in pod.items() if key not in ("initContainers", "resourceClaims")}
    more = {"terminationGracePeriodSeconds": 1, "volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}]}
    container = manifest.merged(container, {"volumeMounts": [{"name": "scratch", "mountPath": "/dev/shm"}]})
    spec = manifest.pod_spec(replace(settings, pod=pod), [container], uid, gid, more)
    labels = manifest.OURS | {_LABEL: name}
    template = {"metadata": {"labels": labels}, "spec": spec}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels | manifest.queue_label(queue)},
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 0, "template": template},
    }


def create(kubectl: Kubectl, settings: Kubernetes, job: Object) -> str:
    """Make the Job and return its uid. One whose pod is refused or has no claim would wait for ever, so ask first."""
    if not kubectl.run("get", f"persistentvolumeclaim/{settings.volume}", "--ignore-not-found", "--output=name"):
        raise Error(f"kubernetes.volume: the namespace has no claim {settings.volume}. See `kubectl get pvc`.")
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": job["metadata"], "spec": job["spec"]["template"]["spec"]}
    kubectl.run("create", "--dry-run=server", "-f", "-", stdin=json.dumps(pod))
    return str(kubectl.json("create", "-f", "-", stdin=json.dumps(job))["metadata"]["uid"])


def delete(kubectl: Kubectl, name: str, *, wait: bool) -> None:
    how = ["--cascade=foreground", "--timeout=20s"] if wait else ["--wait=false"]
    with passed_over(Error):
        kubectl.run("delete", f"job/{name}", "--ignore-not-found", *how)


def _holds(pod: Object, condition: str) -> bool:
    return any(one["type"] == condition and one["status"] == "True" for one in pod["status"].get("conditions", []))


def _why_waiting(pod: Object) -> str:
    """Say what the pod waits for. Raises Error if that will never come."""
    for status in pod["status"].get("containerStatuses", []):
        state = status["state"].get("waiting") or status["state"].get("terminated") or {}
        why = ": ".join(filter(None, [state.get("reason"), state.get("message", "").strip()]))
        if state.get("reason") in _HOPELESS or 0 < state.get("exitCode", 0) <= 128:
            key = "kubernetes.driver_image" if status["name"] == manifest.DRIVER else "image"
            raise Error(f"{key}: {status['image']} does not start ({why}). Name one that the nodes can pull and run.")
        return why
    return next((one["message"] for one in pod["status"].get("conditions", []) if one.get("message")), "")


def await_pod(kubectl: Kubectl, name: str, make: Callable[[], None], seconds: float) -> str:
    """Return the name of the Job's pod once it runs. `make` is called whenever there is no such Job."""
    start, told, why, times_made = time.monotonic(), "", "", 0
    while (waited := time.monotonic() - start) < seconds:
        items = kubectl.json("get", "jobs,pods", "-l", f"{_LABEL}={name}")["items"]
        job = next((item for item in items if item["kind"] == "Job"), None)
        uid = job and job["metadata"]["uid"]
        pods = [item for item in items if uid in (one["uid"] for one in item["metadata"].get("ownerReferences", []))]
        if not job:
            if (times_made := times_made + 1) > _MOST_TRIES:
                raise Error(f"kubernetes: the pod of {name} ends as soon as it starts. See `kubectl get events`.")
            make()
        elif any("deletionTimestamp" in item["metadata"] for item in [job, *pods]):
            delete(kubectl, name, wait=False)  # its pod may be on a node that is away
        elif pods and _holds(pods[0], "Ready"):
            return str(pods[0]["metadata"]["name"])
        elif pods:
            try:
                why = _why_waiting(pods[0])
            except Error:
                delete(kubectl, name, wait=False)
                raise
            if _holds(pods[0], "ContainersReady"):  # and yet it is not ready, so its node is cut off
                delete(kubectl, name, wait=False)
        elif job["spec"].get("suspend"):
            why = "its queue has not admitted it"
        if waited > _QUIET_SECONDS and why != told:
            print(f"containerrun: waiting for the pod of {name}: {printable(told := why)}", file=sys.stderr)
        time.sleep(0.3 if waited < _QUIET_SECONDS else 1)
    raise Unreachable(f"kubernetes: the pod of {name} has not started in {seconds:g}s: {why or 'see its events'}.")
