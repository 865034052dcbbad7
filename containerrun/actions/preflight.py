"""All of pre-flight, as `plan` shows it and `up` requires it."""

import os
import re
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.analysis.checkpoint_listing import Listing
from containerrun.backends.direct.executor import DirectExecutor, machine_for
from containerrun.backends.direct.host_checks import check_nodes
from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm.batch_script import batch_script, check_request
from containerrun.config.schema import Run, Stage
from containerrun.errors import Error, Findings, Unreachable
from containerrun.finalize.promotion import previous_checkpoint, seen_shards
from containerrun.gpu.cards import Wanted
from containerrun.gpu.nvml import NoDriver
from containerrun.nodes.node import gpu_candidates
from containerrun.nodes.runtimes.apptainer import missing_file
from containerrun.plan.bind import view_of
from containerrun.plan.draft import Draft
from containerrun.plan.make import Planned, check_text, make_plan
from containerrun.plan.model import Plan, Request
from containerrun.plan.resuming import first_to_resume
from containerrun.plan.shards import Progress, Scan
from containerrun.record import links
from containerrun.record.create import example_run_dir
from containerrun.trainers.base import Checkpoint


class Checked(NamedTuple):
    planned: Planned
    executor: DirectExecutor | None
    """None under Slurm, whose nodes are not known yet."""


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def new_draft(request: Request, findings: Findings, progress: Progress, *, lenient: bool = False) -> Draft:
    """If `lenient`, what cannot be reached is marked as not checked, and is not a problem."""
    for text in (request.identity.file, *request.overrides, *request.args, request.from_checkpoint):
        check_text(f"the argument {os.fsencode(text)[:40]!r}", text)

    def count_gpus(config: Run) -> int:
        if config.slurm:
            raise Error('gpus: under Slurm "all" cannot be known before the job starts. Give a count, as in gpus = 8.')
        try:
            return gpu_candidates(machine_for(config, 0, request.node_rank is not None, ""), config, "all")[1]
        except (NoDriver, Unreachable):
            if not lenient:
                raise
            findings.unchecked.append('gpus: how many "all" is. This plan assumes 1.')
            return 1

    return Draft(request, findings, count_gpus, progress)


def _check_allocation(plan: Plan) -> None:
    job, leave = os.environ["SLURM_JOB_ID"], "To submit a job instead, unset SLURM_JOB_ID."
    listed = slurm.Queue().find(job) if job.isdecimal() else None
    if not listed or listed.state != "RUNNING":
        raise Error(f"slurm: SLURM_JOB_ID names job {job}, which is not running. {leave}")
    fields = slurm.describe(job)
    if (nodes := int(fields["NumNodes"].partition("-")[0])) < plan.config.nodes:
        raise Error(f"nodes: the run needs {plan.config.nodes}, but this allocation has {nodes}. {leave}")


def _check_submission(script: str, findings: Findings) -> None:
    try:
        slurm.submit(script, test_only=True)
    except Error as error:
        # The trial also fails while nodes are down or busy, when the job itself would be queued.
        if not (found := re.search(r"allocation failure: (Requ\w+ node.*)", str(error))):
            raise
        findings.warn(f"slurm: the job cannot start as the cluster is now: {found[1]}.")


def _check_slurm(plan: Plan, findings: Findings, *, lenient: bool) -> None:
    for image in {stage.image for stage in plan.stages if stage.runtime == "apptainer" and stage.image}:
        if "://" not in image and not os.path.exists(image):
            findings.add(missing_file(image))
    example = example_run_dir(plan)
    with findings.collect():
        script = batch_script(plan, str(example.path), str(example.slurm_log))
        try:
            if in_allocation():
                _check_allocation(plan)
            else:
                check_request(plan, findings)
                _check_submission(script, findings)
        except Unreachable as error:
            if not lenient:
                raise
            findings.unchecked.append(str(error))


def check_site(
    plan: Plan, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool
) -> DirectExecutor | None:
    if plan.config.docker.options and any(stage.runtime == "docker" for stage in plan.stages):
        from containerrun.nodes.runtimes.docker.runtime import check_options

        check_options(plan.config.docker.options, findings)
    if plan.config.slurm:
        _check_slurm(plan, findings, lenient=lenient)
        return None
    executor = DirectExecutor(plan)
    check_nodes(executor, gpus, scans, findings, lenient=lenient)
    return executor


def _check_latest_is_not_read(plan: Plan, findings: Findings) -> None:
    """By the time that a rank opens such a path, the link leads to its own, empty directory."""
    link = str(links.usual(plan.config.run_root, links.LATEST, plan.identity))
    view = view_of(plan.config, plan.main_stage.runtime)
    for key, value in plan.settings.items():
        for word in (word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str)):
            path = view.meant(word.partition("=")[2] if word.startswith("--") else word)
            if key != "requires" and path.startswith(link + "/") and os.path.exists(path):
                findings.add(
                    f"{key}: {word} goes through `latest`, which will point at the new run. "
                    f"Write {os.path.relpath(os.path.realpath(path), os.path.realpath(plan.config.workspace))}, "
                    "or use ${previous_checkpoint}."
                )
                return


def given_checkpoint(plan: Plan, stage: Stage) -> Checkpoint:
    """The one that `--from-checkpoint` names. Raises Error if the trainer would not go on from it."""
    listing = Listing(plan, stage, example_run_dir(plan).facts(1, stage.name))
    checkpoint = listing.given(plan.from_checkpoint)
    if reason := listing.trainer.refusal(checkpoint, listing.setup):
        raise Error(f"{checkpoint.path}: {reason}")
    return checkpoint


def check(draft: Draft, plan: Plan, progress: Progress, *, lenient: bool = False) -> Checked:
    """Problems go to the draft's findings."""
    findings, example = draft.findings, example_run_dir(plan)
    plan = replace(plan, previous_checkpoint=previous_checkpoint(plan))
    plan = draft.select_shards(plan, seen_shards(plan))
    planned = make_plan(draft, plan, example.facts(10, plan.main_stage.name), progress)
    _check_latest_is_not_read(planned.plan, findings)
    if (stage := first_to_resume(plan)) and os.path.exists(plan.from_checkpoint) and not findings.problems:
        with findings.collect("--from-checkpoint: "):
            given_checkpoint(planned.plan, stage)
    return Checked(planned, check_site(planned.plan, plan.config.gpus, planned.scans, findings, lenient=lenient))
