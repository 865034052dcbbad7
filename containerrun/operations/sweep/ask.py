"""Gives a trial the values that TPE chooses, just before it starts. A driver runs this module as a process."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from optuna.trial import TrialState

from containerrun.config.objective import Objective, parse
from containerrun.errors import Error, Findings
from containerrun.operations.resume.checks import check_stages
from containerrun.operations.start.launch import write_host_meta
from containerrun.operations.start.planning import new_draft, planned_values, with_used_environment
from containerrun.operations.sweep import study
from containerrun.operations.sweep.trials import Overrides, overrides_of, values_in
from containerrun.plan import dotted_keys
from containerrun.plan.assume import with_assumptions
from containerrun.plan.data.shards import parse_shard_table
from containerrun.plan.model import Plan, Request
from containerrun.record import event_log, events
from containerrun.record.history import read_history
from containerrun.record.index import TrialFinder
from containerrun.record.layout import RunDir, text_of, write_plan
from containerrun.record.locks import Lock
from containerrun.record.states import State
from containerrun.secrets.references import labels_in
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.status.observer import Observer


def told_of(status: Status, objective: Objective) -> study.Told | None:
    """Describe a trial to the sampler. Only a success or a loser has a score, whatever a failed one had printed."""
    history = status.history
    if not (trial := history.last(events.Trial)) or history.is_undecided:
        return None
    values, has_lost = values_in(trial.overrides), bool(history.called_off and history.called_off.is_loser)
    if status.is_live and not has_lost:
        return study.Told(values, TrialState.RUNNING)
    if not (has_lost or status.state == State.SUCCEEDED) or (value := score.score(status, objective)) is None:
        return study.Told(values, TrialState.FAIL)
    state = TrialState.PRUNED if has_lost else TrialState.COMPLETE
    return study.Told(values, state, objective.cost(value), (status.progress or {}).get("step") or 0)


def _with_changes(stored: Any, before: Any, after: Any) -> Any:
    """Change in `stored` only what differs between two readings, since a reading also depends on when it is made."""
    if repr(before) == repr(after):
        return stored
    if isinstance(stored, Struct):
        parts = {name: [getattr(it, name) for it in (stored, before, after)] for name in stored.__struct_fields__}
        return replace(stored, **{name: _with_changes(*three) for name, three in parts.items()})
    if isinstance(stored, list) and stored and isinstance(stored[0], Struct):
        return [_with_changes(*three) for three in zip(stored, before, after, strict=True)]
    return after


@contextmanager
def _environment_of(plan: Plan) -> Iterator[None]:
    own = dict(os.environ)
    os.environ.update({name: value for name, value in plan.environment.items() if not labels_in(value)})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(own)


def _replanned(run: RunDir, old: Overrides, new: Overrides) -> Plan:
    """Make and check the run's plan with other values, from its own record and not from today's runs.toml."""
    stored, findings = run.plan, Findings()
    request = Request(stored.identity, (), tuple(stored.args), rules=stored.rules)
    request = request._replace(document={"runs": {stored.name: stored.table}})
    before = new_draft(request, findings, lambda _: None).plan()
    changed = tuple(override for override in new if override not in old)
    after = (draft := new_draft(request._replace(overrides=changed), findings, lambda _: None)).plan()
    overrides = [dict(zip(old, new, strict=True)).get(override, override) for override in stored.overrides]
    config = _with_changes(stored.config, before.config, after.config)
    plan = replace(stored, config=config, table=after.table, overrides=overrides, environment=after.environment)
    frozen = replace(plan, config=replace(config, workspace=run.working_folder))
    plan = replace(plan, assumed=with_assumptions(frozen, draft.gpu_count).assumed)
    plan = with_used_environment(draft, plan, findings)
    scans = parse_shard_table(text_of(run.shards))
    check_stages(run, plan, plan.stages, scans, findings, run.code if config.snapshot else None)
    findings.refuse()
    values = planned_values(plan)
    return replace(plan, values=values, settings=dotted_keys.settings(plan))


def _is_under_way(status: Status) -> bool:
    """Tell whether a trial will end without this one's help. One that is still queued may need this one's cards."""
    has_driver = any(isinstance(event, events.DriverStarted) for event in status.history.since(events.Trial))
    return status.is_live and (has_driver or status.state != State.QUEUED) and status.history.driver is not None


def ask(run: RunDir, pause: Callable[[float], object] = time.sleep) -> None:
    """Rewrite the trial's plan with its values. `pause` may raise, if the trial has been stopped."""
    trial, observer = read_history(run).trial, Observer()
    assert trial and trial.question
    question = trial.question
    sweep, number = run.plan.identity._replace(tag=trial.sweep), int((run.plan.tag or "").rpartition(".")[2])
    last = number - question.lag if question.lag else math.inf
    siblings = [other for own, other in TrialFinder(sweep, run.path.parent).newest().items() if own <= last]
    statuses = observer.statuses(siblings) if question.lag else []
    while statuses := list(filter(_is_under_way, statuses)):
        pause(0.25)
        statuses = observer.statuses(status.run for status in statuses)
    lock = Lock(run.path.parent / f".starting.ask.{sweep.key}")
    lock.wait()  # so that trials which start together know of each other's values
    try:
        statuses, stated = observer.statuses(siblings), run.plan.config.objective
        objective = parse(stated) if stated else score.objective_of(statuses)
        try:
            score.check_given([status for status in statuses if not status.is_live], objective)
        except Error as error:
            if not stated:
                raise
            event_log.append(run, events.CalledOff(f"not started: {error}"))
            return
        told = [one for status in statuses if (one := told_of(status, objective))]
        values = study.propose(question.space, question.seed, number, told, values_in(trial.overrides))
        with _environment_of(run.plan):
            plan = _replanned(run, tuple(trial.overrides), overrides := overrides_of(values))
        pause(0)
        write_plan(run, plan)
        run.plan = plan
        event_log.append(run, events.Trial(trial.sweep, list(overrides), trial.batch, trial.stop_losers))
        write_host_meta(run)
    finally:
        lock.release()


if __name__ == "__main__":
    try:
        ask(RunDir(sys.argv[1]))
    except Error as error:
        sys.exit(" ".join(str(error).split()))
