"""Finds the warnings that an unattended start has not printed before. cron mails every line that is printed."""

import json
import re
from contextlib import suppress

from containerrun.log import passed_over
from containerrun.plan.model import Identity, digest
from containerrun.record import events, index
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, text_of, write_whole

# A run's id and a figure differ from night to night. The digits in a file's name say which file is meant.
_PASSING = re.compile(r"\d{8}_\d{6}(_\d+\b)?|(?<![\w./-])\d[\d,]*(\.\d+)?(e[-+]?\d+)?(?=[smhd]?(\.?$|\.?\s|[%,;:)]))")


def gist(warning: str) -> str:
    return _PASSING.sub("#", warning)


class NewWarnings:
    """Remembers the warnings printed for an identity. One that has gone away is new again if it comes back."""

    def __init__(self, identity: Identity) -> None:
        self._path = index.state_folder() / "cron" / f"{identity.key}.warnings"
        self._known: dict[str, list[str]] = {}
        with suppress(ValueError, TypeError):
            self._known = dict(json.loads(text_of(self._path)))

    def _keep(self, key: str, values: list[str]) -> None:
        if self._known.get(key, []) != values:
            self._known[key] = values
            with passed_over(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self._path, json.dumps(self._known))

    def _new(self, source: str, warnings: list[str], *, is_all: bool) -> list[str]:
        before, now = self._known.get(source, []), {digest(gist(text)): text for text in warnings}
        self._keep(source, sorted({*now, *(() if is_all else before)}))
        return [text for key, text in now.items() if key not in before]

    def of_checks(self, warnings: list[str], *, is_all: bool) -> list[str]:
        """Returns pre-flight's new warnings. Without `is_all` it was cut short, so the known ones are not forgotten."""
        return self._new("checks", warnings, is_all=is_all)

    def follow(self, run: RunDir) -> None:
        self._keep("following", [str(run.path)])

    def of_run(self) -> list[str]:
        """Returns the new warnings of the run that is followed, which may be an earlier night's."""
        for path in self._known.get("following", []):
            history = read_history(RunDir(path))
            warnings = [event.message for event in history.of_kind(events.Warned)]
            self._keep("following", [] if history.closed or not history.events else [path])
            return self._new("run", warnings, is_all=history.closed)
        return []
