"""Describes what `up` would do, as the object that `plan --json` prints, from the same plan that `up` runs."""

from typing import Any

from containerrun.backends.base import Placement
from containerrun.checkpoints.choosing import shown_step
from containerrun.config.schema import Stage
from containerrun.errors import Findings
from containerrun.gpu.cards import Gpu, GpuRequest
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.nodes.stage_cards import cards_of
from containerrun.nodes.task_files import build_argv
from containerrun.operations.resume.checks import check_nothing_is_missed
from containerrun.operations.start import changes, preflight
from containerrun.operations.start.planning import Planned, given_checkpoint
from containerrun.operations.start.up import latest_run
from containerrun.plan.advice import advice
from containerrun.plan.beside import trainer_for
from containerrun.plan.bind import Binding, Facts, late
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import JSON_FORMAT, Plan, Request, trainer_of
from containerrun.plan.usage import first_to_resume
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.trainers.base import Checkpoint

Json = dict[str, Any]


def _container(binding: Binding, gpus: list[Gpu]) -> Json | list[str] | None:
    stage = binding.stage
    uuids: list[str] = [gpu.uuid for gpu in cards_of(binding.plan, stage, gpus)] or (
        [late("gpus")] if stage.gpus else []
    )
    return runtime_class(stage.runtime).describe(binding, uuids)


def _assumed(binding: Binding) -> Json:
    """Describe what the trainer supplies, where the user's keys do not."""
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


def _stage(plan: Plan, stage: Stage, checkpoint: Checkpoint | None, placement: Placement) -> Json:
    facts = Facts(checkpoint=checkpoint.path, checkpoint_step=shown_step(checkpoint) or 0) if checkpoint else Facts()
    binding = Binding(plan, stage, facts if placement.shared else facts._replace(sync_dir=""))
    nodes, scope, image = plan.nodes_of(stage), binding.scope(), placement.images.get(stage.image_name)
    return {
        "name": stage.name,
        "launcher": stage.launcher,
        "runtime": stage.runtime,
        "background": stage.background,
        "service": stage.service,
        "own_node": stage.own_node,
        "on_checkpoint": trainer_for(plan.stages, stage).name if stage.on_checkpoint else None,
        "wait_for": stage.wait_for,
        "image": stage.image_name or None,
        "image_id": image and image.id,
        "gpus": stage.gpus,
        "ranks": plan.ranks_of(stage),
        "commands": [process.argv for node in nodes for process in binding.processes(node)],
        "launcher_commands": [
            one.argv for n in nodes if (one := binding.launcher(n)) and not binding.torchrun_variables(n)
        ],
        "env": {name: scope.text(value, name) for name, value in stage.env.items()},
        "trainer": trainer_of(stage).name,
        "assumed": _assumed(binding),
        "container": _container(binding, placement.gpus),
    }


def _describe(checked: preflight.Checked, placement: Placement) -> Json:
    plan, config, scans, checkpoints = checked.plan, checked.plan.config, checked.work.scans, checked.checkpoints
    return {
        "format": JSON_FORMAT,
        **plan.identity._asdict(),
        "workspace": config.workspace,
        "snapshot": config.snapshot,
        "run_root": config.run_root,
        "hosts": placement.hosts,
        "gpus": [gpu._asdict() for gpu in placement.gpus],
        "values": plan.values,
        "settings": plan.settings,
        "params": list(config.params),
        "data": {
            split: {"pattern": getattr(config.data, split), "shards": len(scan.shards), "tokens": scan.tokens}
            for split, scan in scans.items()
        },
        "build": build_argv(Binding(plan, plan.main_stage, Facts())) if config.build else None,
        "stages": [_stage(plan, stage, checkpoints.get(stage.name), placement) for stage in plan.stages],
        "batch_script": placement.batch_script,
        "manifest": placement.manifest,
    }


def _outlook(checked: preflight.Checked, findings: Findings, *, share: bool) -> Json:
    work = checked.work
    if findings.problems and isinstance(work, Planned):
        return {}
    placement = checked.scheduler.dry_run(GpuRequest(checked.gpus, share), findings)
    if isinstance(work, Planned) and work.plan.from_checkpoint and (loader := first_to_resume(work.plan)):
        checked = checked._replace(checkpoints={loader.name: given_checkpoint(work.plan, loader)})
    found = _describe(checked, placement)
    if not isinstance(work, Planned):
        finished = work.revised()[1].finished
        stages = [stage for stage in found["stages"] if stage["name"] not in finished]
        return found | {"stages": stages, "resumes": work.run.label}
    if too_little := work.selection.too_little:
        findings.warn(f"`up` would skip this run: {too_little}.")
    if success := changes.last_success(work.plan):
        found |= {"last_success": success.label, "changes": changes.changes_since(success, work, placement.images)}
    return found


def preview(request: Request, findings: Findings, progress: Progress, *, share: bool) -> Json | None:
    """Describe what `up` would do with the request. None where its problems leave nothing sound to show."""
    notes = []

    def to_resume(plan: Plan) -> Status | None:
        latest = Observer().status(run) if (run := latest_run(plan)) else None
        if request.resume:
            check_nothing_is_missed(plan, latest)
        if latest and latest.is_live:
            notes.append(f"{latest.run.label} is {latest.state}, so `up` would be refused.")
        if request.resume and latest and latest.state == State.SUCCEEDED and not request.from_stage:
            notes.append(f"{latest.run.label} has already succeeded, so `up --resume` would do nothing.")
            return None
        return latest if request.resume else None

    checked = preflight.Preflight(request, findings, progress, lenient=True).check(to_resume)
    found = _outlook(checked, findings, share=share)
    for text in [*notes, *advice(checked.plan)]:
        findings.warn(text)
    found = {"resumes": None, "last_success": None, "changes": None} | found
    return None if findings.problems else found | {"warnings": findings.warnings, "unchecked": findings.unchecked}
