"""Checks a request, in one way for `up`, `run`, `rerun`, `sweep`, `plan` and a resume."""

import os
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.backends.base import Scheduler
from containerrun.backends.registry import scheduler_for
from containerrun.errors import Findings
from containerrun.gpu import nvml
from containerrun.gpu.cards import Wanted
from containerrun.machines.local import LocalMachine
from containerrun.nodes.probes import check_run_root
from containerrun.nodes.runtimes.registry import check_runtime_settings
from containerrun.operations.resume.checks import choose_checkpoints, plan_resume
from containerrun.operations.resume.revision import Revision
from containerrun.operations.start.after import check_after, check_no_circle, with_other_run
from containerrun.operations.start.planning import Planned, new_draft, plan_new_run
from containerrun.operations.start.queueing import check_sharing
from containerrun.operations.start.rerun import plan_rerun
from containerrun.plan.data.shards import Progress
from containerrun.plan.draft import Draft
from containerrun.plan.model import Plan, Request
from containerrun.record import events
from containerrun.record.formats import as_first_read
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import RunDir
from containerrun.status.model import Status
from containerrun.status.objective_name import doubt_of_earlier_runs
from containerrun.trainers.base import Checkpoint


class Checked(NamedTuple):
    """A request after pre-flight: a new run, a rerun or a resume. Its problems are in the findings."""

    work: Planned | Revision
    """What is to be recorded: a new run, or the changes to one that goes on."""
    plan: Plan
    scheduler: Scheduler
    gpus: Wanted
    images: dict[str, events.ImageUsed]
    """Those that an earlier attempt or run has used, and that this one must use too."""
    checkpoints: dict[str, Checkpoint | None]
    """By unfinished stage, what a resume goes on from."""

    @property
    def planned(self) -> Planned:
        assert isinstance(self.work, Planned), "a resume has no new plan"
        return self.work


def _as_started(request: Request, stored: Plan) -> Request:
    """Add to a resume's request what the run was started with, so that it need not be typed again."""
    if stored.rerun_of and stored.table:  # its settings are not those of runs.toml
        request = request._replace(document={"runs": {stored.name: stored.table}})
    overrides, args = (*stored.overrides, *request.overrides), request.args or tuple(stored.args)
    return as_first_read(request._replace(overrides=overrides, args=args), stored)


def _images_to_reuse(work: Planned | Revision) -> dict[str, events.ImageUsed]:
    if isinstance(work, Revision):
        return work.history.images
    images = read_history(RunDir(work.code_from)).images if work.code_from else {}
    return {name: replace(image, ids={}) for name, image in images.items()}


class Preflight:
    """The checks of one request. If `lenient`, what cannot be reached is marked as not checked, not as a problem."""

    def __init__(self, request: Request, findings: Findings, progress: Progress, *, lenient: bool = False) -> None:
        self._request, self._progress, self._lenient = request, progress, lenient
        self.findings = findings
        self.draft: Draft | None = None
        """The settings as far as they could be read, which a refusal needs for its hooks."""
        self.waits_for_a_run = False

    def _read(self, request: Request) -> tuple[Draft, Plan]:
        self.draft = new_draft(request, self.findings, self._progress, lenient=self._lenient)
        return self.draft, self.draft.plan()

    def _plan(self, to_resume: Callable[[Plan], Status | None]) -> Planned | Revision:
        if self._request.rerun_of:
            planned = plan_rerun(self._request, self.findings, self._progress)
            to_resume(planned.plan)
            return planned
        draft, plan = self._read(self._request)
        check_no_circle(plan)
        if not (earlier := to_resume(plan)):
            return plan_new_run(draft, plan, self._progress)
        if self._request.resume:
            self.findings.problems.clear()  # they were found without what the run was started with
            self.findings.warnings.clear()
            draft, plan = self._read(_as_started(self._request, earlier.run.plan))
        return plan_resume(earlier, draft, plan, self._progress)

    @nvml.kept_open()
    def check(self, to_resume: Callable[[Plan], Status | None] = lambda _: None) -> Checked:
        """Plan the request and check where it would run, changing nothing. Problems go to the findings.

        `to_resume` is called as soon as the settings are read. It returns the run to go on with, if any, or refuses.
        """
        work, findings = self._plan(to_resume), self.findings
        if isinstance(work, Revision) and self._request.after:
            work = with_other_run(work, self._request.after, findings)
        plan = effective_plan(*work.revised()) if isinstance(work, Revision) else work.plan
        gpus = work.gpus if isinstance(work, Revision) else plan.config.gpus
        if os.path.isdir(plan.config.workspace):
            with findings.collect():
                check_run_root(LocalMachine(), plan)
        check_runtime_settings(plan, findings)
        if (stated := plan.config.objective) and (
            doubt := doubt_of_earlier_runs(plan.identity._replace(tag=None), plan.config.run_root, stated)
        ):
            findings.warn(doubt)
        scheduler = scheduler_for(plan)
        self.waits_for_a_run = check_after(plan, scheduler, findings)
        check_sharing(plan, scheduler, findings)
        scheduler.check(gpus, work.scans, findings, lenient=self._lenient)
        checkpoints = choose_checkpoints(work, scheduler, findings) if isinstance(work, Revision) else {}
        return Checked(work, plan, scheduler, gpus, _images_to_reuse(work), checkpoints)
