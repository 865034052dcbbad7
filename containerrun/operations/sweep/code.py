"""Gives a sweep's trials their code. Those that freeze the same files get them as they were at one moment."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from containerrun.code import snapshot
from containerrun.code.listing import Source
from containerrun.code.model import Code, LiveCode, edited_since_frozen
from containerrun.operations.start.planning import Planned
from containerrun.plan.model import Plan, digest
from containerrun.record.layout import RunDir


def _kind(plan: Plan, listing: Source | Code) -> str:
    """Return a key that trials share if their settings freeze the same files, even after one has been added."""
    links = sorted(name for name in listing.links if name not in listing.large or name.startswith("../"))
    outside = sorted(name for name in listing.files if name.startswith("../"))
    config = plan.config
    settings = (config.workspace, config.shared, config.env_file, config.build and config.build.outputs)
    return digest(repr([settings, listing.place, links, outside]))


def _kind_of(planned: Planned) -> str:
    return _kind(planned.plan, planned.source) if planned.source and planned.plan.config.snapshot else ""


class SweepCode:
    def __init__(self) -> None:
        self._first: dict[str, Planned] = {}
        self._origins: dict[str, RunDir] = {}
        self._wanted: Counter[str] = Counter()
        self._folder = Path()

    def changes_since(self, runs: Iterable[RunDir]) -> list[str]:
        """List the files in which the workspaces differ from the earlier trials, whose code new ones will take."""
        kinds: dict[str, RunDir] = {}
        for run in runs:
            config = run.plan.config
            kinds.setdefault(_kind(run.plan, Code.read(run)) if config.snapshot else config.workspace, run)
        frozen = {kind: run for kind, run in kinds.items() if run.plan.config.snapshot}
        # If a trial no longer has the sweep's code, the workspace has. Earlier formats linked whole folders.
        contained = {kind: run for kind, run in frozen.items() if run.plan.rules.keeps_to_its_code}
        self._origins = {kind: run for kind, run in contained.items() if not snapshot.lost(run)}
        found = [list(LiveCode(run).changed()) for kind, run in kinds.items() if kind not in frozen]
        found += map(edited_since_frozen, frozen.values())
        return list({name: None for names in found for name in names})

    def shared(self, planned: Planned) -> Planned:
        """Give a trial the listing of the first of its kind, as a thousand listings would fill the memory."""
        first = self._first.setdefault(kind, planned) if (kind := _kind_of(planned)) else planned
        return planned._replace(source=first.source, git=first.git)

    def begin(self, folder: Path, trials: list[Planned]) -> None:
        """Set the earlier trials' code aside in `folder`, as a trial may write to its own or be removed meanwhile."""
        self._folder, self._wanted = folder, Counter(filter(None, map(_kind_of, trials)))
        self._origins = {kind: self._set_aside(kind, run) for kind, run in self._origins.items() if self._wanted[kind]}

    def _set_aside(self, kind: str, run: RunDir) -> RunDir:
        self._folder.mkdir(0o700, exist_ok=True)
        return snapshot.set_aside(run, self._folder / kind)

    def with_origin(self, planned: Planned) -> Planned:
        origin = self._origins.get(_kind_of(planned))
        return planned._replace(code_from=origin.path if origin else None)

    def keep(self, planned: Planned, run: RunDir) -> None:
        """Set a trial's code aside for the next ones, once it has been recorded and before it starts."""
        if self._wanted[kind := _kind_of(planned)] > 1 and kind not in self._origins:
            self._origins[kind] = self._set_aside(kind, run)
