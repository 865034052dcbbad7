"""Runs the command that was typed on another machine, with what it needs from this one."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from containerrun.backends.transports import transport_for
from containerrun.cli import options, routing
from containerrun.cli.messages import Messages, result, result_json
from containerrun.cli.relay import Relay
from containerrun.config import adhoc
from containerrun.config.merge import load_run, params_of, read_runs
from containerrun.errors import Error, Failed, Findings, Unreachable
from containerrun.operations.sweep import space
from containerrun.operations.sweep.trials import expand
from containerrun.parallel import in_parallel
from containerrun.plan.model import JSON_FORMAT, Identity, Request
from containerrun.remote import known
from containerrun.remote.host import RemoteHost, connect, write_all
from containerrun.remote.shipping import RunOutline, Shipment, outline_of, variables_for

_SEND_CODE = ("up", "plan", "sweep", "run", "shell", "debug", "install", "doctor")
_READ_STDIN = ("shell", "debug", "exec")
_OF_THE_TERMINAL = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")
_PATIENCE_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 30


def _without(words: list[str], flags: tuple[str, ...], value: str | None) -> list[str]:
    """Take out an option that means something only on this machine."""
    for place, word in enumerate(words if value is not None else ()):
        if word == "--":
            break
        if word in flags and words[place + 1 : place + 2] == [value]:
            return words[:place] + _without(words[place + 2 :], flags, value)
        if any(word == flag + "=" * flag.startswith("--") + str(value) for flag in flags):
            return words[:place] + _without(words[place + 1 :], flags, value)
    return words


def ask_hosts(addresses: Iterable[str], words: list[str]) -> dict[str, Any]:
    """Run a command that prints JSON on each host at once, with no prompt. One that does not answer gives why."""

    def ask(address: str) -> Any:
        said = bytearray()
        try:
            with connect(address, lambda _: None, patience=_PATIENCE_SECONDS) as host:
                host.call(words, None, out=said.extend)
            return json.loads(said)
        except Error as error:
            return str(error)
        except ValueError:
            return f"{host.name} could not list its runs."

    return dict(zip(addresses := sorted(addresses), in_parallel(ask, addresses), strict=True))


def unreachable_json(host: str, run: known.KnownRun, why: str) -> dict[str, Any]:
    """Return the status of a run whose host does not answer."""
    name, _, tag = run.label.partition(":")
    unknown = "stage attempt started_at ended_at failure progress eta_seconds silent_seconds checkpoint slurm_job"
    found = {"format": JSON_FORMAT, "name": name, "tag": tag or None, "id": run.id, "run_dir": run.path}
    found |= {"state": "unreachable", "reason": why, "on": host}
    return found | dict.fromkeys(unknown.split())


class _MarkedLog:
    """Prints the output of `logs --marks`, and keeps the marks from which a new connection goes on."""

    def __init__(self) -> None:
        self.marks: dict[str, Any] = {}
        self.pending = bytearray()

    def __call__(self, data: bytes) -> None:
        self.pending += data
        while (end := self.pending.find(b"\n") + 1) > 0:
            count, marks = json.loads(self.pending[:end])
            if len(self.pending) < end + count:
                return
            write_all(1, bytes(self.pending[end : end + count]))
            self.marks |= marks
            del self.pending[: end + count]


class Forward:
    def __init__(self, ctx: click.Context, address: str) -> None:
        self._address, self._command, self._params = address, ctx.command.name or "", ctx.params
        self._args = ctx.meta.get("args", ctx.params.get("args", ()))
        self._file = options.config_file() if self._params.get("name") else options.optional_config_file()
        self._messages = Messages(quiet=bool(ctx.params.get("cron")))
        given = ctx.find_root().params
        self._words = _without(_without(sys.argv[1:], ("--on",), given["on"]), ("-c", "--config"), given["config"])
        self._connected_at, self._was_signalled, self._is_search = 0.0, False, False

    def _known_runs(self, reference: str = "") -> list[known.KnownRun]:
        """List the runs there that the reference, or else the command, may mean, newest last."""
        references = [reference] if reference else routing.references_in(self._params) or ["*"]
        name = transport_for(self._address).name
        runs = (run for host in known.hosts(self._file) if host.name == name for run in host.runs)
        return sorted((run for run in runs if any(map(run.matches, references))), key=lambda run: run.started)

    def _requests(self) -> list[Request]:
        """List the runs of runs.toml whose code or secrets the command may need."""
        params, file = self._params, self._file
        overrides = params.get("overrides", ())
        if self._command == "run":
            table = {"workspace": os.getcwd().replace("${", "$${"), "runtime": "host", "command": list(params["cmd"])}
            identity = Identity(str(file or Path.cwd() / "runs.toml"), adhoc.NAME, None)
            return [Request(identity, overrides, document={"runs": {adhoc.NAME: table}})]
        if file and params.get("name") and self._command in _SEND_CODE:
            request = options.request_of(params["name"], overrides, args=tuple(self._args))
            if self._command != "sweep":
                return [request]
            table = load_run(file, request.identity.name, overrides, Findings())
            sweep: Any = table.get("sweep", {})
            self._is_search = space.is_search(sweep) and not params["grid"]
            if self._is_search:
                trials = [one for _, one in space.examples(space.read_search(sweep, overrides, params_of(table)).space)]
            else:
                trials = expand(sweep, params["grid"], params_of(table))
            # Trials that differ only in numbers name the same files.
            kinds = {re.sub(r"=[-+\d.e_]+\0", "", "\0".join([*trial, ""])): trial for trial in trials}
            return [request._replace(overrides=(*overrides, *trial)) for trial in kinds.values()]
        with suppress(Error):
            names = {run.label.partition(":")[0] for run in self._known_runs()}
            if file and (self._command in _SEND_CODE or routing.references_in(params) is not None):
                defined = read_runs(file, Findings())[1]
                wanted = (name for name in defined if self._command in _SEND_CODE or name in names)
                return [Request(Identity(str(file), name, None)) for name in wanted]
        return []

    def _send(self, host: RemoteHost, outlines: list[RunOutline]) -> None:
        """Send the code, and refuse a run whose data the host lacks."""
        findings, sent = Findings(), set()
        for_cron = self._command == "install"
        for plan, _, data in outlines if self._command in _SEND_CODE else ():
            if for_cron and not (self._params["name"] or plan.config.schedule):
                continue
            # Trials and schedules may each name other data. Of a whole file's runs, only the code matters.
            if self._command == "sweep" or for_cron or plan.config.workspace not in sent:
                sent.add(plan.config.workspace)
                Shipment(self._file, plan, data, for_cron=for_cron).send(host, self._messages.progress, findings)
        if not sent and self._file and self._file.exists() and routing.references_in(self._params) is None:
            Shipment(self._file).send(host, self._messages.progress, findings)
        self._messages.clear()
        for warning in findings.warnings:
            self._messages.warn(warning)
        if self._command not in ("shell", "doctor"):
            findings.refuse()

    def _label(self) -> str:
        """Return the name and tag of the run that the command starts, if it starts one."""
        params = self._params
        if self._command in ("up", "sweep") and not params.get("dry_run"):
            return str(options.request_of(params["name"], tag=params.get("sweep_name", params.get("tag"))).identity)
        if self._command in ("rerun", "continue"):
            origin = runs[-1].label if (runs := self._known_runs()) else params["run"]
            return f"{name}:{params['tag']}" if (name := re.split("[:/]", origin)[0]) else ""
        return adhoc.NAME if self._command == "run" else ""

    def _outlines(self) -> list[RunOutline]:
        outlines = []
        for request in self._requests():
            try:
                outlines.append(outline_of(request))
            except Error:
                if self._params.get("name"):  # otherwise a broken runs.toml would stop `down`
                    raise
        return outlines

    def _once(self, words: list[str], out: Callable[[bytes], object] | None = None) -> int:
        outlines = self._outlines()
        extras = ("report",) * (self._command == "report") + ("notify",) * any(it.plan.config.notify for it in outlines)
        extras += ("search",) * self._is_search
        with connect(self._address, self._messages.say, extras=extras) as host:
            host.transport.leaves_nothing = self._command in ("down", "prune")
            host.variables |= {name: os.environ[name] for name in _OF_THE_TERMINAL if name in os.environ}
            host.variables |= variables_for(outlines, words)
            label = self._label()
            if label and self._connected_at:
                words, label = self._watching(host, label), ""
            else:
                self._send(host, outlines)
            if label:
                host.note_start(self._file, label)
            self._connected_at = self._connected_at or host.connected_at
            relay = Relay(host, reads_stdin=self._command in _READ_STDIN, out=out)
            try:
                return relay.run(words, self._file, settled=self._label())
            except Unreachable as error:
                hint = " A run that had started goes on: see `containerrun ps`."
                raise error.reworded(f"{error}{hint * bool(label)}") from None
            finally:
                self._was_signalled = relay.was_signalled

    def _watching(self, host: RemoteHost, label: str) -> list[str]:
        """Return the command that goes on watching what was started before the connection was cut."""
        host.call(["ps", "--rows"], self._file, out=lambda _: None)
        reference = f"{label}.*" if self._command == "sweep" else label
        runs = [run for run in self._known_runs(reference) if run.id]
        # A file's time may be rounded down to a second.
        if not (runs := [run for run in runs if run.started >= self._connected_at - 1]):
            raise Failed(f"the connection to {host.name} was cut before {label} had started. Run the command again.")
        if self._command == "sweep":
            return ["wait", reference]
        return ["attach", f"{runs[-1].label}/{runs[-1].id}"]

    def _reconnecting(self, attempt: Callable[[], int]) -> int:
        """Go on with a command that watches, when the laptop wakes or the network is back."""
        pause = 0
        while True:
            began = time.monotonic()
            try:
                return attempt()
            except Unreachable as error:
                if self._was_signalled or not self._connected_at:
                    raise
                if not pause or time.monotonic() - began > 2 * _LONGEST_PAUSE_SECONDS:
                    self._messages.say(f"{error} Trying again until it answers.")
                time.sleep(pause := min(2 * pause or 1, _LONGEST_PAUSE_SECONDS))

    def _follow_logs(self) -> int:
        log = _MarkedLog()

        def attempt() -> int:
            log.pending.clear()
            at = self._words.index("logs") + 1
            return self._once([*self._words[:at], f"--marks={json.dumps(log.marks)}", *self._words[at:]], log)

        return self._reconnecting(attempt)

    def _report(self) -> int:
        page, output = bytearray(), self._params["output"]
        words = _without(self._words, ("-o", "--output"), output)
        words.insert(words.index("report") + 1, "--output=-")
        if not (code := self._once(words, page.extend)):
            from containerrun.cli.commands.report import write_page

            write_page(page.decode(), output or "report.html")
        return code

    def _tensorboard(self) -> int:
        """Write the event files on this machine, from the curves that the host prints."""
        from containerrun.report.export import write_events

        curves, folder = bytearray(), self._params["tensorboard"]
        words = _without(self._words, ("--tensorboard",), folder)
        words.insert(words.index("metrics") + 1, "--csv")
        if not (code := self._once(words, curves.extend)):
            known_runs = [f"{run.label}/{run.id}" for run in self._known_runs()]
            result(str(write_events(curves.decode(), folder, (known_runs or [self._params["run"] or "run"])[-1])))
        return code

    def _status(self) -> int:
        try:
            return self._once(self._words)
        except Unreachable as error:
            if not (runs := self._known_runs()):
                raise
            if self._params["as_json"]:
                result_json(unreachable_json(transport_for(self._address).name, runs[-1], str(error)))
            else:
                result(f"{runs[-1].label}/{runs[-1].id}".rstrip("/") + f" unreachable: {error}")
            return 0

    def run(self) -> int:
        if self._command == "logs" and self._params["follow"]:
            return self._follow_logs()
        if self._command in ("wait", "attach") or (self._label() and not self._params["detach"]):
            return self._reconnecting(lambda: self._once(self._words))
        if self._command == "metrics" and self._params["tensorboard"] is not None:
            return self._tensorboard()
        if self._command == "report" and self._params["output"] != "-":
            return self._report()
        return self._status() if self._command == "status" else self._once(self._words)
