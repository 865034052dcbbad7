"""Completes a finished run's record, links and hooks: by its driver or, failing that, by the next command."""

from collections.abc import Iterator
from contextlib import contextmanager

from containerrun.backends.registry import scheduler_for
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.code import outputs
from containerrun.errors import Error, Findings
from containerrun.finish import notify, retention
from containerrun.finish.hooks import run_hook
from containerrun.finish.promotion import promote_if_better
from containerrun.log import passed_over
from containerrun.plan.secrets import load_secrets
from containerrun.record import event_log, events, index
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.record.locks import Lock
from containerrun.record.provenance import is_ours, original_of
from containerrun.record.states import Outcome, State
from containerrun.secrets import hiding
from containerrun.secrets.references import Secrets
from containerrun.status.lost import recover
from containerrun.status.model import Status, keep_failure_lines

_HOOKS = {State.SUCCEEDED: "on_success", State.FAILED: "on_failure", State.LOST: "on_failure"}


@contextmanager
def _alone(run: RunDir) -> Iterator[None]:
    lock = Lock(run.closing_lock)
    run.reserve.unlink(missing_ok=True)  # on a full disk, this is the room for the last events
    lock.wait()
    try:
        yield
    finally:
        lock.release()


def _run_hook(run: RunDir, secrets: Secrets) -> None:
    history = read_history(run)
    status = Status(run, history)
    key = _HOOKS.get(status.state)
    if not key or history.hook_started or not getattr(run.plan.config, key):
        return
    # Recorded first: a hook may be cut short, but is never run twice.
    event_log.append(run, events.HookStarted(key))
    path, step = (history.checkpoint.path, history.checkpoint.step) if history.checkpoint else ("", 0)
    facts = run.facts(history.attempt, history.stage or "")._replace(checkpoint=path, checkpoint_step=step or 0)
    with run.hook_log.open("ab") as log:
        problem = run_hook(effective_plan(run, history), key, facts, status.as_json(), secrets, log)
    if (said := text_of(run.hook_log)) != (cleaned := hiding.clean(said, quoted=True)):
        write_whole(run.hook_log, cleaned)
    event_log.append(run, events.HookEnded(hook=key, problem=problem))


def _close(run: RunDir, outcome: Outcome, secrets: Secrets, at: str | None = None) -> None:
    history = read_history(run)
    if not history.outcome:
        with passed_over(OSError, Error):
            outcome = outputs.look_back(run, outcome)
        if outcome.state == State.SUCCEEDED:
            promote_if_better(run, history)
        keep_failure_lines(run, history, outcome.failure)
        event_log.append(run, events.RunEnded(*outcome, history.progress, at))
    # Another user's plan names the hooks to run and the folders to remove, so those wait for that user's next command.
    if not history.closed and is_ours(run):
        if not history.hook_started:
            notify.tell_of_ending(Status(run, read_history(run)), secrets)
        _run_hook(run, secrets)
        for old in retention.surplus_runs(run.plan.identity, run.plan.config.run_root, run.plan.config.keep):
            try:
                retention.remove_run(old)
                event_log.append(run, events.Pruned(str(old.path)))
            except OSError as error:
                event_log.append(run, events.Warned(f"keep: cannot remove {old.path}: {error.strerror}"))
        event_log.append(run, events.Closed())
    index.mark_closed(run)


def close(run: RunDir, outcome: Outcome, secrets: Secrets) -> None:
    with _alone(run):
        _close(run, outcome, secrets)


def _catch_up(status: Status) -> None:
    """Records the stages' endings and cleans up, in place of a driver that has died."""
    run, history, plan = status.run, status.history, effective_plan(status.run, status.history)
    scheduler_for(plan).cleanup(run, history)
    recovered = recover(run, history)
    for stage in (stage for stage in plan.stages if stage.name in history.active):
        succeeded, progress, listed = stage.name in recovered.finished, recovered.progress.get(stage.name), None
        with passed_over(Error):
            checkpoints = Checkpoints(run, history, stage)
            checkpoints.disown_others()
            if not stage.is_beside:
                checkpoints.record_newest((progress or {}).get("step"), succeeded=succeeded)
            listed = None if plan.is_remote else checkpoints.unrecorded()
        ended = events.StageEnded(stage=stage.name, succeeded=succeeded, progress=progress, checkpoints=listed)
        ended.reason = recovered.reasons.get(stage.name, "")
        event_log.append(run, ended)


def complete(status: Status) -> None:
    """Complete the record of a run that is no longer live. A record that we may not write is left as it is."""
    run = status.run
    if status.history.closed:
        index.mark_closed(run)
        return
    if original_of(run):  # the processes, containers and hooks are the original's
        return
    with passed_over(OSError), _alone(run):
        # Anything new means that someone else has completed it, and perhaps resumed it.
        if len(event_log.read(run)) == len(status.history.events):
            if not status.history.outcome:
                _catch_up(status)
            _close(run, status.outcome, load_secrets(run.plan, Findings()), status.ended_at)
