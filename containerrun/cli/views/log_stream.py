"""Reads a run's logs as one stream: one file's bytes as written, or several files' lines with a prefix."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from containerrun.logs.files import Follower, start_of_last_lines
from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir


class LogStream:
    """Reads the logs of the given ranks. With none, each stage's first rank; with `every_rank`, all of them."""

    def __init__(self, run: RunDir, ranks: Sequence[int] = (), *, every_rank: bool = False) -> None:
        self._run, self._ranks, self._every_rank = run, ranks, every_rank
        self._followers: dict[Path, tuple[Follower, bytes]] = {}
        self._names: dict[str, Path] = {}
        self._stages: set[str] = set()

    def ranks_in(self, stage: str) -> list[int]:
        plan = self._run.plan
        return sorted({*plan.ranks_of(plan.stage(stage)), *self._run.logged_ranks(stage)})

    def add(self, stage: str, tail: int | None = None, offsets: dict[int, int] | None = None) -> None:
        self._stages.add(stage)
        have, is_build = self.ranks_in(stage), self._run.plan.stage(stage).is_build
        ranks = have if self._every_rank or is_build else [rank for rank in self._ranks or have[:1] if rank in have]
        for rank in ranks:
            path = self._names[f"{stage}/{rank}"] = self._run.rank_log(stage, rank)
            start = (offsets or {}).get(rank, 0) if tail is None else start_of_last_lines(path, tail)
            prefixed = not is_build and (self._every_rank or len(self._ranks) > 1)
            self._followers.setdefault(path, (Follower(path, start), f"[rank {rank}] ".encode() if prefixed else b""))

    def marks(self) -> dict[str, int]:
        """Say how far each log has been given out, for a later stream to go on from."""
        return {name: self._followers[path][0].line_start for name, path in self._names.items()}

    def go_on_from(self, marks: dict[str, int]) -> None:
        offsets: dict[str, dict[int, int]] = {}
        for name, offset in marks.items():
            stage, _, rank = name.partition("/")
            offsets.setdefault(stage, {})[int(rank)] = offset
        for stage in offsets:
            self.add(stage, offsets=offsets[stage])

    def follow_into_later_stages(self, history: History) -> None:
        """Add the foreground stages after the ones being read, as they start."""
        stages = self._run.plan.stages
        first = min((index for index, stage in enumerate(stages) if stage.name in self._stages), default=0)
        later = {stage.name for stage in stages[first:] if not stage.background}
        # What was printed before a resume is not news.
        for event in history.since(events.Opened):
            if isinstance(event, events.StageStarted) and event.stage in later - self._stages:
                self.add(event.stage, offsets=event.offsets)

    def follow_new_ranks(self) -> None:
        """Add the ranks that the plan does not know, which launcher_args may start."""
        for stage in self._run.plan.stages:
            if stage.launcher_args and stage.name in self._stages:
                self.add(stage.name)

    def read(self, *, final: bool) -> Iterator[bytes]:
        """Yield the new output. If `final`, that includes last lines that have no newline."""
        for follower, prefix in self._followers.values():
            while data := follower.read():
                yield self._prefixed(prefix, follower.whole_lines(data)) if prefix else data
            if final and prefix:
                yield self._prefixed(prefix, follower.whole_lines(b"", final=True))

    @staticmethod
    def _prefixed(prefix: bytes, lines: bytes) -> bytes:
        return prefix + lines.removesuffix(b"\n").replace(b"\n", b"\n" + prefix) + b"\n" if lines else b""


def current_stage(run: RunDir, history: History) -> str:
    """Name the stage that failed, or else the foreground stage that started last."""
    failure = history.outcome and history.outcome.failure
    foreground = [stage.name for stage in run.plan.stages if not stage.background] or [run.plan.stages[0].name]
    started = [name for name in foreground if name in history.stages]
    return (failure and failure.stage) or (started[-1] if started else foreground[0])
