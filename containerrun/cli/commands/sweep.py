from functools import partial

import click

from containerrun import errors
from containerrun.cli import options
from containerrun.cli.messages import Messages, result, table
from containerrun.cli.views import sweep_table
from containerrun.cli.views.explain import hook_problem
from containerrun.cli.views.plain_view import EventView
from containerrun.cli.watch import has_live_view, interruptible, stop_all
from containerrun.config.objective import Objective
from containerrun.errors import Error, Findings
from containerrun.operations.follow import follow
from containerrun.operations.stop import settle
from containerrun.operations.sweep.start import SweepOptions, SweepStart, SweepTrial
from containerrun.plan import suggested
from containerrun.plan.model import Identity
from containerrun.record import events
from containerrun.record.layout import RunDir
from containerrun.record.states import State
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.text import counted


class _WithArguments(click.Command):
    """Keeps what follows `--` apart, as click would mix it with the KEY=V1,V2 words."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.meta["args"] = tuple(args[cut + 1 :])
        return rest


def _listing(sweep_name: str, trials: list[SweepTrial]) -> str:
    values = [sweep_table.values_of(trial.overrides, trial.question) for trial in trials]
    keys = list({key: None for own in values for key in own})
    rows = [["trial", *keys, "would"]]
    for trial, own in zip(trials, values, strict=True):
        verb = "stay" if not trial.is_to_run else "resume" if trial.work and not trial.planned else "run"
        so_far = f" ({trial.earlier.state})" if trial.earlier else ""
        rows.append([f"{sweep_name}.{trial.number}", *(own.get(key, "-") for key in keys), verb + so_far])
    return table(rows)


def _about_all(sweep: Identity, verb: str) -> str:
    return suggested.command(sweep.file, verb, f"{sweep}.*")


def _goes_on(sweep: Identity) -> str:
    return f"{sweep} goes on. See it with `{_about_all(sweep, 'compare')}`, stop it with `{_about_all(sweep, 'down')}`."


def _sum_up(sweep: Identity, statuses: list[Status], messages: Messages, *, stop_losers: bool) -> int:
    ranked = sweep_table.best_first(statuses)
    ranked.sort(key=lambda status: status.state != State.SUCCEEDED)
    placed = {status.run.id for status in ranked}
    ordered = ranked + [status for status in statuses if status.run.id not in placed]
    result("\n".join(line.text for line in sweep_table.rows(ordered, next(iter(ranked), None))))
    for status in statuses:
        for warning in status.history.of_kind(events.Warned)[-1:]:
            messages.warn(warning.message)
        if problem := hook_problem(status):
            messages.warn(f"{status.run.plan.identity}: its {problem}")
    is_stated = any(status.run.plan.config.objective for status in statuses)
    try:
        if is_stated or stop_losers:
            score.check_given(statuses, score.objective_of(statuses) if is_stated else Objective())
    except Error as error:
        if is_stated:
            raise
        messages.warn(f"--stop-losers had nothing to judge by. {error}")
    messages.say(f"{sweep}: {sweep_table.tally(statuses)}. Plots: `{_about_all(sweep, 'report')}`.")
    if failed := [status for status in statuses if status.state in (State.FAILED, State.LOST)]:
        first = failed[0]
        lines = "".join(f"\n  | {line}" for line in first.failure_lines)
        messages.say(f"{first.run.plan.identity}: {sweep_table.detail(first)}{lines}")
        why = suggested.command(sweep.file, "status", str(first.run.plan.identity))
        messages.say(f"`{why}` says more. The same sweep command runs the unfinished trials again.")
        return errors.FAILED
    was_stopped = any(status.state == State.STOPPED and not status.history.called_off for status in statuses)
    return errors.STOPPED if was_stopped else 0


def _watch(sweep: Identity, runs: list[RunDir], messages: Messages, *, stop_losers: bool) -> int:
    """Show the trials until they end, and return the exit code."""
    observer, live_view = Observer(), None
    statuses: list[Status] = []
    if has_live_view():
        from containerrun.cli.views.live_view import LiveView

        live_view = LiveView(messages, 0)

    def show() -> None:
        for now in follow(observer, observer.statuses(run for run in runs if run.plan_file.exists()), is_group=True):
            before = {status.run.id: status.state for status in statuses}
            statuses[:] = now
            for warning in (one for status in now for one in status.history.of_kind(events.Warned)[-1:]):
                if warning.message not in messages.warnings:
                    if live_view:
                        live_view.pause()
                    messages.warn(warning.message)
            if live_view:
                live_view.show_table(partial(sweep_table.frame, str(sweep), now))
                continue
            for status in (status for status in now if before.get(status.run.id, status.state) != status.state):
                why = "" if status.is_live else sweep_table.detail(status)
                messages.say(f"{status.run.plan.identity} {status.state}" + f": {why}" * bool(why))

    question = f"\n{sweep}: [s]top its trials, or [d]etach and leave them going? "
    if not (wish := interruptible(show, live_view or EventView(messages, 0), question, owns_runs=True)):
        return _sum_up(sweep, [settle(observer, status) for status in statuses], messages, stop_losers=stop_losers)
    if wish.must_stop:
        return stop_all(observer, runs, messages) or errors.STOPPED
    messages.say(_goes_on(sweep))
    return wish.code


@click.command(
    "sweep",
    cls=_WithArguments,
    epilog=options.example(
        "sweep gpt lr=1e-4,3e-4,1e-3 seed=1,2", "sweep gpt lr=1e-4,1e-3 --name wide --set width=1024 -d"
    ),
)
@options.name_argument
@click.argument("grid", nargs=-1, metavar="[KEY=V1,V2]... [-- ARGS...]")
@click.option("--name", "sweep_name", metavar="S", default="sweep", help="Tag the trials S.1, S.2... Default: sweep.")
@click.option(
    "--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a key or a param in every trial."
)
@click.option("--count", metavar="N", type=click.IntRange(1), help="Give a search this many trials.")
@click.option(
    "--parallel", metavar="N", type=click.IntRange(1), help="Run at most N at a time. Default without GPUs: 1."
)
@click.option("--stop-losers", is_flag=True, help="Stop trials whose objective is worse than the median.")
@click.option("--dry-run", is_flag=True, help="Check and list the trials, and start none.")
@click.option("-d", "--detach", is_flag=True, help="Return once the trials are queued.")
@options.overwrite_option
@options.common
def command(
    name: str,
    grid: tuple[str, ...],
    sweep_name: str,
    overrides: tuple[str, ...],
    count: int | None,
    parallel: int | None,
    stop_losers: bool,
    dry_run: bool,
    detach: bool,
    overwrite: bool,
) -> int:
    """Queue one trial of NAME for each combination of values, from one snapshot of the code, and watch them.

    With `search` in its [sweep], the values are drawn from ranges. Run again, it runs only the trials that are new or
    unfinished. It exits 1 if a trial failed.
    """
    if ":" in name:
        raise Error(f"a sweep tags its own trials. Write {name.replace(':', ' --name ', 1)}.")
    if count and grid:
        raise Error("--count is for a search, and KEY=V1,V2 makes a grid. Leave out one of them.")
    overrides += (f"sweep.count={count}",) * bool(count)
    request = options.request_of(
        name, overrides, sweep_name, click.get_current_context().meta["args"], overwrite=overwrite
    )
    messages, findings = Messages(), Findings()
    start = SweepStart(request, SweepOptions(parallel or 0, stop_losers, dry_run), findings, messages.progress)
    try:
        start.match(grid)
        to_run = start.check()
        for warning in findings.warnings:
            messages.warn(warning)
        findings.refuse()
        if to_run and not dry_run:
            start.start(to_run)
    finally:
        messages.clear()
    if dry_run:
        result(_listing(sweep_name, start.trials))
        return 0
    others = len(start.trials) - len(to_run)
    messages.say(
        f"{request.identity}: {counted(len(to_run), 'trial')} queued"
        + f", {others} done or live already" * bool(others)
        + "."
    )
    if detach:
        if to_run or any(trial.earlier and trial.earlier.is_live for trial in start.trials):
            messages.say(_goes_on(request.identity))
        return 0
    runs = [trial.run for trial in sorted(start.trials, key=lambda trial: trial.number) if trial.run]
    return _watch(request.identity, runs, messages, stop_losers=stop_losers)
