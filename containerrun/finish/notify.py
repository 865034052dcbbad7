"""Tells the Apprise URLs of `notify` of endings, retries and hangs. The URLs are secrets, and are never recorded.

A message has the run, the cause and its hint, the host and the run directory, but no log lines. The URLs reach the
ranks only if `pass_env` names them too. A service that fails earns a warning, and changes no outcome.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

from containerrun.errors import Error, Findings
from containerrun.extras import how_to_install
from containerrun.log import passed_over
from containerrun.plan.model import Plan
from containerrun.plan.secrets import load_secrets
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir
from containerrun.record.processes import this_host
from containerrun.record.states import Failure, State
from containerrun.secrets import hiding
from containerrun.secrets.references import Secrets
from containerrun.status.model import Status
from containerrun.text import duration, printable

# A process of its own: it can be given a time limit, and the driver stays small. It prints the names that failed.
_SENDER = """
import json, sys, apprise
urls, notice = json.load(sys.stdin)
failed = []
for name, url in urls.items():
    services = apprise.Apprise()
    if not (services.add(url) and (not notice or services.notify(**notice, body_format="text"))):
        failed.append(name)
print(json.dumps(failed))
"""
_TYPES = {State.SUCCEEDED: "success", State.STOPPED: "info"}


@cache
def _sender_thread(_pid: int) -> ThreadPoolExecutor:
    """Returns this process's sending thread. A driver is a fork, and has none of its parent's threads."""
    return ThreadPoolExecutor(1)


class Notice(NamedTuple):
    title: str
    body: str
    notify_type: str


def _ask_apprise(plan: Plan, urls: dict[str, str], notice: Notice | None) -> list[str]:
    """Sends a notice, or with none only parses the URLs. Returns the names that failed: errors may quote a URL."""
    limit = plan.config.hook_timeout if notice else 120
    given = json.dumps([urls, notice and notice._asdict()]).encode()
    try:
        done = subprocess.run(
            [sys.executable, "-c", _SENDER], input=given, capture_output=True, cwd="/", timeout=limit, check=True
        )
        return list(json.loads(done.stdout))
    except subprocess.TimeoutExpired:
        raise Error(f"notify: no answer within {duration(limit)} (hook_timeout).") from None
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise Error(f"notify: Apprise could not be run. Install it:\n  {how_to_install('notify')}") from None


def check_notify(plan: Plan, secrets: Secrets, findings: Findings) -> None:
    """Refuses a run whose `notify` could not be sent, since a failure at night would then go untold."""
    if not (names := plan.config.notify):
        return
    if not find_spec("apprise"):
        findings.add(f"notify needs apprise, from the extra `notify`. Install it:\n  {how_to_install('notify')}")
        return
    for name in (name for name in names if not secrets.get(name)):
        findings.add(f"notify: {name} is not set. Put {name}=URL in the env_file, or export it.")
    with findings.collect():
        for name in _ask_apprise(plan, {name: secrets[name] for name in names if secrets.get(name)}, None):
            findings.add(f"notify: {name} does not hold an Apprise URL, such as slack://... or ntfys://... Correct it.")


def send(plan: Plan, notice: Notice, secrets: Secrets) -> str | None:
    """Sends a notice, and returns what went wrong, if anything did."""
    if not (names := plan.config.notify):
        return None
    urls = {name: secrets.get(name, "") for name in names}
    try:
        failed = _ask_apprise(plan, urls, notice._replace(body=hiding.clean(printable(notice.body))))
    except Error as error:
        return str(error)
    return f"notify: {', '.join(failed)} could not be told. Check the URL and the network." if failed else None


def _tell(run: RunDir, what: str, lines: list[str], notify_type: str, secrets: Secrets) -> Future[None]:
    """Sends a notice in the background, so that a slow service holds up no retry."""
    notice = Notice(f"{run.plan.identity} {what}", "\n".join([*lines, f"{this_host()}:{run.path}"]), notify_type)

    def deliver() -> None:
        if problem := send(run.plan, notice, secrets):
            with passed_over(OSError):
                event_log.append(run, events.Warned(problem))

    return _sender_thread(os.getpid()).submit(deliver)


def _cause(failure: Failure | None) -> list[str]:
    if not failure:
        return []
    return [failure.message + (f" ({failure.cause})." if failure.cause else "."), *filter(None, [failure.hint])]


def tell_of_retry(run: RunDir, failure: Failure | None, delay: float, secrets: Secrets) -> None:
    if run.plan.config.notify:
        _tell(run, f"will retry in {duration(delay)}", _cause(failure), "warning", secrets)


def tell_of_requeue(run: RunDir, failure: Failure | None, secrets: Secrets) -> None:
    if run.plan.config.notify:
        _tell(run, "was requeued", _cause(failure), "warning", secrets).result()


def tell_of_stall(run: RunDir, message: str) -> None:
    """Reports what may be a hang, in a run that goes on."""
    if run.plan.config.notify:
        _tell(run, "may have stalled", [message], "warning", load_secrets(run.plan, Findings()))


def tell_of_ending(status: Status, secrets: Secrets) -> None:
    """Reports the run's ending, and returns when this and all earlier notices have been sent."""
    if not status.run.plan.config.notify:
        return
    progress = status.progress or {}
    figures = [f"step {progress['step']}"] if progress.get("step") is not None else []
    figures += [f"{name} {progress[name]:.4f}" for name in ("loss", "val_loss") if progress.get(name) is not None]
    summary = ", ".join([f"After {duration(status.elapsed_seconds)}", *figures]) + "."
    lines = [*_cause(status.failure), *filter(None, [status.reason]), summary]
    lines += [f"It ended early: {status.ended_early}."] if status.ended_early else []
    lines += [f"It was not promoted: {why}."] if (why := status.history.passed_over) else []
    what = "was lost" if status.state == State.LOST else status.state.value
    _tell(status.run, what, lines, _TYPES.get(status.state, "failure"), secrets).result()
