"""Telling someone that an unattended start was refused."""

import sys
from contextlib import suppress

from containerrun.driver.hooks import run_hook
from containerrun.errors import Error, Findings
from containerrun.plan.bind import Facts
from containerrun.plan.draft import Draft
from containerrun.plan.make import load_secrets
from containerrun.plan.model import FORMAT
from containerrun.record import events
from containerrun.record.history import Failure
from containerrun.record.status import JSON_KEYS


def report_refusal(draft: Draft, error: Error) -> str | None:
    """Run `on_failure` with a status that has no run directory. Returns what went wrong with the hook."""
    with suppress(Error):
        plan = draft.plan_for_hooks()
        if plan.config.on_failure:
            status = dict.fromkeys(JSON_KEYS) | {
                "format": FORMAT,
                "name": plan.name,
                "tag": plan.tag,
                "promoted": False,
            }
            status |= {"state": "failed", "failure": Failure("start", str(error))._asdict(), "ended_at": events.now()}
            nothing = Facts(*[""] * len(Facts._fields))
            return run_hook(plan, "on_failure", nothing, status, load_secrets(plan, Findings()), sys.stderr.fileno())
    return None
