"""Plans a new run: reads its settings, counts its data, and checks everything on this machine."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from containerrun import limits
from containerrun.backends.registry import scheduler_class, scheduler_for
from containerrun.checkpoints.finding import Listing
from containerrun.code import hashes, outputs
from containerrun.code.git_record import GitState, read_git_state
from containerrun.code.listing import Source, list_source
from containerrun.code.named_data import names_data
from containerrun.config.placeholders import Late, plain
from containerrun.config.schema import Run, Stage
from containerrun.errors import Error, Findings, Unreachable
from containerrun.finish.notify import check_notify
from containerrun.finish.promotion import previous_checkpoint, seen_shards
from containerrun.gpu.nvml import NoDriver
from containerrun.operations.start.shared_outputs import check_saves_apart
from containerrun.plan import dotted_keys, preflight
from containerrun.plan.bind import LATE_NAMES, Binding, Facts, known_values, view_of
from containerrun.plan.data.selection import Selection
from containerrun.plan.data.shards import Progress, Scan, pinned_suffixes, shard_table
from containerrun.plan.draft import Draft
from containerrun.plan.model import Plan, Request, digest
from containerrun.plan.secrets import check_secrets, with_given
from containerrun.plan.usage import check_all_is_used, first_to_resume
from containerrun.record import index, links
from containerrun.record.layout import example_run_dir
from containerrun.secrets import hiding
from containerrun.secrets.references import Secrets
from containerrun.text import printable, some
from containerrun.trainers.base import Checkpoint


class Planned(NamedTuple):
    """A plan, with what goes into the run directory beside it and the secrets, which never do."""

    plan: Plan
    scans: dict[str, Scan]
    shard_table: str
    git: GitState
    secrets: Secrets
    selection: Selection
    source: Source | None = None
    """What a snapshot would copy."""
    code_from: Path | None = None
    """A run whose snapshot this one takes, in place of a new one."""
    is_rerun: bool = False
    """Whether it also takes that run's images."""


def _used_environment(draft: Draft, plan: Plan, findings: Findings) -> dict[str, str | None]:
    """Find every variable that a placeholder names, whether or not its value is needed yet."""
    config, scope = plan.config, Binding(plan, None, Facts()).scope()
    for key in ("on_success", "on_failure"):
        with findings.collect():
            scope.fill(getattr(config, key), key)
    templates = [*config.params.values(), *(config.build.command if config.build else [])]
    for stage in plan.stages:
        templates += [
            *stage.command,
            *stage.launcher_args,
            *stage.resume_args,
            *stage.env.values(),
            stage.checkpoint_glob,
        ]
    for template in templates:
        # A fault here is reported, with its key, by the stage's own check.
        with Findings().collect():
            scope.fill(template, "")
    return draft.scope.used_environment | scope.used_environment


def with_used_environment(draft: Draft, plan: Plan, findings: Findings) -> Plan:
    """Give the plan those of these variables that are set."""
    used = _used_environment(draft, plan, findings)
    return replace(plan, environment={name: value for name, value in used.items() if value is not None})


def check_text(what: str, text: str) -> None:
    try:
        if len(text.encode()) > limits.VALUE_BYTES:
            raise Error(f"{what} is over {limits.VALUE_BYTES:,} bytes. Put it in a file.")
    except UnicodeEncodeError:
        raise Error(f"{what} is not UTF-8 text, so it cannot be recorded. Rename or re-encode it.") from None


def planned_values(plan: Plan) -> dict[str, object]:
    scope = Binding(plan, plan.main_stage, Facts()).scope()
    values = known_values(scope, keep_late=True)
    unknown = [name for name, value in values.items() if isinstance(value, Late) and value == f"${{{name}}}"]
    late_names = [name for name in values if name not in scope.params and (name in LATE_NAMES or "." in name)]
    return {name: None if name in unknown else plain(v) for name, v in values.items() if name not in late_names}


def _make_plan(draft: Draft, plan: Plan, example: Facts, progress: Progress) -> Planned:
    """Finish the draft's plan. Problems go to the draft's findings."""
    findings, config = draft.findings, plan.config
    preflight.check_files(plan, findings)
    plan = replace(plan, train_tokens=draft.train_tokens, pinned_suffixes=pinned_suffixes(draft.scans))
    plan = with_used_environment(draft, plan, findings)
    secrets = check_secrets(plan, findings)
    plan = with_given(plan, secrets)
    for name, value in plan.environment.items():
        check_text(f"${name}", value)

    for stage in plan.stages if os.path.isdir(config.workspace) else ():
        with findings.collect():
            preflight.check_stage(plan, stage, example, draft.scans, findings, progress)
    if plan.rules.refuses_mistakes and not findings.problems:
        check_all_is_used(plan, plan.overrides, plan.args, config.workspace, findings)
    table = shard_table(draft.scans) if draft.scans else ""
    source = None
    if os.path.isdir(config.workspace):
        with findings.collect():
            source = list_source(plan)
            if source.unfrozen and config.snapshot:
                folders = printable(some(source.unfrozen))
                findings.warn(
                    f"snapshot: too large to copy, so edits reach the run: {folders}. Set a smaller workspace."
                )
    git = read_git_state(config.workspace, config.env_file, secrets, source)
    if git.warning:
        findings.warn(git.warning)
    if config.build and config.build.inputs and os.path.isdir(config.workspace) and not hashes.build_inputs(config):
        findings.add("build.inputs: no file matches, so a change would never be rebuilt. Correct the globs.")
    with findings.collect():
        preflight.check_steps(plan, findings)
        plan = replace(
            plan,
            values=planned_values(plan),
            settings=dotted_keys.settings(plan),
            fingerprint={"shards": digest(table)} | hashes.code_parts(config) | hashes.folder_part(config),
            git_commit=git.commit,
            left_out_of_diff={printable(name): why for name, why in git.left_out.items()},
        )
    if set(config.if_changed) == {"data"} and not (config.data or hashes.folder_part(config) or names_data(plan)):
        findings.warn("if_changed: no data is named, so nothing will ever count as a change. Set data.train.")
    return Planned(plan, draft.scans, table, git, secrets, draft.selection or Selection(draft.scans), source)


def new_draft(request: Request, findings: Findings, progress: Progress, *, lenient: bool = False) -> Draft:
    """Read the request's settings. If `lenient`, what cannot be reached is marked as not checked, not as a problem."""
    for text in (request.identity.file, *request.overrides, *request.args, request.from_checkpoint):
        check_text(f"the argument {os.fsencode(hiding.clean(text, quoted=True))[:40]!r}", text)

    def count_gpus(config: Run) -> int:
        try:
            return scheduler_class(config).setup.count_gpus(config, by_hand=request.node_rank is not None)
        except (NoDriver, Unreachable):
            if not lenient:
                raise
            findings.unchecked.append('gpus: how many "all" is. This plan assumes 1.')
            return 1

    return Draft(request, findings, count_gpus, progress)


def _check_latest_is_not_read(plan: Plan, findings: Findings) -> None:
    """Refuse a path through `latest`: by the time that a rank opens it, the link leads to the new, empty run."""
    link = str(links.usual(plan.config.run_root, links.LATEST, plan.identity))
    view = view_of(plan.config, plan.main_stage)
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


def _check_no_secret_has_gone(plan: Plan, findings: Findings) -> None:
    """Refuse if a `pass_env` variable that the last run had is unset. It was more likely forgotten than optional."""
    unset = [name for name in plan.config.pass_env if name not in plan.given_secrets]
    last = next(index.runs_of(plan.identity, plan.config.run_root), None) if unset else None
    if last and (gone := [name for name in unset if name in last.plan.given_secrets]):
        rest = ",".join(f'"{name}"' for name in plan.config.pass_env if name not in gone)
        findings.add(
            f"pass_env: the last run had {', '.join(gone)}, which is not set now. Set it, or put it in an env_file. "
            f"To go without from now on, start one run with --set 'pass_env=[{rest}]'."
        )


def given_checkpoint(plan: Plan, stage: Stage) -> Checkpoint:
    """Find the checkpoint that `--from-checkpoint` names. Raises Error if the trainer would not go on from it."""
    # There is no copy and there are no links yet. They will have what the workspace has.
    data = plan.config.data and replace(plan.config.data, pin=False)
    plan = replace(plan, config=replace(plan.config, snapshot=False, data=data))
    listing = Listing(plan, stage, example_run_dir(plan).facts(1, stage.name))
    checkpoint = listing.given(plan.from_checkpoint)
    if reason := listing.trainer.refusal(checkpoint, listing.setup):
        raise Error(f"{checkpoint.path}: {reason}")
    return checkpoint


def plan_new_run(draft: Draft, plan: Plan, progress: Progress) -> Planned:
    """Plan a run of today's settings and code. Problems go to the draft's findings."""
    findings, example = draft.findings, example_run_dir(plan)
    plan = replace(plan, previous_checkpoint=previous_checkpoint(plan))
    plan = draft.select_shards(plan, seen_shards(plan))
    planned = _make_plan(draft, plan, example.facts(10, plan.main_stage.name), progress)
    if hint := outputs.made_earlier(plan, "\n".join(map(str, findings.problems)), Path(plan.config.workspace)):
        findings.problems[-1] = findings.problems[-1].reworded(f"{findings.problems[-1]}\nhint: {hint}")
    check_notify(planned.plan, planned.secrets, findings)
    _check_no_secret_has_gone(planned.plan, findings)
    _check_latest_is_not_read(planned.plan, findings)
    if (stage := first_to_resume(plan)) and os.path.exists(plan.from_checkpoint) and not findings.problems:
        with findings.collect("--from-checkpoint: "):
            given_checkpoint(planned.plan, stage)
    check_saves_apart(planned.plan, findings)
    return planned._replace(plan=scheduler_for(planned.plan).known_hosts.with_spares(findings))
