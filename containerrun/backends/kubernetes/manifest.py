"""Writes a run's Job, Service and Secret."""

import os
import re
import sys
from typing import Any

from containerrun.backends.kubernetes.agent import FOLDER
from containerrun.backends.kubernetes.gang import JobFolder
from containerrun.config.schema import Kubernetes, Stage
from containerrun.nodes.task_files import ranks_secrets
from containerrun.plan.bind import Binding
from containerrun.plan.model import Plan
from containerrun.plan.paths import Mount, is_within
from containerrun.plan.secrets import CARRIED
from containerrun.record.journal import LONGEST_SAVE_SECONDS
from containerrun.record.layout import RunDir
from containerrun.record.privacy import state_folder
from containerrun.secrets.references import Secrets
from containerrun.users import user_name

Object = dict[str, Any]
MAIN, DRIVER, GPU = "main", "driver", "nvidia.com/gpu"
OURS = {"app.kubernetes.io/managed-by": "containerrun"}
RUN_LABEL, JOB_LABEL, _LANE_LABEL = "containerrun/run", "containerrun/job", "containerrun/lane"
ABOUT_POD = {
    "CONTAINERRUN_POD": "metadata.uid",
    "CONTAINERRUN_NODE": "spec.nodeName",
    "CONTAINERRUN_ADDRESS": "status.podIP",
}
_MOST_REPLACEMENTS = 50
_KEPT_SECONDS = 60
_LONGEST_ABSENCE_SECONDS = 60


def settings_of(plan: Plan) -> Kubernetes:
    assert plan.config.kubernetes
    return plan.config.kubernetes


def driver_image(settings: Kubernetes) -> str:
    """Name the driver's image. By default it has our Python, which the compiled parts of the run's copy need."""
    return settings.driver_image or f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"


def gpu_count(plan: Plan) -> int:
    return plan.config.gpus if isinstance(plan.config.gpus, int) else 0


def containers(plan: Plan) -> dict[str, str]:
    """Name a container for each image. Containers cannot share cards, so they all go to MAIN."""
    stages = [*(stage for stage in plan.stages if stage.gpus), plan.main_stage, *plan.stages]
    images = dict.fromkeys(stage.image for stage in stages)
    return {image: f"{MAIN}-{number}" if number else MAIN for number, image in enumerate(images)}


def container_of(plan: Plan, stage: Stage) -> str:
    return containers(plan)[stage.image]


def eviction_seconds(plan: Plan) -> int:
    """How long an evicted pod may take. It leaves as soon as its ranks have."""
    return int(max(stage.grace for stage in plan.stages)) + LONGEST_SAVE_SECONDS + 60


def new_job_name(plan: Plan) -> str:
    """Make a name for a Job. With a pod's index it must fit a host name's 63 characters."""
    words = re.sub(r"[^a-z0-9]+", "-", str(plan.identity).lower())[:40].strip("-")
    return "-".join(filter(None, ["cr", words, os.urandom(4).hex()]))


def merged(ours: Any, theirs: Any) -> Any:
    """Lay the user's table over ours. Lists of tables are joined, and entries of the same `name` are merged."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merged(ours.get(key), value) for key, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list) and all(isinstance(item, dict) for item in ours + theirs):
        result = list(ours)
        for item in theirs:
            same = [n for n, known in enumerate(ours) if "name" in item and known.get("name") == item["name"]]
            if len(same) == 1:
                result[same[0]] = merged(result[same[0]], item)
            else:
                result.append(item)
        return result
    return theirs


def _literal(text: str) -> str:
    """Escape `$`, since Kubernetes expands `$(NAME)` and `$$` in commands and variables."""
    return text.replace("$", "$$")


def _variables(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": _literal(value)} for name, value in values.items()]


def _container(name: str, image: str, settings: Kubernetes) -> Object:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "volume", "mountPath": settings.path}],
    }


def driver_container(settings: Kubernetes, command: list[str]) -> Object:
    return _container(DRIVER, driver_image(settings), settings) | {
        "command": list(map(_literal, command)),
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "2Gi"}},
    }


def pod_spec(settings: Kubernetes, containers: list[Object], uid: int, gid: int, more: Object | None = None) -> Object:
    """Make a pod that mounts the volume. It meets the `restricted` Pod Security level, unless it is root's."""
    user = {"runAsUser": uid, "runAsGroup": gid, "runAsNonRoot": uid != 0}
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": settings.volume}}],
        "nodeSelector": {label: _as_label(value) for label, value in settings.node_selector.items()},
        "tolerations": settings.tolerations,
        "containers": containers,
    }
    result: Object = merged(merged(spec, more or {}), settings.pod)
    return result


def _as_label(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def path_on_volume(settings: Kubernetes, path: str) -> str | None:
    real, root = os.path.realpath(path), os.path.realpath(settings.path)
    return os.path.relpath(real, root) if is_within(real, root) else None


def _volume_mount(settings: Kubernetes, mount: Mount) -> Object:
    below = path_on_volume(settings, mount.source) or "."
    found = {"name": "volume", "mountPath": mount.target, "subPath": below * (below != ".")}
    return found | {"readOnly": True} if mount.read_only else found


def _from_secret(job: str, name: str, key: str) -> Object:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": job, "key": key}}}


def users_container(
    plan: Plan, stage: Stage, job: str, mounts: list[Mount], secrets: Secrets, argv: list[str]
) -> Object:
    """Make the container of the stage's image. Its secrets come from the Secret that is named `job`."""
    settings, name = settings_of(plan), container_of(plan, stage)
    wanted = {GPU: gpu_count(plan), "memory": settings.memory} if name == MAIN else {}
    limits = {resource: str(amount) for resource, amount in wanted.items() if amount}
    cpus = {"cpu": str(settings.cpus_per_node)} if settings.cpus_per_node and name == MAIN else {}
    # An image that asks for all cards would get them, though Kubernetes has given it none.
    values = {"USER": user_name(os.getuid())} | ({} if GPU in limits else {"NVIDIA_VISIBLE_DEVICES": "void"})
    passed = [_from_secret(job, key, key) for key in ranks_secrets(plan.config, secrets)]
    return _container(name, stage.image, settings) | {
        "args" if plan.config.docker.use_entrypoint else "command": list(map(_literal, argv)),
        "env": [*_variables(values), *passed],
        "resources": {"requests": cpus | limits, "limits": limits},
        "volumeMounts": [_volume_mount(settings, mount) for mount in mounts],
    }


def _with_agent(run: RunDir, folder: JobFolder, stage: Stage, secrets: Secrets) -> Object:
    mounts = Binding(run.plan, stage, run.facts(1, stage.name)).view.mounts
    agent = ["sh", str(folder.agent), str(FOLDER), container_of(run.plan, stage)]
    container = users_container(run.plan, stage, folder.job, mounts, secrets, agent)
    container["volumeMounts"] += [
        {"name": "agents", "mountPath": str(FOLDER)},
        {"name": "shm", "mountPath": "/dev/shm"},
    ]
    return container


def _own_container(run: RunDir, folder: JobFolder, secrets: Secrets) -> Object:
    settings = settings_of(run.plan)
    values = {"PYTHONPATH": str(run.private / "program"), "HOME": "/tmp", "USER": user_name(os.getuid())}
    if is_within(str(state_folder()), settings.path):
        values["XDG_STATE_HOME"] = str(state_folder().parent)
    about = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in ABOUT_POD.items()]
    own = {
        "workingDir": "/",
        "env": [*_variables(values), *about, *(_from_secret(folder.job, CARRIED + key, key) for key in secrets)],
        "volumeMounts": [{"name": "agents", "mountPath": str(FOLDER)}],
    }
    command = ["python3", "-m", "containerrun.backends.kubernetes.pod", str(run.path), folder.job]
    result: Object = merged(driver_container(settings, command), own)
    return result


def _in_lane(job: str, lane: str) -> Object:
    """Keep the pods from being placed anywhere while another Job of their lane has any."""
    others = [{"key": JOB_LABEL, "operator": "NotIn", "values": [job]}]
    selector = {"matchLabels": {_LANE_LABEL: lane}, "matchExpressions": others}
    term = {"labelSelector": selector, "topologyKey": "kubernetes.io/os"}
    return {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def _labels(plan: Plan, job: str) -> dict[str, str]:
    return OURS | {RUN_LABEL: plan.uid, JOB_LABEL: job}


def queue_label(queue: str) -> dict[str, str]:
    return {"kueue.x-k8s.io/queue-name": queue} if queue else {}


def job(run: RunDir, name: str, secrets: Secrets, lane: str = "") -> Object:
    """Make the Job. Of those that share a `lane`, one runs at a time."""
    plan, folder, settings = run.plan, JobFolder(run, name), settings_of(run.plan)
    stages = {stage.image: stage for stage in plan.stages}
    # Ours starts first, so that a pod counts as placed while a large image is being pulled.
    inside = [_own_container(run, folder, secrets)]
    inside += [_with_agent(run, folder, stages[image], secrets) for image in containers(plan)]
    seconds = int(min(plan.config.node_timeout, _LONGEST_ABSENCE_SECONDS))
    absent = {f"node.kubernetes.io/{taint}" for taint in ("unreachable", "not-ready")}
    absent -= {toleration.get("key") for toleration in settings.tolerations}
    more = {
        "subdomain": name,
        "terminationGracePeriodSeconds": eviction_seconds(plan),
        "volumes": [{"name": volume, "emptyDir": {"medium": "Memory"}} for volume in ("agents", "shm")],
        "tolerations": [
            {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds}
            for key in sorted(absent)
        ],
    }
    if groups := sorted(set(os.getgroups()) - {os.getgid()}):
        more["securityContext"] = {"supplementalGroups": groups}
    spec = pod_spec(settings, inside, os.getuid(), os.getgid(), more | (_in_lane(name, lane) if lane else {}))
    labels = _labels(plan, name)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels | queue_label(settings.queue)},
        "spec": {
            "completionMode": "Indexed",
            "completions": plan.config.nodes,
            "parallelism": plan.config.nodes,
            # Evictions count against it. The run's own `retries` are the driver's affair.
            "backoffLimitPerIndex": _MOST_REPLACEMENTS,
            "maxFailedIndexes": 0,
            "podReplacementPolicy": "TerminatingOrFailed",
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": {"labels": labels | ({_LANE_LABEL: lane} if lane else {})}, "spec": spec},
        },
    }


def companions(plan: Plan, name: str, secrets: dict[str, str], owner: str = "") -> list[Object]:
    """Make the Service that gives the pods their names, and any Secret. They go with the Job whose uid is `owner`."""
    metadata: Object = {"name": name, "labels": _labels(plan, name)}
    if owner:
        metadata["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": owner}]
    service: Object = {"kind": "Service", "spec": {"clusterIP": "None", "selector": {JOB_LABEL: name}}}
    secret: Object = {"kind": "Secret", "immutable": True, "stringData": secrets}
    return [{"apiVersion": "v1", "metadata": metadata} | one for one in [service, *[secret] * bool(secrets)]]


def as_list(objects: list[Object]) -> Object:
    return {"apiVersion": "v1", "kind": "List", "items": objects}
