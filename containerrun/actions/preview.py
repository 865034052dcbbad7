"""What `up` would do, as the object that `plan --json` prints. It is made from the same plan that `up` runs."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from containerrun.actions import changes, preflight
from containerrun.actions.resume import choose_checkpoints
from containerrun.actions.start import latest_run
from containerrun.analysis.checkpoints import shown_step
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.backends.slurm.batch_script import batch_script
from containerrun.config.schema import Stage
from containerrun.driver.attempt import stage_gpus
from containerrun.errors import Busy, Error, Findings
from containerrun.gpu.cards import Gpu
from containerrun.nodes.machines.local import user_name
from containerrun.nodes.runtimes import apptainer
from containerrun.nodes.runtimes.base import Image, image_name
from containerrun.nodes.runtimes.docker.request import container_request
from containerrun.nodes.task import build_argv
from containerrun.plan.advice import advice
from containerrun.plan.bind import Binding, Facts, late
from containerrun.plan.draft import Draft
from containerrun.plan.make import load_secrets
from containerrun.plan.model import FORMAT, Plan, Request, trainer_of
from containerrun.plan.resuming import first_to_resume
from containerrun.plan.shards import Progress, Scan
from containerrun.record.history import effective_plan
from containerrun.record.layout import PRIVATE
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.trainers.base import Checkpoint

Json = dict[str, Any]


@dataclass
class _Seen:
    """What could be seen of the nodes: the first one's GPUs and images, and whether all will share the run."""

    gpus: list[Gpu] = field(default_factory=list)
    images: dict[str, Image] = field(default_factory=dict)
    shared: bool = True


def _look_at_nodes(executor: DirectExecutor | None, findings: Findings, *, share: bool) -> _Seen:
    seen = _Seen()
    # Asking again would only wait for a host that is down a second time.
    if not executor or (executor.is_remote and findings.unchecked):
        return seen
    plan, first = executor.plan, executor.nodes[executor.plan.nodes[0]]
    if plan.config.nodes > 1:
        seen.shared = executor.is_remote and executor.seems_shared()
    for stage in first.container_stages:
        with suppress(Error):
            if image := first.runtime(stage.runtime).find_image(stage):
                seen.images[image.name] = image
    with suppress(Error):
        if wanted := plan.config.gpus:
            try:
                free, count = executor.on_each(lambda node: node.free_gpus(wanted, share=share))[0]
                seen.gpus = free[:count]
            except Busy as busy:
                findings.warn(str(busy))
    return seen


def _container(binding: Binding, gpus: list[Gpu]) -> Json | list[str] | None:
    plan, stage, mounts = binding.plan, binding.stage, binding.view.mounts
    if stage.runtime == "apptainer":
        return apptainer.exec_argv(plan, mounts, stage.image, gpus=bool(stage.gpus), root=os.getuid() == 0)
    if stage.runtime == "host":
        return None
    uuids: list[str] = [gpu.uuid for gpu in stage_gpus(stage, gpus)] or ([late("gpus")] if stage.gpus else [])
    user = f"{os.getuid()}:{os.getgid()}"
    request = container_request(plan, late("run_dir"), image_name(stage), mounts, uuids, user, user_name(os.getuid()))
    return {name: value for name, value in request.items() if name not in ("labels", "environment", "healthcheck")}


def _assumed(binding: Binding) -> Json:
    """What the trainer supplies, where the user's keys do not."""
    stage, scope = binding.stage, Binding(binding.plan, binding.stage, Facts()).scope()
    assumed, trainer = binding.plan.assumed_for(stage), trainer_of(stage)
    folder = trainer.checkpoint_folder(binding.trainer_argv(scope, 0, 0)) or scope.text(assumed.checkpoint_folder, "")
    return {
        "args": [scope.text(word, "") for word in assumed.args],
        "resume_args": [scope.text(word, "") for word in assumed.resume_args],
        "env": {name: scope.text(value, "") for name, value in assumed.env.items()},
        "checkpoint_folder": None if stage.checkpoint_glob else folder or None,
        "notes": assumed.notes,
    }


def _stage(plan: Plan, stage: Stage, checkpoint: Checkpoint | None, seen: _Seen) -> Json:
    facts = Facts(checkpoint=checkpoint.path, checkpoint_step=shown_step(checkpoint) or 0) if checkpoint else Facts()
    binding = Binding(plan, stage, facts if seen.shared else facts._replace(sync_dir=""))
    nodes, scope, image = plan.nodes_of(stage), binding.scope(), seen.images.get(image_name(stage))
    return {
        "name": stage.name,
        "launcher": stage.launcher,
        "runtime": stage.runtime,
        "background": stage.background,
        "wait_for": stage.wait_for,
        "image": image_name(stage) or None,
        "image_id": image and image.id,
        "gpus": stage.gpus,
        "ranks": plan.ranks_of(stage),
        "commands": [process.argv for node in nodes for process in binding.processes(node)],
        "launcher_commands": [launcher.argv for node in nodes if (launcher := binding.launcher(node))],
        "env": {name: scope.text(value, name) for name, value in stage.env.items()},
        "trainer": trainer_of(stage).name,
        "assumed": _assumed(binding),
        "container": _container(binding, seen.gpus),
    }


def _describe(plan: Plan, scans: dict[str, Scan], checkpoints: dict[str, Checkpoint | None], seen: _Seen) -> Json:
    config = plan.config
    run_dir = f"{config.run_root}/{late('run_id')}"
    submits = config.slurm and not preflight.in_allocation()
    return {
        "format": FORMAT,
        **plan.identity._asdict(),
        "workspace": config.workspace,
        "run_root": config.run_root,
        "hosts": config.hosts,
        "gpus": [gpu._asdict() for gpu in seen.gpus],
        "values": plan.values,
        "settings": plan.settings,
        "params": list(config.params),
        "data": {
            split: {"pattern": getattr(config.data, split), "shards": len(scan.shards), "tokens": scan.tokens}
            for split, scan in scans.items()
        },
        "build": build_argv(Binding(plan, plan.main_stage, Facts())) if config.build else None,
        "stages": [_stage(plan, stage, checkpoints.get(stage.name), seen) for stage in plan.stages],
        "batch_script": batch_script(plan, run_dir, f"{run_dir}/{PRIVATE}/slurm.log") if submits else None,
    }


def _resumption(latest: Status, now: Plan, findings: Findings, progress: Progress, *, share: bool) -> Json:
    run, history = latest.run, latest.history
    plan = effective_plan(run, history)
    scans = changes.check_resumable(run, now, load_secrets(plan, findings), findings, progress)
    executor = preflight.check_site(plan, now.config.gpus, scans, findings, lenient=True)
    if executor and executor.is_remote and not findings.unchecked and not findings.problems:
        executor.on_each(lambda node: executor.find_who_shares(run, node))
    checkpoints = choose_checkpoints(run, history, executor, findings)
    found = _describe(plan, scans, checkpoints, _look_at_nodes(executor, findings, share=share))
    found["stages"] = [stage for stage in found["stages"] if stage["name"] not in history.finished]
    return found | {"resumes": run.label}


def _new_run(draft: Draft, plan: Plan, progress: Progress, *, share: bool) -> Json:
    planned, executor = preflight.check(draft, plan, progress, lenient=True)
    if draft.findings.problems:
        return {}
    plan, seen = planned.plan, _look_at_nodes(executor, draft.findings, share=share)
    checkpoints: dict[str, Checkpoint | None] = {}
    if plan.from_checkpoint and (stage := first_to_resume(plan)):
        checkpoints[stage.name] = preflight.given_checkpoint(plan, stage)
    found = _describe(plan, planned.scans, checkpoints, seen)
    if too_little := planned.selection.too_little:
        draft.findings.warn(f"`up` would skip this run: {too_little}.")
    if success := changes.last_success(plan):
        found |= {"last_success": success.label, "changes": changes.changes_since(success, planned, seen.images)}
    return found


def preview(request: Request, findings: Findings, progress: Progress, *, resume: bool, share: bool) -> Json | None:
    """None where the problems in the findings leave nothing sound to show."""
    draft = preflight.new_draft(request, findings, progress, lenient=True)
    plan = draft.plan()
    latest = Observer().status(run) if (run := latest_run(plan)) else None
    if latest and latest.is_live:
        findings.warn(f"{latest.run.label} is {latest.state}, so `up` would be refused.")
    if resume and latest and latest.state != State.SUCCEEDED:
        now = preflight.new_draft(changes.as_started(request, latest.run.plan), findings, progress, lenient=True).plan()
        found = _resumption(latest, now, findings, progress, share=share)
    else:
        if resume and latest:
            findings.warn(f"{latest.run.label} has already succeeded, so `up --resume` would do nothing.")
        found = _new_run(draft, plan, progress, share=share)
    for text in advice(plan):
        findings.warn(text)
    if plan.config.slurm:
        findings.unchecked.append("the nodes' GPUs and images, which are found inside the job.")
    found = {"resumes": None, "last_success": None, "changes": None} | found
    return None if findings.problems else found | {"warnings": findings.warnings, "unchecked": findings.unchecked}
