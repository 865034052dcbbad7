"""Finding a sweep's trials. A sweep has no record of its own: it is the newest run of each tag S.1, S.2..."""

import re
from pathlib import Path

from containerrun.plan.model import Identity
from containerrun.record import index
from containerrun.record.layout import RunDir
from containerrun.record.links import identity_of


def trial_identity(sweep: Identity, number: int) -> Identity:
    return sweep._replace(tag=f"{sweep.tag}.{number}")


class TrialFinder:
    """`sweep` has the sweep's name as its tag. Each directory's plan is read once, however often it is asked."""

    def __init__(self, sweep: Identity, run_root: Path) -> None:
        self._sweep, self._root = sweep, run_root
        self._pattern = re.compile(rf"\d{{8}}_\d{{6}}_{re.escape(sweep.tag or '')}\.(\d+)(_\d+)?")
        self._known: dict[str, RunDir] = {}

    def newest(self) -> dict[int, RunDir]:
        """By number."""
        found = {}
        for name in sorted(index.listing(self._root), key=index.age_order):
            if match := self._pattern.fullmatch(name):
                run, number = self._known.get(name) or RunDir(self._root / name), int(match[1])
                if name in self._known or identity_of(run) == trial_identity(self._sweep, number):
                    found[number] = self._known[name] = run
        return dict(sorted(found.items()))
