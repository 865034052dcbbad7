"""Reads the shards that a stage has made, for a run with `data.after`.

If that stage is in the background, the first later stage that starts ranks or names a value such as `${max_steps}`
waits for it. With `hosts`, the shards are counted on the driver's machine, and then looked for on each host. With
`data.only_new` and too little that is new, the later stages are left out, and the run succeeds unpromoted.
"""

from functools import partial

from msgspec.structs import replace

from containerrun.backends.base import Executor
from containerrun.config.placeholders import Late
from containerrun.config.schema import Data, Stage
from containerrun.driver.monitor import Monitor
from containerrun.errors import Findings
from containerrun.finish.promotion import seen_shards
from containerrun.plan import preflight
from containerrun.plan.bind import LATE_NAMES, Binding, Facts, stage_names
from containerrun.plan.data.selection import select
from containerrun.plan.data.shards import pinned_suffixes, read_data, shard_table
from containerrun.plan.model import Plan, launcher_of
from containerrun.record import event_log, events, pinning
from containerrun.record.layout import PRIVATE, RunDir
from containerrun.record.processes import this_host


def uses_data(plan: Plan, stage: Stage, facts: Facts) -> bool:
    binding = Binding(plan, stage, facts)
    names = [*LATE_NAMES, *stage_names(plan)]
    scope = binding.scope(**dict.fromkeys(names, 0))
    values = [*binding.trainer_argv(scope, 0, 0), *(scope.text(value, "env") for value in stage.env.values())]
    return launcher_of(stage).starts_ranks or any(isinstance(value, Late) for value in values)


def take_data(run: RunDir, plan: Plan, data: Data, executor: Executor, monitor: Monitor) -> bool:
    """Count, check and pin the shards. Returns False if there is too little to train on."""
    findings = Findings()
    config = replace(plan.config, workspace=run.data_folder)
    scans = read_data(config.workspace, replace(data, settle=0.0), findings, lambda _: None)
    selection = select(replace(plan, config=config), scans, seen_shards(plan), findings)
    if findings.problems and executor.remote.needs_sync():
        findings.add(f"data.after: the shards are read on {this_host()}. Start the run on one of its hosts.")
    findings.refuse()
    for warning in findings.warnings:
        event_log.append(run, events.Warned(warning))
    if selection.too_little:
        event_log.append(run, events.TooLittleData(selection.too_little))
        event_log.append(run, events.Note(f"skipped the remaining stages: {selection.too_little}"))
        return False
    scans = selection.scans
    tokens = scans["train"].tokens if "train" in scans else 0
    plan = replace(plan, train_tokens=tokens, pinned_suffixes=pinned_suffixes(scans))
    preflight.check_steps(plan, findings)
    for stage in plan.stages:
        preflight.check_stage(plan, stage, run.facts(1, stage.name), scans, findings, lambda _: None)
    monitor.when_reachable(plan.nodes, partial(executor.remote.check_shards, scans, findings))
    findings.refuse()
    pinning.write_shards(run, scans, shard_table(scans))
    pinning.write_seen(run, selection)
    if nodes := executor.remote.needs_sync():
        monitor.when_reachable(nodes, partial(executor.remote.push, [f"{PRIVATE}/{run.pinned.name}"]))
    event_log.append(run, events.DataRead(train_tokens=plan.train_tokens, pinned_suffixes=plan.pinned_suffixes))
    return True
