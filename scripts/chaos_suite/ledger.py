"""What the trainers say that they did, kept outside the run. The checks believe this, and not containerrun's record.

| kind | fields |
| --- | --- |
| start | the hash of its source, the hash of its secret, its cards, then its arguments |
| resumed | path, step, and the run that saved it |
| step, val | the number that it has printed |
| saving, opened | path and step, before and after it opens the file |
| written, saved | path, step and hash: whole under a temporary name, and whole in its place |
| removed | path, and the step that it has reached |
| held | the point at which it waits |
| term | none. It has a handler, and has had SIGTERM |
| exit | the code, why (done, term, crash, torn, peer, disk), and the hash of its source by then |
"""

from pathlib import Path
from typing import NamedTuple


class Line(NamedTuple):
    run: str
    """NAME/RUN_ID."""
    tag: str
    stage: str
    attempt: int
    rank: int
    kind: str
    fields: list[str]

    @property
    def path(self) -> str:
        return self.fields[0]

    @property
    def step(self) -> int:
        return int(self.fields[1])

    @property
    def hash(self) -> str:
        return self.fields[2]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / "ledger.log"
        self._holds: set[str] = set()
        self._lines: list[Line] = []
        self._read = 0

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o777)
        self.file.touch()
        self.file.chmod(0o666)
        self._write_holds()

    def lines(self, **wanted: object) -> list[Line]:
        """Those that have these values, such as `kind="saved"`, in the order in which they were written."""
        if self.file.stat().st_size > self._read:
            text = self.file.read_bytes()
            *whole, rest = text[self._read :].split(b"\n")
            self._read = len(text) - len(rest)
            for run, tag, stage, attempt, rank, kind, *fields in (line.decode().split("\t") for line in whole):
                self._lines.append(Line(run, tag, stage, int(attempt), int(rank), kind, fields))
        return [line for line in self._lines if all(getattr(line, name) == value for name, value in wanted.items())]

    def hold(self, point: str, attempt: int | str = "*", tag: str = "*") -> None:
        """Have trainers wait at a point, so that a fault comes at the same moment on a slow machine.

        At `start`, `step-N` and `end` they still heed SIGTERM, and at the last two, requests to save. `save`, `save-N`
        and `asked` are in the middle of a save, whose file grows meanwhile. `term` is in the handler of SIGTERM.
        """
        self._holds.add(f"{point}/{attempt}/{tag}")
        self._write_holds()

    def release(self, point: str = "", attempt: int | str = "", tag: str = "") -> None:
        """Lift the holds that match all that is given. `save` matches `save-3` too."""

        def matches(hold: str) -> bool:
            name, *rest = hold.split("/")
            pairs = zip((str(attempt), tag), rest, strict=True)
            return point in ("", name, name.partition("-")[0]) and all(given in ("", its) for given, its in pairs)

        self._holds = {hold for hold in self._holds if not matches(hold)}
        self._write_holds()

    def _write_holds(self) -> None:
        (new := self.folder / "holds.new").write_text("".join(f"{hold}\n" for hold in self._holds))
        new.replace(self.folder / "holds.log")
