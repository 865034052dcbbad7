"""Makes, lists and removes a run's objects, with the user's own kubectl."""

import json
import math
import time
from typing import NamedTuple

from containerrun.backends.base import Allocation, BatchQueue, JobArray
from containerrun.backends.kubernetes import manifest
from containerrun.backends.kubernetes.executor import Gang, PodAllocation
from containerrun.backends.kubernetes.gang import FINISHED, JobFolder
from containerrun.backends.kubernetes.kubectl import Kubectl
from containerrun.backends.kubernetes.manifest import Object
from containerrun.errors import Error, Findings, Refusal
from containerrun.log import passed_over
from containerrun.plan.model import Plan
from containerrun.plan.secrets import require_secrets
from containerrun.record import events, heartbeat, release
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, write_whole
from containerrun.record.provenance import original_of
from containerrun.secrets.references import revealed

INDEX = "batch.kubernetes.io/job-completion-index"
_REMOVAL_SECONDS = 15


def kubectl_for(plan: Plan, history: History | None = None) -> Kubectl:
    """Reach the place where the run was submitted, whatever the user's current context is by now."""
    if history and (submitted := history.last(events.Submitted)):
        return Kubectl(submitted.cluster, submitted.name)
    settings = manifest.settings_of(plan)
    return Kubectl(settings.context, settings.namespace)


class ListedJob(NamedTuple):
    job: Object | None
    pods: list[Object]
    """Oldest first."""


class JobListing:
    """Our Jobs and pods in each namespace, so that one question covers many runs."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], tuple[float, list[Object]]] = {}

    def forget(self) -> None:
        self._answers.clear()

    def find(self, kubectl: Kubectl, job: str, most_age: float = 60, *, is_expected: bool = False) -> ListedJob:
        """An answer may be `most_age` seconds old, unless it lacks a Job that `is_expected`."""
        asked_at, items = self._answers.get(key := tuple(kubectl.argv()), (-math.inf, []))
        is_missing = is_expected and not any(item["metadata"]["name"] == job for item in items)
        if is_missing or time.monotonic() - asked_at > most_age:
            ours = ",".join(map("=".join, manifest.OURS.items()))
            items = kubectl.json("get", "jobs,pods", "-l", ours)["items"]
            items.sort(key=lambda item: item["metadata"]["creationTimestamp"])
            self._answers[key] = time.monotonic(), items
        mine = [item for item in items if item["metadata"]["labels"].get(manifest.JOB_LABEL) == job]
        jobs, pods = ([item for item in mine if item["kind"] == kind] for kind in ("Job", "Pod"))
        return ListedJob(jobs[0] if jobs else None, pods)


def pod_name(run: RunDir, history: History, node: int) -> str:
    """Name the pod that has this node's ranks."""
    job = history.slurm_job or ""
    uid = JobFolder(run, job).members()[node].pod
    for pod in JobListing().find(kubectl_for(run.plan, history), job).pods:
        if pod["metadata"]["uid"] == uid:
            return str(pod["metadata"]["name"])
    raise Error(f"{run.label} has no pod for node {node} just now. See `status`.")


def _delete(kubectl: Kubectl, label: str, value: str) -> None:
    """Delete the objects with that label. A pod on a node that is away goes when the node is back."""
    selector = ["-l", f"{label}={value}", "--ignore-not-found"]
    kubectl.run("delete", "jobs,services", *selector, "--wait=false")
    with passed_over(Refusal):  # a user who may not list Secrets loses them with their Job
        kubectl.run("delete", "secrets", *selector, "--wait=false")
    with passed_over(Error):
        kubectl.run("delete", "pods", *selector, f"--timeout={_REMOVAL_SECONDS}s")


def _unremoved(run: RunDir, history: History) -> JobFolder | None:
    submitted = history.last(events.Submitted)
    folder = JobFolder(run, submitted.job) if submitted and not original_of(run) else None
    return folder if folder and folder.path.exists() and not folder.removed.exists() else None


def remove(run: RunDir, history: History) -> None:
    """Delete the Job that this history names, and no later one of a resume."""
    if folder := _unremoved(run, history):
        with passed_over(OSError):  # for pods that the API cannot reach
            if not heartbeat.read(folder.end).exists:
                heartbeat.write(folder.end, FINISHED)
        _delete(kubectl_for(run.plan, history), manifest.JOB_LABEL, folder.job)
        with passed_over(OSError):
            folder.removed.touch()


def remove_unrecorded(plan: Plan) -> None:
    """Delete a Job whose name did not reach the record."""
    with passed_over(Error):
        _delete(kubectl_for(plan), manifest.RUN_LABEL, plan.uid)


def _submit(run: RunDir, lane: str = "") -> events.Submitted:
    """Make the run's Job. It starts suspended, as what it owns must be made after it and before its pods."""
    plan, settings, secrets = run.plan, manifest.settings_of(run.plan), require_secrets(run.plan)
    with passed_over(Error):
        remove(run, read_history(run))
    kubectl, context = kubectl_for(plan), settings.context
    with passed_over(Error):  # inside a cluster there is none
        context = context or kubectl.run("config", "current-context").strip()
    folder = JobFolder(run, name := manifest.new_job_name(plan))
    folder.make()
    job = manifest.job(run, name, secrets, lane)
    write_whole(folder.manifest, json.dumps(job, indent=2) + "\n")
    job["spec"]["suspend"] = True
    try:
        made = kubectl.json("create", "-f", "-", stdin=json.dumps(revealed(job)))["metadata"]
        others = manifest.as_list(manifest.companions(plan, name, dict(secrets), made["uid"]))
        kubectl.run("create", "-f", "-", stdin=json.dumps(others))
        if not settings.queue:  # Kueue does this when it admits the Job
            kubectl.run("patch", "job", name, "--type=merge", "-p", '{"spec": {"suspend": false}}')
    except BaseException:
        remove_unrecorded(plan)
        raise
    return events.Submitted(name, 0, context, made["namespace"])


class _Trials(JobArray):
    def check(self, plans: list[Plan], findings: Findings) -> None:
        """Each is a Job of its own, so they may differ in any way."""

    def submit(self, runs: list[RunDir], parallel: int | None) -> list[events.Submitted]:
        release.keep(runs)
        sweep, jobs = runs[0].plan.identity._replace(tag=None).key, []
        try:
            for number, run in enumerate(runs):
                jobs.append(_submit(run, f"{sweep}-{number % parallel}" if parallel else ""))
        except BaseException:
            for run in runs[: len(jobs)]:
                remove_unrecorded(run.plan)
            raise
        return jobs


class KubernetesBatch(BatchQueue):
    queues = True

    def __init__(self, listing: JobListing) -> None:
        self._listing = listing
        self._gang: Gang | None = None

    def gang(self, run: RunDir) -> Gang:
        self._gang = self._gang or Gang(run)
        return self._gang

    def submit(self, run: RunDir) -> events.Submitted:
        release.keep([run])
        return _submit(run)

    def job_array(self) -> JobArray:
        return _Trials()

    def allocation(self, run: RunDir) -> Allocation:
        return PodAllocation(run, self.gang(run))

    def leftover(self, run: RunDir, history: History) -> str:
        if (folder := _unremoved(run, history)) and any(self._listing.find(kubectl_for(run.plan, history), folder.job)):
            return f"Job {folder.job}"
        return ""

    def remove(self, run: RunDir, history: History) -> None:
        remove(run, history)
