"""The build: from the cache, or as a job on the first node under the workspace's lock."""

from collections.abc import Callable
from pathlib import Path

from containerrun.backends.base import Site, Transport
from containerrun.driver import build_cache
from containerrun.driver.monitor import Supervision, failed
from containerrun.driver.patience import patiently
from containerrun.driver.stage import Running
from containerrun.nodes.runtimes.base import image_name
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.paths import is_within
from containerrun.record import events
from containerrun.record.history import Failure
from containerrun.record.layout import BUILD, RunDir
from containerrun.record.locks import Lock
from containerrun.record.logs import read_range

_LOG_BYTES = 1 << 24


class Build:
    def __init__(self, run: RunDir, plan: Plan, transport: Transport, site: Site, supervision: Supervision) -> None:
        self._run, self._plan, self._transport, self._site, self._supervision = run, plan, transport, site, supervision
        self._node = plan.nodes[0]
        self._lock = Lock(Path(plan.config.workspace, ".containerrun-build.lock"))

    def make(self, start: Callable[[], Running]) -> None:
        """`start` starts the job that compiles. Raises Over."""
        run, plan = self._run, self._plan
        if not (cached := self._restore()):
            if not self._lock.take():
                events.append(run, "note", message="waiting for another run's build in this workspace")
                self._supervision.until(self._lock.take)
            try:
                if not (cached := self._restore()):
                    before = self._key()
                    log = self._finish(start())
                    if before and before == self._key():
                        build_cache.store(before, run, log)
            finally:
                self._lock.release()
        log_text = read_range(run.build_log, 0, _LOG_BYTES).decode(errors="replace")
        for stage in plan.stages:
            if problem := trainer_of(stage).build_problem(log_text, plan.config.nodes * stage.ranks_per_node):
                raise failed(Failure("build", problem, log=run.build_log.name))
        events.append(run, "stage_ended", stage=BUILD, succeeded=True, cached=cached)

    def _key(self) -> str | None:
        plan, config = self._plan, self._plan.config
        # We hash our own files. A host is known to build the same ones only if it sees a run directory among them.
        is_remote = config.hosts and plan.node_rank is None
        if is_remote and (self._node in self._transport.apart() or not is_within(config.run_root, config.workspace)):
            return None
        image = self._site.images[self._node].get(image_name(plan.main_stage))
        return build_cache.cache_key(plan, image, self._site.gpus[self._node])

    def _restore(self) -> bool:
        return (key := self._key()) is not None and build_cache.restore(key, self._run)

    def _finish(self, running: Running) -> bytes:
        """Returns the build's output."""
        run, transport, node = self._run, self._transport, self._node
        if (process := running.jobs[0].process) and process.is_local:
            self._lock.share_with(process)

        def is_over() -> bool:
            self._lock.renew()
            return not self._supervision.running

        self._supervision.until(is_over)
        patiently(transport, self._supervision, [node], lambda: transport.collect(run, node, [run.build.name]))
        return read_range(run.build_log, running.offsets[0], _LOG_BYTES)
