"""Says how a run with no outcome is, from what its pods have written and what the cluster says of them."""

import re
import time
from collections.abc import Callable
from datetime import datetime

from containerrun.backends.base import Alive, Gone
from containerrun.backends.kubernetes.cluster import INDEX, ListedJob
from containerrun.backends.kubernetes.gang import FINISHED, Member
from containerrun.backends.kubernetes.manifest import DRIVER, Object
from containerrun.record.states import STOPPED, Failure, State, failed

_NO_SUCH_IMAGE = re.compile(r"not found|NotFound|manifest unknown|denied|[Uu]nauthorized|does not exist")
_JOB_ENDS = ("Complete", "Failed", "FailureTarget")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff")
_PULL_PATIENCE_SECONDS = 60
_ENTRYPOINT = "If the image has sh, its entry point may be at fault: set docker.use_entrypoint = false."


def _condition(thing: Object, kind: str, status: str) -> Object | None:
    conditions = thing.get("status", {}).get("conditions", [])
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), None)


def _containers(pod: Object) -> list[Object]:
    return list(pod["status"].get("containerStatuses", []))


def _words(state: Object) -> str:
    said = " ".join(str(state.get("message") or state.get("reason", "")).split())
    # The kubelet alternates between two wordings of one failed pull.
    return re.sub(r"^Back-off pulling image \S+ ErrImagePull: ", "", said)[-400:].rstrip(".")


def _is_ending(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"] or bool(_condition(pod, "DisruptionTarget", "True"))


def _is_cut_off(pod: Object) -> bool:
    """Tell whether the pod's node is away: the control plane marks it unready, while its containers stay ready."""
    running = [one["ready"] and "running" in one["state"] for one in _containers(pod)]
    return bool(running and all(running) and _condition(pod, "Ready", "False"))


def _age(pod: Object) -> float:
    started = pod["status"].get("startTime") or pod["metadata"]["creationTimestamp"]
    return time.time() - datetime.fromisoformat(started.replace("Z", "+00:00")).timestamp()


def start_failure(node: int, pod: Object, member: Member) -> Failure | None:
    """Find what keeps a pod from starting, and what waiting will not cure."""
    for container in () if _is_ending(pod) else _containers(pod):
        is_ours, image = container["name"] == DRIVER, container["image"]
        waiting, ended = (container["state"].get(state, {}) for state in ("waiting", "terminated"))
        is_hopeless = _NO_SUCH_IMAGE.search(_words(waiting)) or _age(pod) > _PULL_PATIENCE_SECONDS
        if waiting.get("reason") in ("InvalidImageName", "ErrImageNeverPull", *_PULL_ERRORS * bool(is_hopeless)):
            key = "kubernetes.driver_image" if is_ours else "image"
            hint = f"Check `{key}`. For a private registry, add imagePullSecrets to kubernetes.pod."
            return Failure("start", f"the image {image} cannot be pulled: {_words(waiting)}", node=node, hint=hint)
        said = f"the container {container['name']} of pod {node} ended at once: {_words(ended)}"
        if is_ours and ended.get("exitCode") and not member.pod:
            hint = "Check that kubernetes.mount is where this machine has the volume, and driver_image's Python."
            return Failure("start", said, node=node, hint=hint)
        if not is_ours and ended and member.pod == pod["metadata"]["uid"] and not (member.ready or member.gone):
            return Failure("start", said, node=node, hint=_ENTRYPOINT)
    return None


def _why_waiting(node: int, pod: Object | None, member: Member, last_event: Callable[[str], str]) -> str:
    if not pod or _is_ending(pod) or pod["status"].get("phase") in ("Failed", "Succeeded"):
        if pod or member.pod:
            return f"pod {node} is being replaced"
        return f"pod {node} has not been made{last_event('')}"
    if unplaced := _condition(pod, "PodScheduled", "False"):
        return f"pod {node} is not placed: {_words(unplaced).partition('. ')[0]}"
    for container in _containers(pod):
        if waiting := container["state"].get("waiting"):
            why = f": {_words(waiting)}" if "message" in waiting else last_event(pod["metadata"]["name"])
            return f"pod {node} is starting{why}"
    if member.pod == pod["metadata"]["uid"] and not member.ready and _age(pod) > _PULL_PATIENCE_SECONDS:
        return f"pod {node} has not started our agent. {_ENTRYPOINT}"
    return "" if member.pod == pod["metadata"]["uid"] and member.ready else f"pod {node} is starting"


def judge(
    name: str, listed: ListedJob, members: list[Member], end: str, *, has_driver: bool, last_event: Callable[[str], str]
) -> Alive | Gone:
    """Say how the run is. `last_event` gives the cluster's last word on a pod, or with "" on the Job."""
    newest = {int(pod["metadata"]["annotations"][INDEX]): pod for pod in listed.pods}
    by_uid = {pod["metadata"]["uid"]: pod for pod in listed.pods}
    is_alive = any(member.seems_alive for member in members)

    def waiting() -> str:
        reasons = [_why_waiting(node, newest.get(node), member, last_event) for node, member in enumerate(members)]
        return min(filter(None, reasons), key=lambda reason: "not placed" not in reason, default="")

    if end and end != FINISHED:
        why = waiting()
        hint = "Ask for fewer nodes or cards, raise node_timeout, or wait in a queue with kubernetes.queue."
        failure = Failure("start", end + f"; {why}" * ("not placed" in why), hint=hint if "placed" in end else None)
        return Gone(failed(failure))
    over = listed.job and next(filter(None, (_condition(listed.job, kind, "True") for kind in _JOB_ENDS)), None)
    if over or not listed.job:
        if is_alive:
            return Alive()
        if over:
            return Gone(why_lost=f"Job {name} ended with no outcome: {_words(over)}", sigterm_means_stop=False)
        was_deleted = all(member.evicted for member in members if member.pod) and any(m.pod for m in members)
        return Gone(STOPPED if was_deleted else None, f"Job {name} was deleted, or its pods could not start")
    for node, member in enumerate(members):
        if has_driver and member.pod in by_uid and not member.gone and _is_cut_off(by_uid[member.pod]):
            why = f"{member.host}, the node of pod {node}, does not answer"
            return Alive(State.UNREACHABLE, "; ".join(filter(None, [why, waiting()])))
    if has_driver and (members[0].seems_alive or (members[0].pod in by_uid and not members[0].gone)):
        return Alive()
    for node, pod in () if any(member.driving or member.running for member in members) else newest.items():
        if found := start_failure(node, pod, members[node]):
            return Gone(failed(found))
    if listed.job["spec"].get("suspend"):
        return Alive(State.QUEUED, f"Job {name} is suspended, as it is until its queue admits it")
    return Alive(State.QUEUED, waiting() or None)
