"""Checks a run before anything is made: its paths, and whether the cluster would take its pods."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from containerrun.backends.kubernetes import manifest
from containerrun.backends.kubernetes.kubectl import Kubectl
from containerrun.backends.kubernetes.manifest import Object
from containerrun.errors import Error, Findings, Refusal
from containerrun.log import passed_over
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within, parse_mount
from containerrun.plan.secrets import load_secrets
from containerrun.record.layout import example_run_dir
from containerrun.secrets.references import Secrets, revealed

_UNITS: dict[str, int | Decimal] = {
    "": 1,
    "m": Decimal("0.001"),
    **{unit: 1000**n for n, unit in enumerate("kMGTPE", 1)},
}
_UNITS |= {f"{unit}i": 1024**n for n, unit in enumerate("KMGTPE", 1)}


def settings_problems(plan: Plan) -> Iterator[str]:
    config, settings = plan.config, manifest.settings_of(plan)
    if not settings.volume:
        yield 'kubernetes.volume: name a ReadWriteMany claim for the runs and the data, as in volume = "shared".'
        return
    if not settings.path.startswith("/"):
        yield 'kubernetes.mount: give an absolute path below /, such as "/shared".'
        return
    where = f"the volume {settings.volume}, which is mounted at {settings.path}"
    for key, path in (("workspace", config.workspace), ("run_root", config.run_root)):
        if not (is_within(path, settings.path) and manifest.path_on_volume(settings, path)):
            yield f"{key}: {path} is not on {where}. Move it there, or set kubernetes.mount to the volume's place."
            return
    for source in (parse_mount(config.workspace, text).source for text in config.mounts):
        if not manifest.path_on_volume(settings, source):
            yield f"mounts: {source} is not on {where}. Copy it there, or mount it by kubernetes.pod."
        elif not os.path.exists(source):
            yield f"mounts: {source} does not exist. Create it, or remove the mount."
    if len(images := {stage.image for stage in plan.stages if stage.gpus}) > 1:
        yield (
            f"image: a pod's cards belong to one container, but stages use them in {' and '.join(sorted(images))}. "
            "Give those stages one image, or set gpus = 0 on those that need none."
        )


def quantity(text: str) -> Decimal:
    """Read an amount as the API server writes it, such as 500m or 64Gi."""
    found = re.fullmatch(r"(.*?)(m|[kMGTPE]|[KMGTPE]i|)", text)
    assert found
    return Decimal(found[1]) * _UNITS[found[2]]


def quota_problems(quotas: list[Object], pod: Object, pods: int) -> Iterator[str]:
    """Compare all the pods together with each quota. The server tries only one, and would then place only some."""
    needs = Counter({"pods": Decimal(pods), "count/pods": Decimal(pods)})
    for container in pod["spec"]["containers"]:
        for kind in ("requests", "limits"):
            for resource, amount in container.get("resources", {}).get(kind, {}).items():
                needs.update({f"{kind}.{resource}": pods * quantity(amount)})
    for quota in (quota for quota in quotas if not {"scopes", "scopeSelector"} & quota["spec"].keys()):
        for resource, hard in quota.get("status", {}).get("hard", {}).items():
            used = quota["status"].get("used", {}).get(resource, "0")
            need = needs[resource] or needs[f"requests.{resource}"]
            if need and need > quantity(hard) - quantity(used):
                yield (
                    f"kubernetes: the run needs {Decimal(need).normalize():f} of {resource}, but the quota "
                    f"{quota['metadata']['name']} allows {hard}, of which {used} is used. Ask for less, or wait."
                )


def example_objects(plan: Plan) -> list[Object]:
    """Make the manifest as `up` would, but with no secret's value."""
    run, name = example_run_dir(plan), manifest.new_job_name(plan)
    run.plan = plan
    secrets = Secrets(dict.fromkeys(load_secrets(plan, Findings()), ""))
    return [manifest.job(run, name, secrets), *manifest.companions(plan, name, dict(secrets))]


def _check_volume(plan: Plan, kubectl: Kubectl) -> None:
    name = manifest.settings_of(plan).volume
    if not (listed := kubectl.run("get", f"persistentvolumeclaim/{name}", "--ignore-not-found", "-o", "json")):
        raise Error(f"kubernetes.volume: the namespace has no claim {name}. See `kubectl get pvc`.")
    if plan.config.nodes > 1 and "ReadWriteMany" not in json.loads(listed)["spec"]["accessModes"]:
        raise Error(f"kubernetes.volume: the claim {name} is not ReadWriteMany, so the pods cannot share it.")


def _fix_for(said: str) -> str:
    if "runAsUser=0" in said or "runAsNonRoot" in said:
        return "Pods run as the user who starts the run on the volume, who must not be root."
    if "must specify" in said:
        return "Set kubernetes.cpus_per_node and kubernetes.memory, and any other resource in kubernetes.pod."
    return "Ask for less, or wait." if "exceeded quota" in said else "Change the [kubernetes] table to suit."


def check_cluster(plan: Plan, kubectl: Kubectl, findings: Findings) -> None:
    """Dry-run the Job and a pod, since a Job whose pods break a quota or a policy is accepted, and then gets none."""
    settings = manifest.settings_of(plan)
    _check_volume(plan, kubectl)
    job, *others = revealed(example_objects(plan))
    template = job["spec"]["template"]
    metadata = template["metadata"] | {"name": f"{job['metadata']['name']}-0"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    try:
        for tried in (manifest.as_list([job, *others]), pod):
            made = kubectl.run("create", "--dry-run=server", "--output=json", "-f", "-", stdin=json.dumps(tried))
    except Refusal as error:
        if settings.queue and "exceeded quota" in error.said:
            return
        said = " ".join(error.said.split()).rpartition('"STDIN": ')[2].rstrip(".")
        raise Error(f"kubernetes: the cluster refuses the run: {said}. {_fix_for(said)}") from None
    with passed_over(Refusal):  # not every user may read the quotas
        quotas = [] if settings.queue else kubectl.json("get", "resourcequotas")["items"]
        for problem in quota_problems(quotas, json.loads(made), plan.config.nodes):
            findings.add(problem)
