"""Decides whether `--resume` may continue a run, and from which checkpoint."""

import os
from pathlib import Path

from msgspec.structs import replace

from containerrun.backends.base import Scheduler
from containerrun.backends.registry import scheduler_for
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.checkpoints.named_outputs import check_no_other_run_saves_there
from containerrun.checkpoints.ownership import check_place_is_still_free
from containerrun.checkpoints.saves import last_saved
from containerrun.checkpoints.set_aside import check_can_start_over
from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings
from containerrun.operations.resume import run_environment
from containerrun.operations.resume.revision import Revision, revise
from containerrun.operations.start import changes
from containerrun.plan.data.shards import Progress, Scan
from containerrun.plan.draft import Draft
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.paths import parse_mount
from containerrun.plan.preflight import check_files, check_stage, check_steps
from containerrun.plan.secrets import check_secrets
from containerrun.plan.usage import can_resume
from containerrun.record import index, links
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import RunDir
from containerrun.record.provenance import original_of
from containerrun.status.model import Status
from containerrun.trainers.base import Checkpoint

_START_ANEW = "start a new run without --resume, which can take --from-checkpoint PATH"


def _damage(plan: Plan, run: RunDir) -> str:
    """Word the refusal for a run whose plan cannot be read, if the links to it show that it is this identity's."""
    latest = links.usual(plan.config.run_root, links.LATEST, plan.identity)
    is_linked = (index.identity_folder(plan.identity) / run.id).is_symlink() or latest.resolve() == run.path.resolve()
    problem = f"--resume: the newest run's plan, {run.plan_file}, is damaged, closed to you, or of a later release."
    return f"{problem} Restore the file, or {_START_ANEW}." if is_linked else ""


def _other_home(plan: Plan, run: RunDir) -> str:
    if run.plan.identity == plan.identity or run.plan.identity[1:] != plan.identity[1:]:
        return ""
    is_other_project = os.path.exists(run.plan.file) and not os.path.samefile(run.plan.file, plan.file)
    if is_other_project and os.path.realpath(run.plan.config.run_root) == os.path.realpath(run.path.parent):
        return ""  # it shares this run_root
    return (
        f"--resume: {run.path} was started from {run.plan.file}, not {plan.file}, and its record holds the old paths. "
        f"Resume it with the project in its old place, or {_START_ANEW}."
    )


def check_nothing_is_missed(plan: Plan, latest: Status | None) -> None:
    """Refuse if `--resume` may mean a run that it cannot continue, rather than `latest` or a start from scratch."""
    root = Path(plan.config.run_root)
    for name in sorted(filter(index.RUN_ID.fullmatch, index.listing(root)), key=index.age_order, reverse=True):
        if latest and index.age_order(name) <= index.age_order(latest.run.id):
            break
        run = RunDir(root / name)
        if run.plan_file.exists() and (
            found := _other_home(plan, run) if links.identity_of(run) else _damage(plan, run)
        ):
            raise Error(found)
    if latest and not latest.history.started_at:
        raise Error(
            f"--resume: {latest.run.events} is empty or damaged, so it is not known how far the run came. "
            f"Restore the file, or {_START_ANEW}."
        )
    if latest and (original := original_of(latest.run)):
        raise Error(f"--resume: {latest.run.path} is a copy of {original}. Remove one of them, or {_START_ANEW}.")


def _check_nodes_agree(run: RunDir, stage: Stage, checkpoint: Checkpoint | None) -> None:
    """Refuse unless nodes that are started by hand, and so choose alone, would all take the same checkpoint."""
    plan, trainer = run.plan, trainer_of(stage)
    if not (can_resume(plan, stage) and (stage.checkpoint_glob or trainer.finds_checkpoints)):
        return
    fix = (
        "Start every node without --resume, and with --from-checkpoint PATH to go on from a checkpoint. For "
        "--resume to work, save to one folder that all the nodes see, outside ${run_dir}."
    )
    if not checkpoint:
        raise Error(f"--resume: node {plan.node_rank} has no whole checkpoint, and the others may have one. {fix}")
    prefix = (plan.tag or "").removesuffix(f"node{plan.node_rank}")
    for node in set(range(plan.config.nodes)) - {plan.node_rank}:
        # Only where run_root is shared can the others be seen.
        other = next(index.runs_of(plan.identity._replace(tag=f"{prefix}node{node}"), plan.config.run_root), None)
        if other and (history := read_history(other)).outcome and stage in other.plan.stages:
            theirs = Checkpoints(other, history, stage).choose().checkpoint
            if not theirs or theirs.step != checkpoint.step:
                what = f"would take {theirs.path}" if theirs else "has no whole checkpoint"
                raise Error(f"--resume: this node would take {checkpoint.path}, but node {node} {what}. {fix}")


def check_stages(
    run: RunDir, plan: Plan, stages: list[Stage], scans: dict[str, Scan], findings: Findings, code: Path | None
) -> None:
    """Give changed settings the checks of a new run. `code` is the snapshot that they will be run with."""
    if code:  # its links lead out of what a container would be said to see
        config = replace(plan.config, workspace=str(code), mounts=[*_absolute_mounts(plan), plan.config.workspace])
        plan = replace(plan, config=config)
    for stage in stages:
        with findings.collect():
            check_stage(plan, stage, run.facts(10, stage.name), scans, findings, lambda _: None)
    with findings.collect():
        check_steps(plan, findings)


def _absolute_mounts(plan: Plan) -> list[str]:
    return [str(parse_mount(plan.config.workspace, text)) for text in plan.config.mounts]


def plan_resume(latest: Status, draft: Draft, now: Plan, progress: Progress) -> Revision:
    """Check that a run can go on with `now`, the plan that runs.toml gives today. Problems go to the findings."""
    findings = draft.findings
    revision = revise(latest.run, latest.history, draft, now)
    if not findings.problems:
        saved = last_saved(latest.run, latest.history)
        revision = revision._replace(plan=scheduler_for(revision.plan).known_hosts.with_spares(findings, saved))
    run, history = revision.revised()
    plan = effective_plan(run, history)
    run_environment.for_resume(run, findings, takes_todays=draft.request.allow_changes)
    secrets = check_secrets(plan, findings)
    # Once the run has a checkpoint of its own, it no longer needs the one that it started from.
    check_files(replace(plan, from_checkpoint="") if history.checkpoint else plan, findings)
    data = plan.config.data if plan.train_tokens is not None else None
    scans = changes.check_shards_are_unchanged(run, findings, progress, data) if data else {}
    if not revision.new_code:
        changes.check_code_is_unchanged(run, history, findings)
    if revision.changes_the_work and not findings.problems:
        left = [stage for stage in plan.stages if stage.name not in history.finished]
        is_frozen = plan.config.snapshot and not revision.new_code
        check_stages(run, plan, left, scans, findings, run.code if is_frozen else None)
    return revision._replace(secrets=secrets, scans=scans)


def choose_checkpoints(revision: Revision, scheduler: Scheduler, findings: Findings) -> dict[str, Checkpoint | None]:
    """Find what each unfinished stage would go on from, and check that it may."""
    run, history = revision.revised()
    plan, unfinished, chosen = scheduler.plan, history.stages.keys() - history.finished, {}
    for stage in () if findings.problems else (stage for stage in plan.stages if stage.name in unfinished):
        with findings.collect():
            files = {} if findings.unchecked else scheduler.known_hosts.files_by_host(run, stage)
            hosts = [] if findings.unchecked else scheduler.known_hosts.machines(stage)
            checkpoints = Checkpoints(run, history, stage, files, hosts)
            chosen[stage.name] = checkpoint = checkpoints.choose().checkpoint
            check_place_is_still_free(plan, checkpoints)
            check_no_other_run_saves_there(plan, run)
            resumes = checkpoints.can_resume()
            if not (checkpoint and resumes):
                check_can_start_over(run, history, stage, checkpoints, hosts)
            if plan.is_spread_by_hand:
                _check_nodes_agree(run, stage, checkpoint)
            if checkpoint and stage.name in revision.history.finished and resumes:
                findings.warn(
                    f"stage {stage.name} goes on from {checkpoint.path}. To start it afresh, start a new run."
                )
            if stage.name == history.stage and (history.progress or {}).get("step") and not resumes:
                findings.warn(
                    f"stage {stage.name} is given no checkpoint, so it starts over unless it finds one by itself. "
                    "To give it one, set checkpoint_glob and resume_args, and add --allow-changes."
                )
    return chosen
