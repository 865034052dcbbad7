"""One attempt: get the nodes ready, build, and walk the stages that have not finished."""

import socket
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from containerrun.backends.job import make_job
from containerrun.backends.runtime import image_name
from containerrun.backends.transport import Site, Transport
from containerrun.config.schema import Stage
from containerrun.driver import build_cache
from containerrun.driver.allocation import Allocation
from containerrun.driver.checkpoints import Checkpoints
from containerrun.driver.control import Control
from containerrun.driver.running import Running
from containerrun.driver.supervision import Over, Supervision, failed
from containerrun.errors import Error, Findings, Unreachable
from containerrun.gpu import cards
from containerrun.plan import preflight
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan, launcher_of
from containerrun.plan.shards import read_data, shard_table
from containerrun.record import create, events
from containerrun.record.diagnosis import with_hint
from containerrun.record.history import SUCCEEDED, Failure, History, Outcome, read_history
from containerrun.record.layout import BUILD, PRIVATE, RunDir
from containerrun.record.locks import Lock
from containerrun.record.logs import read_range
from containerrun.record.progress import saved_progress


def plan_with_data(run: RunDir, history: History) -> Plan:
    return run.plan if history.train_tokens is None else replace(run.plan, train_tokens=history.train_tokens)


def stage_gpus(stage: Stage, held: list[cards.Gpu]) -> list[cards.Gpu]:
    if not isinstance(stage.gpus, list):
        return held[: stage.gpus] if isinstance(stage.gpus, int) else held
    named = [gpu for name in stage.gpus if (gpu := cards.find(held, name))]
    return named if len(named) == len(stage.gpus) else held[: len(stage.gpus)]  # a resume may be on other cards


def _ipv4(address: str) -> str:
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname(address)
    return address


class Attempt:
    def __init__(
        self,
        run: RunDir,
        transport: Transport,
        control: Control,
        allocation: Allocation | None,
        secrets: dict[str, str],
    ) -> None:
        self._run, self._transport, self._secrets = run, transport, secrets
        self._history = read_history(run)
        self._plan = plan_with_data(run, self._history)
        self._number = self._history.attempt + 1
        self._supervision = Supervision(run, transport, control, allocation)
        self._stage: str | None = None
        self._site: Site

    def make(self, cause: str) -> Outcome:
        outcome: Outcome | None = SUCCEEDED
        try:
            self._walk(cause)
        except Over as over:
            outcome = over.outcome
        except (Error, OSError) as error:
            kind = "node_lost" if isinstance(error, Unreachable) and self._plan.config.hosts else "start"
            outcome = Outcome("failed", with_hint(Failure(kind, str(error).rstrip("."), self._stage)))
        return self._supervision.tear_down(outcome)

    def _walk(self, cause: str) -> None:
        run, plan, finished = self._run, self._plan, self._history.finished
        must_build = bool(plan.config.build) and BUILD not in finished
        events.append(run, "attempt", number=self._number, cause=cause, phase="building" if must_build else "running")
        self._site = self._transport.prepare(run, self._number)
        self._record_site()
        if must_build:
            self._build()
        self._transport.share(run, [run.build.name, f"{PRIVATE}/{run.pinned.name}"])
        data = plan.config.data
        for stage in plan.stages:
            if stage.name not in finished:
                self._stage = stage.name
                self._wait_for(stage.wait_for)
                if data and data.after and self._plan.train_tokens is None:
                    self._read_data_if_made()
                self._start(stage)
                self._wait_for([] if stage.background else [stage.name])
        self._wait_for([stage.name for stage in plan.stages])

    def _wait_for(self, names: list[str]) -> None:
        supervision = self._supervision
        supervision.until(lambda: not any(one.name in names for one in supervision.running))

    def _record_site(self) -> None:
        site = self._site
        for node, gpus in site.gpus.items():
            described = {"uuids": [gpu.uuid for gpu in gpus], "indexes": [gpu.number for gpu in gpus]}
            events.append(self._run, "gpus", node=node, host=site.hosts[node], **described)
        for name, image in site.images[self._plan.nodes[0]].items():
            ids = {site.hosts[node]: images[name].id for node, images in site.images.items() if name in images}
            events.append(self._run, "image", name=name, id=image.id, digest=image.digest, ids=ids)

    def _facts(self, stage: str) -> Facts:
        site, facts = self._site, self._run.facts(self._number, stage)
        sync_dir = facts.sync_dir if site.shared or self._plan.config.nodes == 1 else ""
        port = self._plan.config.master_port or self._transport.free_port()
        return facts._replace(
            master_addr=site.master_addr, master_port=port, sync_dir=sync_dir, checkpoint="", checkpoint_step=0
        )

    def _running(self, name: str, binding: Binding, nodes: list[int], meta: str = "") -> Running:
        stage, site = binding.stage, self._site
        jobs = []
        for node in nodes:
            image = site.images[node].get(image_name(stage))
            gpus, own_meta = stage_gpus(stage, site.gpus[node]), meta if node == self._plan.nodes[0] else ""
            jobs.append(make_job(self._run, binding, name, node, gpus, image.id if image else "", own_meta))
        return Running(self._run, self._transport, name, stage, jobs)

    def _start(self, stage: Stage) -> None:
        run, plan = self._run, self._plan
        if not (nodes := plan.nodes_of(stage)):
            events.append(run, "stage_ended", stage=stage.name, succeeded=True)
            return
        history = read_history(run)
        checkpoints = Checkpoints(run, plan, stage, history, [self._transport.machine(node) for node in nodes])
        facts = self._facts(stage.name)
        if checkpoint := checkpoints.choose():
            checkpoints.select(checkpoint)
            facts = facts._replace(checkpoint=checkpoint.path, checkpoint_step=checkpoint.step or 0)
        binding = Binding(plan, stage, facts)
        if not facts.sync_dir:
            binding.facts = binding.facts._replace(master_addr=_ipv4(binding.facts.master_addr))
        wants_meta = not history.stages.keys() - {BUILD} or (
            stage == plan.main_stage and stage.name not in history.stages
        )
        running = self._running(stage.name, binding, nodes, create.meta_text(binding, {}) if wants_meta else "")
        running.follow(checkpoints, checkpoint, saved_progress(run, history) if checkpoint else None)
        self._supervision.add(running, self._secrets)

    def _build(self) -> None:
        run, plan, stage = self._run, self._plan, self._plan.main_stage
        node = plan.nodes[0]
        lock = Lock(Path(plan.config.workspace, ".containerrun-build.lock"))
        image = self._site.images[node].get(image_name(stage))

        def key() -> str | None:
            # On a node that is apart, the files that are built are not the ones that we can hash.
            return (
                None if node in self._transport.apart() else build_cache.cache_key(plan, image, self._site.gpus[node])
            )

        def is_cached() -> bool:
            return (found := key()) is not None and build_cache.restore(found, run)

        if not (cached := is_cached()):
            if not lock.take():
                events.append(run, "note", message="waiting for another run's build in this workspace")
                self._supervision.until(lock.take)
            try:
                if not (cached := is_cached()):
                    before = key()
                    log = self._compile(node, lock)
                    if before and before == key():
                        build_cache.store(before, run, log)
            finally:
                lock.release()
        log_text = read_range(run.build_log, 0, 1 << 24).decode(errors="replace")
        for other in plan.stages:
            if problem := launcher_of(other).build_problem(log_text, plan.config.nodes * other.ranks_per_node):
                raise failed(Failure("build", problem, log=run.build_log.name))
        events.append(run, "stage_ended", stage=BUILD, succeeded=True, cached=cached)

    def _compile(self, node: int, lock: Lock) -> bytes:
        """Returns the build's output."""
        run = self._run
        running = self._running(BUILD, Binding(self._plan, self._plan.main_stage, self._facts(BUILD)), [node])
        running.jobs[0].folders.append(str(run.build))
        self._supervision.add(running, self._secrets)
        if (process := running.jobs[0].process) and process.is_local:
            lock.share_with(process)

        def is_over() -> bool:
            lock.renew()
            return not self._supervision.running

        self._supervision.until(is_over)
        self._transport.collect(run, node, [run.build.name])
        return read_range(run.build_log, running.offsets[0], 1 << 24)

    def _read_data_if_made(self) -> None:
        run, config, findings = self._run, self._plan.config, Findings()
        assert config.data
        if config.data.after not in read_history(run).finished:
            return
        scans = read_data(config.workspace, replace(config.data, settle=0.0), findings, lambda _: None)
        findings.refuse()
        plan = replace(self._plan, train_tokens=scans["train"].tokens if "train" in scans else 0)
        preflight.check_steps(plan, findings)
        for stage in plan.stages:
            preflight.check_stage(plan, stage, run.facts(1, stage.name), scans, findings, lambda _: None)
        findings.refuse()
        create.write_shards(run, scans, shard_table(scans))
        self._transport.share(run, [f"{PRIVATE}/{run.pinned.name}"])
        events.append(run, "data", train_tokens=plan.train_tokens)
        self._plan = plan
