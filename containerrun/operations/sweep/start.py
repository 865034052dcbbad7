"""Starts a sweep: finds the trials that are still to run, checks all of them, and then queues them.

The same command goes on with a sweep. Trials are matched by the text that the program gets, so 1 and 1.0 are two.
One that succeeded or lost is left alone, one that never started or has a checkpoint and did not diverge is resumed,
and any other is run anew. All share one run_root.
"""

import gc
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from containerrun import limits
from containerrun.backends.base import JobArray, Scheduler
from containerrun.backends.registry import scheduler_for
from containerrun.config import kinds
from containerrun.config.file import read_config
from containerrun.config.merge import load_run, params_of
from containerrun.config.placeholders import plain
from containerrun.errors import Error, Findings
from containerrun.gpu.cards import GpuRequest
from containerrun.operations.resume.revision import Revision
from containerrun.operations.start import interrupts, queueing
from containerrun.operations.start.launch import Launch, launch, make_run_root
from containerrun.operations.start.planning import Planned, new_draft
from containerrun.operations.start.preflight import Checked, Preflight
from containerrun.operations.start.shared_outputs import check_trials_save_apart
from containerrun.operations.start.up import AlreadyLive
from containerrun.operations.stop import settle
from containerrun.operations.sweep import search, space, trials
from containerrun.operations.sweep.code import SweepCode
from containerrun.plan import dotted_keys
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan, Request
from containerrun.plan.secrets import Lifter, load_secrets
from containerrun.record import event_log, events
from containerrun.record.formats import as_first_read, respelled, settings_of
from containerrun.record.index import TrialFinder, trial_identity
from containerrun.record.layout import RunDir
from containerrun.record.locks import Lock
from containerrun.record.privacy import secret_mark
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.text import some

_MOST_UNSOUND = 20
_TPE_JOBS = 4
"""How many trials of a TPE search a cluster runs at a time by default. If all started at once, none could learn."""


class SweepOptions(NamedTuple):
    parallel: int = 0
    stop_losers: bool = False
    dry_run: bool = False


@dataclass
class SweepTrial:
    number: int
    overrides: trials.Overrides
    earlier: Status | None = None
    """Its newest run, from before this command."""
    run: RunDir | None = None
    work: Planned | Revision | None = None
    """Once it is checked: a new run, or going on in the earlier run's directory."""
    question: events.Question | None = None
    """What it asks TPE when it starts. Until then, its overrides are random ones."""
    is_searched: bool = False

    @property
    def is_to_run(self) -> bool:
        if not (earlier := self.earlier):
            return True
        if self.is_searched and earlier.failure and earlier.failure.kind == "nan":
            return False  # a search is expected to meet values that diverge, and they would again
        return not (earlier.is_live or earlier.state == State.SUCCEEDED or self.has_lost)

    @property
    def has_lost(self) -> bool:
        return bool(self.earlier and (called_off := self.earlier.history.called_off) and called_off.is_loser)

    @property
    def plan(self) -> Plan:
        assert self.work
        return self.work.plan

    @property
    def planned(self) -> Planned | None:
        return self.work if isinstance(self.work, Planned) else None

    def __str__(self) -> str:
        return f"trial {self.number} ({' '.join(self.overrides)})"


def _can_go_on(status: Status) -> bool:
    """Whether a trial resumes. One with nothing to go on from gets a new directory, so its logs are of one try."""
    diverged = status.failure and status.failure.kind == "nan"
    has_done_some = status.checkpoint or status.history.finished - {status.run.plan.build_stage.name}
    return not status.history.attempt or bool(has_done_some and not diverged)


class SweepStart:
    """Starts a sweep's trials. The request's tag is the sweep's name, and its overrides are those of every trial."""

    def __init__(self, request: Request, options: SweepOptions, findings: Findings, progress: Progress) -> None:
        file = Path(request.identity.file)
        self._request = request._replace(document=read_config(file))
        self._options, self._findings, self._progress = options, findings, progress
        self._identity, self._observer = request.identity, Observer()
        self._earlier: dict[int, RunDir] = {}
        self._code = SweepCode()
        self._parallel = options.parallel
        self._run_root, self._batch = "", os.urandom(4).hex()
        self.trials: list[SweepTrial] = []

    def _request_of(self, trial: SweepTrial) -> Request:
        request = self._request._replace(
            identity=trial_identity(self._identity, trial.number),
            overrides=(*(one for one in self._request.overrides if not one.startswith("sweep.")), *trial.overrides),
        )
        if self._earlier:  # all of a sweep's trials are read alike
            request = as_first_read(request, first := next(iter(self._earlier.values())).plan)
            if first.overrides[:1] == ["snapshot=true"]:  # which sweeps added themselves before format 3
                request = request._replace(overrides=("snapshot=true", *request.overrides))
        return request

    def _read(self, trial: SweepTrial) -> Plan:
        return new_draft(self._request_of(trial), Findings(), self._progress, lenient=self._options.dry_run).plan()

    def _find_earlier(self) -> dict[int, RunDir]:
        return TrialFinder(self._identity, Path(self._run_root)).newest()

    def match(self, words: tuple[str, ...]) -> None:
        """Number the trials, and find those that have been run before."""
        request = self._request
        try:
            kinds.name(trial_identity(self._identity, limits.TRIALS).tag)
        except Error as error:
            raise Error(f"--name, with a trial's number: {error}") from None
        load = partial(load_run, Path(request.identity.file), request.identity.name, document=request.document)
        table = load(request.overrides, self._findings)
        self._findings.refuse()
        params = params_of(load((), Findings()))
        sweep = table.get("sweep", {})
        lifter = Lifter(suffix=secret_mark)  # so that a trial is known again by its secret, which is not stored
        lifter.look_at(table)
        lifted = partial(lifter.override, params=params_of(table))
        if space.is_search(sweep) and not words:
            settings = space.lifted(space.read_search(sweep, request.overrides, params), lifted)
            load((*request.overrides, *next(space.examples(settings.space))[1]), unknown := Findings())
            for problem in unknown.problems:
                self._findings.add(str(problem).replace("--set ", "sweep.space.", 1))
            self._findings.refuse()
            self._match_search(settings)
            return
        if space.is_search(sweep):
            self._findings.warn("these values are swept in place of the search in [sweep].")
        wanted = [tuple(map(lifted, trial)) for trial in trials.expand(sweep, words, params)]
        earlier = self._earlier_trials(SweepTrial(1, wanted[0]))
        is_earlier_format = any(not run.plan.rules.words_as_typed for run in list(self._earlier.values())[:1])
        identity_of = partial(trials.identity_of, params=params, respell=respelled if is_earlier_format else plain)
        known = {identity_of(trial.overrides): trial for trial in earlier if not trial.question}
        last = max(self._earlier, default=0)
        for identity, overrides in {identity_of(overrides): overrides for overrides in wanted}.items():
            trial = known.get(identity)
            last += not trial
            self.trials.append(trial or SweepTrial(last, overrides))
        self._refuse_changes(list(known.values()))

    def _earlier_trials(self, example: SweepTrial) -> list[SweepTrial]:
        with self._findings.collect(f"{example}: "):
            self._run_root = self._read(example).config.run_root
        self._findings.refuse()
        self._earlier = self._find_earlier()
        found = []
        for number, status in zip(self._earlier, self._observer.statuses(self._earlier.values()), strict=True):
            if event := status.history.last(events.Trial):
                question = event.question if status.history.is_undecided else None
                found.append(SweepTrial(number, tuple(event.overrides), status, status.run, question=question))
        return found

    def _match_search(self, settings: space.SearchSettings) -> None:
        """Keep the trials that the search has, whatever their values, and add new ones up to its count."""
        chosen = search.check_space(settings, lambda values: self._read(SweepTrial(1, values)), self._findings)
        example = SweepTrial(1, next(space.examples(settings.space))[1])
        earlier = self._earlier_trials(example)
        more = list(search.more_trials(settings, {one.number: one.overrides for one in earlier}, self._findings))
        self._refuse_changes([trial for trial in earlier if not trial.question])
        new = [SweepTrial(number, values) for number, values in enumerate(more, max(self._earlier, default=0) + 1)]
        # With a lower count than before, those beyond it are left as they are.
        self.trials = (earlier + new)[: settings.count_of_trials]
        at_a_time = self._at_a_time(example) if chosen else 0
        # Waiting for earlier trials makes a search repeat, unless their timing decides which of them are stopped.
        lag = 0 if settings.seed is None or self._options.stop_losers else at_a_time
        for trial in self.trials:
            trial.is_searched = True
            if trial.question or not trial.earlier:
                trial.question = search.question_for(settings, chosen, trial.number, lag)

    def _at_a_time(self, example: SweepTrial) -> int:
        """Work out how many trials of a TPE search will run together."""
        plan = self._read(example)
        scheduler = scheduler_for(plan)
        if scheduler.batch.queues and plan.config.gpus:
            self._parallel = self._parallel or max(_TPE_JOBS, scheduler.batch.room_for(plan))
        elif not self._parallel:
            with suppress(Error):  # the trials' own checks report it
                needs = scheduler.gpus.needs(GpuRequest(plan.config.gpus))
                scheduler.gpus.hand_over()
                fits = (len(need.pool) // need.count * plan.config.runs_per_gpu for need in needs)
                return max(1, min(fits, default=scheduler.batch.room_for(plan)))
        return self._parallel or 1

    def _refuse_changes(self, known: list[SweepTrial]) -> None:
        """Refuse to add trials with other code or settings than the earlier ones, as they could not be compared."""
        # One that has been resumed by hand may have been given other settings, as a longer time limit.
        earlier = [trial for trial in known if trial.earlier and trial.earlier.history.trial] or known[-1:]
        runs = [trial.run for trial in earlier if trial.run]
        files = self._code.changes_since(runs)
        changes = [f"the code: {some(files)}"] if files else []
        for trial, run in zip(earlier, runs, strict=True):
            before, now = settings_of(run.plan), dotted_keys.settings(self._read(trial))
            if not trial.has_lost:  # the objective has made no difference to it, so a misspelled one can be mended
                before, now = ({key: it[key] for key in it if key != "objective"} for it in (before, now))
            if changed := dotted_keys.changed_settings(before, now):
                changes += changed
                break
        if changes:
            raise Error(
                f"the sweep {self._identity} was run with other code or settings. Restore them to go on with it, "
                "or start another with --name:" + "".join(f"\n  {change}" for change in changes)
            )

    def _to_resume(self, trial: SweepTrial, plan: Plan) -> Status | None:
        if plan.config.run_root != self._run_root:
            raise Error(
                "run_root: a sweep's trials must all have the same. Make it independent of their values and tags."
            )
        if trial.earlier and not self._options.dry_run:
            trial.earlier = settle(self._observer, trial.earlier)
        return trial.earlier if trial.earlier and _can_go_on(trial.earlier) else None

    def _check_one(self, trial: SweepTrial, findings: Findings) -> Checked:
        preflight = Preflight(self._request_of(trial), findings, self._progress, lenient=self._options.dry_run)
        checked = preflight.check(partial(self._to_resume, trial))
        trial.work = checked.work
        if not (planned := trial.planned):
            return checked
        if planned.selection.too_little:
            findings.add(planned.selection.too_little)
        before = next(iter(self._earlier.values()), None)
        if (
            before
            and before.plan.config.data == planned.plan.config.data
            and before.plan.train_tokens != planned.plan.train_tokens
        ):
            findings.warn("the data has changed since the sweep's first trials, so results may not be comparable.")
        trial.work = self._code.shared(planned)
        return checked

    def check(self) -> list[SweepTrial]:
        """Check the trials that are to run, and return them. Those that failed before go last."""
        to_run = [trial for trial in self.trials if trial.is_to_run]
        to_run.sort(key=lambda trial: bool(trial.earlier and trial.earlier.failure))
        unsound: dict[str, tuple[Error, list[SweepTrial]]] = {}
        kinds_of_queue = set()
        for trial in self._counted("checking", to_run):
            findings = Findings()
            with findings.collect():
                checked = self._check_one(trial, findings)
                scheduler = checked.scheduler
                kinds_of_queue.add(scheduler.batch.queues)
                if not (findings.problems or unsound or self._options.dry_run):
                    scheduler.known_hosts.get_images(checked.images, self._progress)
                scheduler.gpus.hand_over()  # a thousand trials cannot each keep their connections
            for warning in findings.warnings:
                self._findings.warn(warning)
            for problem in findings.problems:
                unsound.setdefault(str(problem), (problem, []))[1].append(trial)
            if findings.is_cut_off or sum(len(which) for _, which in unsound.values()) >= _MOST_UNSOUND:
                break
        for problem, (first, *others) in unsound.values():
            self._findings.add(problem.reworded(f"{first}{' and others' * bool(others)}: {problem}"))
        if not unsound:
            check_trials_save_apart({str(trial): trial.plan for trial in to_run if trial.planned}, self._findings)
        if len(kinds_of_queue) > 1:
            self._findings.add("some trials would run under Slurm and some would not. Make them two sweeps.")
        elif to_run and not unsound and (array := scheduler_for(to_run[0].plan).batch.job_array()):
            array.check([trial.plan for trial in to_run], self._findings)
        return to_run

    def _counted(self, doing: str, to_run: list[SweepTrial]) -> Iterator[SweepTrial]:
        """Yield the trials, and show how far along they are."""
        for number, trial in enumerate(to_run, 1):
            self._progress(f"{doing} trial {number} of {len(to_run)}")
            yield trial
            if number % 50 == 0:
                gc.collect()  # which closes the sockets of the schedulers that we are done with

    @cached_property
    def _lock(self) -> Lock:
        return Lock(Path(self._run_root, f".starting.sweep.{self._identity.key}"))

    @property
    def _spare_code(self) -> Path:
        """The folder from which trials take their code, as the first may write to its own or be removed."""
        return Path(self._run_root, f".starting.code.{self._identity.key}.{os.getpid()}")

    def _launch_of(self, trial: SweepTrial, scheduler: Scheduler, queued: events.Queued | None = None) -> Launch:
        work = self._code.with_origin(trial.planned) if trial.planned else trial.work
        assert work
        mark = events.Trial(self._identity.tag or "", list(trial.overrides), self._batch, self._options.stop_losers)
        mark.question = trial.question
        return Launch(work, scheduler, load_secrets(trial.plan, Findings()), queued, mark)

    def _written(self, one: Launch, run: RunDir) -> None:
        if isinstance(one.work, Planned):
            self._code.keep(one.work, run)
        self._lock.renew()

    def _queue(self, trial: SweepTrial) -> None:
        scheduler, gpus = scheduler_for(trial.plan), GpuRequest(trial.plan.config.gpus)
        # With no cards to stand in line for, nothing else would keep all the trials from starting at once.
        parallel = self._parallel or (0 if scheduler.gpus.needs(gpus) else scheduler.batch.room_for(trial.plan))
        group = f"sweep-{self._identity.key}-{os.getuid()}"
        queued = queueing.entry(scheduler, gpus, trial.run, group=group, parallel=parallel)
        [trial.run] = launch([self._launch_of(trial, scheduler, queued)], written=self._written)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        interrupts.release()

    def _submit_array(self, to_run: list[SweepTrial], array: JobArray) -> None:
        scheduler = scheduler_for(to_run[0].plan)
        parallel = self._parallel or (None if scheduler.plan.config.gpus else 1)
        # One at a time, since a trial takes the code that the one before it has frozen.
        launches = (self._launch_of(trial, scheduler) for trial in self._counted("recording", to_run))
        runs = launch(launches, submit_all=lambda runs: array.submit(runs, parallel), written=self._written)
        for trial, run in zip(to_run, runs, strict=True):
            trial.run = run

    def start(self, to_run: list[SweepTrial]) -> None:
        """Record the trials, and return once each has its place in a queue."""
        make_run_root(self._run_root)
        try:
            if not self._lock.take() or self._has_moved_on(to_run):
                raise AlreadyLive(f"another command is starting trials of {self._identity}. Try again when it has.")
            self._code.begin(self._spare_code, [trial.planned for trial in to_run if trial.planned])
            if array := scheduler_for(to_run[0].plan).batch.job_array():
                self._submit_array(to_run, array)
                return
            for trial in self._counted("queueing", to_run):
                self._queue(trial)
        finally:
            shutil.rmtree(self._spare_code, ignore_errors=True)
            self._lock.release()

    def _has_moved_on(self, to_run: list[SweepTrial]) -> bool:
        """Whether another command has started or changed any trial since they were matched."""
        if [run.id for run in self._find_earlier().values()] != [run.id for run in self._earlier.values()]:
            return True
        earlier = (trial.earlier for trial in to_run if trial.earlier)
        return any(len(event_log.read(status.run)) != len(status.history.events) for status in earlier)
