"""Checks a run against a Kubernetes cluster, and answers for it afterwards."""

import time

import msgspec

from containerrun.backends.base import Alive, Executor, Gone, Placement, Scheduler
from containerrun.backends.kubernetes import checks, cluster, manifest, status
from containerrun.backends.kubernetes.executor import PodExecutor
from containerrun.backends.kubernetes.gang import JobFolder
from containerrun.backends.kubernetes.site import KubernetesSetup
from containerrun.backends.kubernetes.terminal import PodTerminal
from containerrun.errors import Error, Findings, Unreachable
from containerrun.gpu.cards import GpuRequest, Wanted
from containerrun.log import passed_over
from containerrun.plan.data.shards import Scan
from containerrun.plan.model import Plan
from containerrun.record import events, heartbeat, requests
from containerrun.record.history import History
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.record.states import STOPPED, Failure, State, failed
from containerrun.secrets import hiding

_WAITING_SECONDS, _RUNNING_SECONDS = 2, 6


class KubernetesScheduler(Scheduler):
    setup = KubernetesSetup()

    def __init__(self, plan: Plan, peer: Scheduler | None = None) -> None:
        super().__init__(plan, peer)
        self._listing: cluster.JobListing = (
            peer._listing if isinstance(peer, KubernetesScheduler) else cluster.JobListing()
        )
        self.batch: cluster.KubernetesBatch = cluster.KubernetesBatch(self._listing)
        self.terminal = PodTerminal(plan)
        self._events: tuple[float, list[manifest.Object]] = (-_RUNNING_SECONDS, [])
        self._has_cancelled = False

    def check(self, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool) -> None:
        plan = self.plan
        for problem in (problems := list(checks.settings_problems(plan))):
            findings.add(problem)
        if plan.config.notify and not manifest.settings_of(plan).driver_image:
            findings.add("notify: the driver's image must have Apprise. Set kubernetes.driver_image to one that does.")
        if problems or not all(stage.image for stage in plan.stages):
            return
        with findings.asking_cluster(lenient=lenient):
            checks.check_cluster(plan, cluster.kubectl_for(plan), findings)

    def dry_run(self, gpus: GpuRequest, findings: Findings) -> Placement:
        findings.unchecked.append("the nodes' GPUs and images, which are found inside the pods.")
        return Placement([], {}, [], manifest=manifest.as_list(checks.example_objects(self.plan)))

    def executor(self, run: RunDir) -> Executor:
        return PodExecutor(run, self.batch.gang(run))

    def _last_event(self, history: History, name: str) -> str:
        if time.monotonic() - self._events[0] > _RUNNING_SECONDS:
            self._events = time.monotonic(), []
            with passed_over(Error):
                self._events[1].extend(cluster.kubectl_for(self.plan, history).json("get", "events")["items"])
        about = [event for event in self._events[1] if event["involvedObject"].get("name") == name]
        telling = [event for event in about if event.get("type") == "Warning" or event.get("reason") == "Pulling"]
        last = max(telling, key=lambda event: event.get("lastTimestamp") or "", default={})
        return f": {last['message']}" if "message" in last else ""

    def _give_up(self, run: RunDir, history: History, folder: JobFolder, failure: Failure) -> None:
        """Delete a Job that has never started, whichever command sees it fail: its pods would keep their cards."""
        if not any(isinstance(event, events.DriverStarted) for event in history.since(events.Submitted)):
            with passed_over(OSError, Error):
                cleaned = msgspec.structs.replace(failure, message=hiding.clean(failure.message))
                write_whole(folder.failure, msgspec.json.encode(cleaned))
                cluster.remove(run, history)

    def describe(self, run: RunDir, history: History) -> Alive | Gone:
        if not (job := history.slurm_job):
            return Gone(why_lost="the command that started it was killed before it had submitted a Job")
        folder, has_driver = JobFolder(run, job), history.driver is not None
        try:
            most_age = _RUNNING_SECONDS if has_driver else _WAITING_SECONDS
            listed = self._listing.find(cluster.kubectl_for(self.plan, history), job, most_age, is_expected=True)
        except Error as error:
            if any(member.seems_alive for member in folder.members()):
                return Alive()
            raise Unreachable(str(error)) from None
        if stored := text_of(folder.failure):  # read after the listing, as it is written before the Job goes
            return Gone(failed(msgspec.json.decode(stored, type=Failure)))
        found = status.judge(
            job,
            listed,
            folder.members(),
            heartbeat.read(folder.end).text,
            has_driver=has_driver,
            last_event=lambda pod: self._last_event(history, pod or job),
        )
        if isinstance(found, Gone) and has_driver and heartbeat.changes(run.heartbeat, 3 * heartbeat.SECONDS):
            return Alive()  # its clock differs from ours
        if isinstance(found, Gone) and found.ending and found.ending.failure:
            self._give_up(run, history, folder, found.ending.failure)
        if isinstance(found, Gone) and not (found.ending or has_driver) and requests.is_asked_to_stop(run.stop_request):
            return Gone(STOPPED)
        return found

    def cancel(self, run: RunDir, history: History, state: State, *, overdue: bool) -> bool:
        # Ranks that have lost their driver get their time to stop, and only then does the Job go.
        members = JobFolder(run, history.slurm_job).members() if history.slurm_job else []
        is_idle = state == State.QUEUED and not any(member.running and member.seems_alive for member in members)
        if not self._has_cancelled and (is_idle or overdue):
            try:
                cluster.remove(run, history)
            except Error as error:
                if overdue:
                    raise error.reworded(f"{run.label} has been asked to stop, but its Job is left: {error}") from None
            else:
                self._has_cancelled = True
                self._listing.forget()
        return False

    def cleanup(self, run: RunDir, history: History) -> None:
        with passed_over(Error):
            cluster.remove(run, history)
        if not history.slurm_job:
            cluster.remove_unrecorded(self.plan)
