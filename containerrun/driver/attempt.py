"""Makes one attempt: gets the nodes ready, builds, and walks the stages that have not finished."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from containerrun.backends.base import Allocation, Executor, Site
from containerrun.checkpoints.choosing import Checkpoints, Choice, shown_step
from containerrun.checkpoints.from_record import check_stage_checkpoint
from containerrun.checkpoints.named_outputs import (
    check_named_places_are_free,
    check_no_other_run_saves_there,
    claim_named_places,
)
from containerrun.checkpoints.ownership import check_place_is_free, check_place_is_still_free
from containerrun.checkpoints.set_aside import set_aside, set_aside_until_resumed
from containerrun.code import outputs, sending
from containerrun.config.schema import Stage
from containerrun.diagnosis import hints
from containerrun.diagnosis.blame import completed, with_hint
from containerrun.diagnosis.progress import saved_progress
from containerrun.driver.build import Builder
from containerrun.driver.checks.code import check_code
from containerrun.driver.evaluation import EvaluationRun, Evaluations, clear_last_round, reading_file
from containerrun.driver.made_data import take_data, uses_data
from containerrun.driver.monitor import AttemptOver, Monitor
from containerrun.driver.package_record import PackageRecorder
from containerrun.driver.service import ServiceRun
from containerrun.driver.signals import Signals
from containerrun.driver.site_record import record_site
from containerrun.driver.stage import AdoptedStage, StageRun
from containerrun.driver.worker_count import WorkerCount
from containerrun.errors import Error, NoUsableCheckpoint, Unreachable, WouldOverwrite
from containerrun.machines.local import LocalMachine
from containerrun.nodes.stage_cards import cards_of
from containerrun.nodes.task import Task, active_tasks
from containerrun.nodes.task_files import make_task
from containerrun.plan.beside import evaluations_of, services_for, trainer_for
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import trainer_of
from containerrun.plan.usage import stages_read
from containerrun.record import event_log, events
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import PRIVATE, RunDir
from containerrun.record.meta import meta_text
from containerrun.record.states import SUCCEEDED, Failure, Outcome, State, failed
from containerrun.secrets.references import Secrets


class Attempt:
    def __init__(
        self,
        run: RunDir,
        executor: Executor,
        signals: Signals,
        allocation: Allocation,
        secrets: Secrets,
        *,
        adopted: bool = False,
    ) -> None:
        """If `adopted`, it is the record's last attempt, whose tasks still run."""
        self._run, self._executor, self._secrets = run, executor, secrets
        self._history = read_history(run)
        self._plan = effective_plan(run, self._history)
        self._number, self._adopted = self._history.attempt + (not adopted), adopted
        self._monitor = Monitor(run, executor, signals, allocation)
        self._stage: str | None = None
        self._packages = PackageRecorder(run, self._number)
        self._site: Site
        self._workers = WorkerCount(run)
        self._evaluations: dict[str, Evaluations] = {}
        """Those of the stage that is training."""
        self._evaluated: set[str] = set()

    def make(self, cause: str) -> Outcome:
        outcome: Outcome | None = SUCCEEDED
        try:
            started = self._adopt() if self._adopted else self._begin(cause)
            self._walk(started)
        except AttemptOver as over:
            outcome = over.outcome
        except NoUsableCheckpoint as error:
            before = self._history.verdict and self._history.verdict.failure
            message = f"{before.message}; and then {error}" if before else str(error)
            outcome = failed(Failure("start", message.rstrip("."), self._stage, cause=hints.NO_CHECKPOINT))
        except WouldOverwrite as error:
            outcome = failed(Failure("start", str(error).rstrip("."), self._stage, cause=hints.WOULD_OVERWRITE))
        except (Error, OSError) as error:
            kind = "node_lost" if isinstance(error, Unreachable) and self._executor.is_remote else "start"
            failure = with_hint(Failure(kind, str(error).rstrip("."), self._stage))
            outcome = failed(completed(self._run, failure) if kind == "start" else failure)
        if outcome and outcome.failure and outcome.failure.kind == "node_lost" and not outcome.failure.stage:
            outcome = failed(replace(outcome.failure, stage=self._stage))  # lost between two stages
        outcome = self._monitor.tear_down(outcome)
        self._packages.finish()
        return outcome

    def _prepare_nodes(self) -> None:
        self._executor.remote.begin_attempt()
        self._site = self._monitor.when_reachable(self._plan.nodes, partial(self._executor.prepare, self._number))

    def _begin(self, cause: str) -> set[str]:
        """Get as far as the stages. Returns those that need no starting."""
        run, plan, finished = self._run, self._plan, self._history.finished
        must_build = bool(plan.config.build) and plan.build_stage.name not in finished
        event_log.append(
            run,
            events.AttemptStarted(
                number=self._number, cause=cause, phase=State.BUILDING if must_build else State.RUNNING
            ),
        )
        self._prepare_nodes()
        record_site(run, plan, self._site, self._number)
        outputs.make_ready(run)
        self._with_copies(partial(sending.send_code, push=self._executor.remote.push))
        if must_build:
            self._check_code()
            Builder(run, plan, self._executor, self._site, self._monitor).make(self._start_build)
        self._push_inputs()
        return finished

    def _adopt(self) -> set[str]:
        """Takes over the tasks that are running already. Returns the stages that need no starting."""
        run, plan, history = self._run, self._plan, self._history
        self._prepare_nodes()
        active = [stage for stage in plan.all_stages if stage.name in history.active]
        stages = list(map(self._adopted_run, active))
        for running in stages:
            self._stage = running.stage.public_name
            self._monitor.add(running, self._secrets)
        if history.verdict:
            raise AttemptOver(history.verdict)
        if stages[0].stage.is_build:
            Builder(run, plan, self._executor, self._site, self._monitor).adopt(stages[0])
            self._push_inputs()
        return history.finished | history.active

    def _adopted_run(self, stage: Stage) -> StageRun:
        run, history = self._run, self._history
        if not stage.is_beside:
            return AdoptedStage(run, self._executor, stage, history)
        tasks = [task for task in active_tasks(run, history) if task.stage == stage.name]
        running: ServiceRun | EvaluationRun
        if stage.service:
            running = ServiceRun(run, self._executor, stage, tasks, self._monitor.stages)
        else:
            taken = [event for event in history.of_kind(events.Evaluating) if event.stage == stage.name][-1]
            running = EvaluationRun(run, self._executor, stage, tasks, taken)
            self._evaluations[stage.name] = Evaluations(run, self._executor, stage)
            self._evaluations[stage.name].follow(running)
        running.adopted = history.stages[stage.name]
        return running

    def _push_inputs(self) -> None:
        self._push(self._run.build.name, f"{PRIVATE}/{self._run.pinned.name}")
        self._with_copies(sending.place_build)

    def _walk(self, started: set[str]) -> None:
        plan = self._plan
        for number, stage in enumerate(plan.stages):
            # A stage that is to train again is to be evaluated again.
            done = started - self._history.active if stage.name in self._history.finished else set()
            evaluations = [one for one in evaluations_of(plan.stages, stage) if one.name not in done]
            if stage.is_beside or (stage.name in done and not evaluations):
                continue
            if stage.name not in started or evaluations:
                for service in services_for(plan.stages, stage):
                    self._serve(service)
            self._stage = stage.name
            if stage.name not in started:
                if not any(other.gpus for other in (*plan.stages[number:], *self._beside(stage))):
                    self._give_up_gpus()
                self._wait_for_background(stage.wait_for + stages_read(plan, stage))
                if not self._get_data(stage):
                    break
                self._check_code()
                self._start(stage)
            for one in (one for one in evaluations if one.name not in self._evaluations):
                self._evaluations[one.name] = Evaluations(self._run, self._executor, one)
            self._wait_for([] if stage.background else [stage.name])
            self._finish_evaluations(evaluations)
        if self._monitor.stages and not any(service.stage.gpus for service in self._services):
            self._give_up_gpus()
        self._wait_for_background([stage.name for stage in plan.stages])
        self._stop_services()

    def _beside(self, stage: Stage) -> list[Stage]:
        return services_for(self._plan.stages, stage) + evaluations_of(self._plan.stages, stage)

    @property
    def _services(self) -> list[ServiceRun]:
        return [running for running in self._monitor.stages if isinstance(running, ServiceRun)]

    def _serve(self, stage: Stage) -> None:
        """Have the service running and ready. It starts when the first stage that is left needs it."""
        self._stage = stage.name
        self._monitor.until(lambda: not any(service.is_leaving for service in self._services))
        if not (running := next((service for service in self._services if service.name == stage.name), None)):
            self._wait_for_background(stage.wait_for + stages_read(self._plan, stage))
            self._check_code()
            if not (nodes := self._plan.nodes_of(stage)):
                return
            running = self._monitor.when_reachable(nodes, partial(self._service_run, stage, nodes[0]))
            self._monitor.add(running, self._secrets)
        if running.is_ready:
            return

        def is_ready() -> bool:
            if failure := running.why_never_ready:
                raise AttemptOver(failed(failure))
            return running.is_ready

        self._monitor.until(is_ready)
        event_log.append(self._run, events.Note(f"service {stage.name} is ready"))

    def _service_run(self, stage: Stage, node: int) -> ServiceRun:
        run, site, facts = self._run, self._site, self._facts(stage.name)
        host = site.addresses.get(node, site.hosts[node]) if stage.own_node else site.master_addr
        # Nodes that are started by hand cannot tell each other of a port.
        port = self._free_port() + (1 + self._plan.stages.index(stage)) * (self._plan.node_rank is not None)
        event_log.append(run, events.ServicePlaced(stage.name, host, port))
        self._plan = plan = effective_plan(run, history := read_history(run))
        for name in stages_read(plan, stage):
            check_stage_checkpoint(history, name, stage)
        binding = Binding(plan, stage, facts._replace(master_addr=host))
        self._packages.begin(binding, self._executor)
        tasks = self._tasks(binding)
        for task in tasks if self._adopted else ():
            clear_last_round(self._executor, task)
        return ServiceRun(run, self._executor, stage, tasks, self._monitor.stages)

    def _stop_services(self) -> None:
        for service in self._services:
            service.stop()
        self._monitor.until(lambda: not self._services)
        for stage in (stage for stage in self._plan.stages if stage.service):
            event_log.append(self._run, events.StageEnded(stage.name, succeeded=True))

    def _evaluate(self) -> None:
        """Start each `on_checkpoint` stage that is idle and has a new checkpoint."""
        for evaluations in self._evaluations.values():
            if self._plan.nodes_of(evaluations.stage) and (taken := evaluations.choose(self._monitor.stages)):
                try:
                    evaluations.follow(running := self._evaluation_run(evaluations.stage, taken))
                    self._monitor.add(running, self._secrets)
                except (Error, OSError) as error:
                    message = f"stage {taken.stage} could not start for {taken.checkpoint}: {error}"
                    event_log.append(self._run, events.Warned(message))

    def _evaluation_run(self, stage: Stage, taken: events.Evaluating) -> EvaluationRun:
        event_log.append(self._run, taken)
        plan, facts = effective_plan(self._run, read_history(self._run)), self._facts(stage.name)
        known = plan.stage_checkpoints | {trainer_for(plan.stages, stage).name: taken.checkpoint}
        facts = facts._replace(checkpoint=taken.checkpoint, checkpoint_step=taken.step or 0)
        binding = Binding(replace(plan, stage_checkpoints=known), stage, facts)
        if stage.name not in self._evaluated:
            self._evaluated.add(stage.name)
            self._packages.begin(binding, self._executor)
        [task] = self._tasks(binding)
        clear_last_round(self._executor, task)
        task.files[str(reading_file(task))] = binding.view.inside(taken.checkpoint)
        return EvaluationRun(self._run, self._executor, stage, [task], taken)

    def _finish_evaluations(self, stages: list[Stage]) -> None:
        """Wait for the last checkpoint's, since the next stage may need their cards."""

        def have_caught_up() -> bool:
            self._evaluate()
            return all(one.has_caught_up or not self._plan.nodes_of(one.stage) for one in own)

        if own := [self._evaluations[stage.name] for stage in stages]:
            self._monitor.until(have_caught_up)
        saved = {event.stage for event in read_history(self._run).of_kind(events.CheckpointSaved)} if own else ()
        for one in own:
            if one.trainer not in saved:
                message = f"stage {one.stage.name} never ran, since no checkpoint of stage {one.trainer} was found"
                event_log.append(self._run, events.Warned(f"{message}. If it has some, set its checkpoint_glob."))
            event_log.append(self._run, events.StageEnded(one.stage.name, succeeded=True))
            del self._evaluations[one.stage.name]

    def _give_up_gpus(self) -> None:
        if self._executor.health.give_up_gpus():
            event_log.append(self._run, events.GpusGivenUp())

    def _check_code(self) -> None:
        self._monitor.when_reachable(self._plan.nodes, partial(check_code, self._run, self._executor, self._secrets))

    def _with_copies(self, action: Callable[[RunDir, list[sending.Host]], None]) -> None:
        remote = self._executor.remote
        if self._plan.config.snapshot and (nodes := remote.needs_sync()):
            self._monitor.when_reachable(nodes, lambda: action(self._run, list(map(remote.machine, nodes))))

    def _push(self, *names: str) -> None:
        if nodes := self._executor.remote.needs_sync():
            self._monitor.when_reachable(nodes, partial(self._executor.remote.push, list(names)))

    def _wait_for(self, names: list[str]) -> None:
        def have_ended() -> bool:
            self._workers.look()
            self._evaluate()
            return not any(running.name in names for running in self._monitor.stages)

        self._monitor.until(have_ended)

    def _wait_for_background(self, names: list[str]) -> None:
        names = [name for name in names if not self._plan.stage(name).is_beside]
        if awaited := [running.name for running in self._monitor.stages if running.name in names]:
            event_log.append(self._run, events.Note(f"waiting for stage {', '.join(awaited)}"))
        self._wait_for(names)

    def _free_port(self) -> int:
        """Take one of the ports that were chosen as the job began, or look for another here, on the first node."""
        return next(self._site.ports, 0) or LocalMachine().free_ports(1)[0]

    def _facts(self, stage: str) -> Facts:
        site, facts = self._site, self._run.facts(self._number, stage)
        sync_dir = facts.sync_dir if site.shared or self._plan.config.nodes == 1 else ""
        port = self._plan.config.master_port or self._free_port()
        return facts._replace(
            master_addr=site.master_addr, master_port=port, sync_dir=sync_dir, checkpoint="", checkpoint_step=0
        )

    def _tasks(self, binding: Binding, meta: str = "", **saves: str) -> list[Task]:
        stage, site, lease, tasks = binding.stage, self._site, self._executor.lease_seconds, []
        for node in self._plan.nodes_of(stage):
            image, gpus = site.images[node].get(stage.image_name), cards_of(self._plan, stage, site.gpus[node])
            own_meta = meta if node == self._plan.nodes[0] else ""
            image_id, has_cards = image.id if image else "", site.has_cards[node]
            tasks.append(
                make_task(self._run, binding, node, gpus, image_id, own_meta, lease, saves, has_cards=has_cards)
            )
        return tasks

    def _start(self, stage: Stage) -> None:
        if not (nodes := self._plan.nodes_of(stage)):
            event_log.append(self._run, events.StageEnded(stage=stage.name, succeeded=True))
            return
        self._monitor.add(self._monitor.when_reachable(nodes, partial(self._ready, stage, nodes)), self._secrets)

    def _ready(self, stage: Stage, nodes: list[int]) -> StageRun:
        run = self._run
        history = read_history(run)
        self._plan = plan = effective_plan(run, history)
        for name in stages_read(plan, stage):
            check_stage_checkpoint(history, name, stage)
        machines = {machine.host: machine for machine in map(self._executor.remote.machine, nodes)}
        hosts = list(map(self._executor.remote.host, nodes))
        checkpoints, facts = Checkpoints(run, history, stage, machines, hosts), self._facts(stage.name)
        if stage.name in history.stages:
            checkpoints.look_only_at_recent()
        choice, can_resume = checkpoints.choose(), checkpoints.can_resume()
        is_first = all(start.is_build or plan.stage(start.stage).is_beside for start in history.stages.values())
        for other in plan.stages if is_first else ():
            known = checkpoints if other == stage else Checkpoints(run, history, other, machines, hosts)
            check_place_is_free(plan, other, known.listing, run)
        if is_first:
            check_named_places_are_free(plan)
            claim_named_places(plan, run)
        # After the claim, so that of two runs that start at once, at least one sees the other.
        if is_first or stage.name in history.stages:
            check_no_other_run_saves_there(plan, None if is_first else run)
        check_place_is_still_free(plan, checkpoints)
        if stage.name in history.stages:
            if choice.checkpoint and can_resume:
                set_aside_until_resumed(run, history, stage, choice.checkpoint, hosts)
            elif kept := set_aside(run, history, stage, checkpoints, hosts):
                event_log.append(run, events.Warned(kept))
        checkpoints.begin()
        if choice.warning:
            event_log.append(run, events.Warned(choice.warning))
        if checkpoint := choice.checkpoint:
            script = trainer_of(stage).selection_script(checkpoint, checkpoints.listing.setup)
            for machine in machines.values() if script else ():
                machine.sh(script, timeout=3600)
            # What is there before the attempt starts must not pass for its work, or it would never fall back.
            checkpoints.record_newest(is_new=False)
            facts = facts._replace(checkpoint=checkpoint.path, checkpoint_step=shown_step(checkpoint) or 0)
        binding = Binding(checkpoints.passing_on() if checkpoint and can_resume else plan, stage, facts)
        if checkpoint:
            binding.selection_words = trainer_of(stage).selection_words(checkpoint, checkpoints.listing.setup)
        if trainer_of(stage).needs_master_ipv4(binding.trainer_argv(binding.scope(), 0, 0)):
            address = self._executor.remote.ipv4(binding.facts.master_addr)
            binding.facts = binding.facts._replace(master_addr=address)
        self._packages.begin(binding, self._executor)
        wants_meta = is_first or (stage == plan.main_stage and stage.name not in history.stages)
        meta, listing = meta_text(binding, {}) if wants_meta else "", checkpoints.listing
        tasks = self._tasks(binding, meta, checkpoints=listing.pattern, checkpoint_folder=listing.folder)
        running = StageRun(run, self._executor, stage, tasks)
        choice = choice if can_resume else Choice(None)
        goes_on = choice.checkpoint or stage.resumes_itself
        running.follow(checkpoints, choice, saved_progress(run, history) if goes_on else None)
        if binding.launcher(nodes[0]):
            self._workers.follow(running)
        return running

    def _start_build(self) -> StageRun:
        stage = self._plan.build_stage
        facts = self._monitor.when_reachable(self._plan.nodes_of(stage), partial(self._facts, stage.name))
        running = StageRun(self._run, self._executor, stage, self._tasks(Binding(self._plan, stage, facts)))
        self._monitor.add(running, self._secrets)
        return running

    def _get_data(self, stage: Stage) -> bool:
        """Read the shards of `data.after` once they are made. A stage that uses them waits for that.

        Returns False if there is too little to train on.
        """
        data = self._plan.config.data
        if not (data and data.after and self._plan.train_tokens is None):
            return True
        if uses_data(self._plan, stage, self._run.facts(self._number, stage.name)):
            self._wait_for_background([data.after])
        if data.after not in read_history(self._run).finished:
            return True
        has_enough = take_data(self._run, self._plan, data, self._executor, self._monitor)
        self._plan = effective_plan(self._run, read_history(self._run))
        return has_enough
