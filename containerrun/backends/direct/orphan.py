"""The jobs of a run whose driver is gone."""

import time
from contextlib import suppress

from containerrun.backends.direct.executor import Direct
from containerrun.errors import Error
from containerrun.nodes.node import Node
from containerrun.nodes.task import Job, bare_job
from containerrun.record.history import History
from containerrun.record.layout import BUILD, RunDir
from containerrun.record.processes import ProcessId


def active_jobs(run: RunDir, history: History) -> list[Job]:
    plan, started = run.plan, {(event["stage"], event["node"]): event for event in history.jobs}
    jobs = []
    for stage in history.active:
        for node in plan.nodes[:1] if stage == BUILD else plan.nodes_of(plan.stage(stage)):
            job, event = bare_job(run, stage, history.attempt, node), started.get((stage, node), {})
            job.process, job.endpoint = ProcessId.load(event.get("process")), event.get("endpoint", "")
            jobs.append(job)
    return jobs


class Orphan:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._transport = Direct(run.plan)
        self._looked_at_sharing = False

    def _is_running(self, node: Node, job: Job) -> bool:
        if self._run.plan.config.slurm:
            lease = job.folder.lease
            return not job.folder.gone.exists() and lease.exists() and time.time() - lease.stat().st_mtime < 30
        if job.endpoint:
            node.runtime(job.runtime).endpoint = job.endpoint
        if not job.process:
            # The driver may have been killed between starting the supervisor and recording that.
            node.find_supervisor(job)
        return node.is_running(job)

    def running_jobs(self, history: History) -> list[Job]:
        """It also brings back the logs of nodes that are apart. Raises Unreachable."""
        jobs = active_jobs(self._run, history)

        def look(node: Node) -> list[Job]:
            if not (mine := [job for job in jobs if job.node == node.rank]):
                return []
            if not self._looked_at_sharing:
                self._transport.find_who_shares(self._run, node)
            return [job for job in mine if self._is_running(node, job)]

        running = [job for found in self._transport.on_each(look) for job in found]
        self._looked_at_sharing = True
        return running

    def stop(self, history: History) -> None:
        jobs = active_jobs(self._run, history)

        def stop_on(node: Node) -> None:
            for job in jobs:
                with suppress(Error):
                    if job.node == node.rank and self._is_running(node, job) and not self._run.plan.config.slurm:
                        node.stop(job)

        self._transport.on_each(stop_on)
