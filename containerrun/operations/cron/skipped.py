"""Reports an unattended start that made no run, and remembers it for `schedule list`.

A night with no change, too little data or a run that is still live is silent, and exits 0. A refusal, an engine that
does not answer and cards that stay busy are printed, and run `on_failure`.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from containerrun.errors import Error, Findings
from containerrun.finish.hooks import run_hook
from containerrun.finish.notify import Notice, send
from containerrun.log import passed_over
from containerrun.plan.bind import Facts
from containerrun.plan.draft import Draft
from containerrun.plan.model import JSON_FORMAT, Identity, Plan
from containerrun.plan.secrets import load_secrets
from containerrun.record import events, index, links
from containerrun.record.layout import text_of, write_whole
from containerrun.record.states import Failure
from containerrun.secrets import hiding
from containerrun.status.model import JSON_KEYS


class NoStart(NamedTuple):
    time: str
    outcome: str
    """skipped or refused."""
    reason: str


def _note(identity: Identity) -> Path:
    return index.state_folder() / "cron" / identity.key


def remember(identity: Identity, outcome: str, reason: str) -> None:
    with passed_over(OSError):
        _note(identity).parent.mkdir(parents=True, exist_ok=True)
        write_whole(_note(identity), json.dumps(NoStart(events.now(), outcome, reason)))


def last_no_start(identity: Identity) -> NoStart | None:
    with suppress(ValueError, TypeError):
        return NoStart(*json.loads(text_of(_note(identity))))
    return None


def _plan_with_hook(identity: Identity, draft: Draft | None) -> Plan | None:
    """Find a plan that names the hooks: today's, or the last run's if runs.toml itself is broken."""
    with passed_over(Error):
        if draft:
            return draft.plan_for_hooks()
    runs = index.newest_first([index.identity_folder(identity)])
    return next((run.plan for run in runs if links.identity_of(run) == identity), None)


def report_refusal(identity: Identity, draft: Draft | None, message: str) -> str | None:
    """Notify, and run `on_failure` with a status that has no run directory. Returns what went wrong with that."""
    plan = _plan_with_hook(identity, draft)
    secrets = load_secrets(plan, Findings()) if plan else None  # which makes them known to `clean`
    remember(identity, "refused", message := hiding.clean(message))
    if not plan or secrets is None:
        return None
    problem = send(plan, Notice(f"{identity} was refused", message, "failure"), secrets)
    if not plan.config.on_failure:
        return problem
    status = dict.fromkeys(JSON_KEYS) | {"format": JSON_FORMAT, "name": plan.name, "tag": plan.tag, "promoted": False}
    status |= {"state": "failed", "failure": asdict(Failure("start", message)), "ended_at": events.now()}
    plan, nothing = replace(plan, previous_checkpoint=""), Facts(*[""] * len(Facts._fields))
    return run_hook(plan, "on_failure", nothing, status, secrets, sys.stderr.fileno()) or problem
