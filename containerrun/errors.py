"""Errors that users can act on, and the exit codes that go with them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

FAILED = 1
BAD_INPUT = 2
UNREACHABLE = 69
BUSY = 75
STOPPED = 130
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_MOST_LISTED = 40
E = TypeVar("E", bound="Error")


class Error(Exception):
    """Bad usage, configuration or pre-flight. The message names the file or key, and the fix.

    Code tells errors apart by their classes and attributes, never by their text.
    """

    code = BAD_INPUT
    host = ""
    """The host that the message names already."""

    def reworded(self: E, message: str) -> E:
        """The same error in other words."""
        error = type(self)(message)
        error.__dict__.update(self.__dict__)
        return error

    def about(self: E, host: str) -> E:
        self.host = host
        return self


class Refusal(Error):
    """Another program's refusal. `said` is its own words."""

    said = ""
    status = 0

    def saying(self, said: str, status: int = 0) -> "Refusal":
        self.said, self.status = said, status
        return self


class StartProblem(Error):
    """It stops `up`, but not a shell."""


class NodesNotPlaced(StartProblem):
    """The run is sound only with --node-rank."""


class Failed(Error):
    code = FAILED


class Unreachable(Error):
    code = UNREACHABLE


class Busy(Error):
    code = BUSY


class NoUsableCheckpoint(Error):
    """The trainer would reject them all, so no retry can help."""


class WouldOverwrite(Error):
    """The run's checkpoints would go where another's are."""


class Findings:
    """What checking has found, gathered so that all of it can be listed at once."""

    def __init__(self) -> None:
        self.problems: list[Error] = []
        self.warnings: list[str] = []
        self.unchecked: list[str] = []

    def add(self, problem: Error | str) -> None:
        if all(str(known) != str(problem) for known in self.problems):
            self.problems.append(Error(problem) if isinstance(problem, str) else problem)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    @property
    def is_cut_off(self) -> bool:
        """Whether one of the problems is that something does not answer."""
        return any(isinstance(problem, Unreachable) for problem in self.problems)

    @contextmanager
    def collect(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except Error as problem:
            self.add(problem.reworded(f"{prefix}{problem}"))

    @contextmanager
    def asking_cluster(self, *, lenient: bool) -> Iterator[None]:
        """Collect a problem. If `lenient`, a cluster that does not answer is only marked as not checked."""
        with self.collect():
            try:
                yield
            except Unreachable as error:
                if not lenient:
                    raise
                self.unchecked.append(str(error))

    def refuse(self) -> None:
        """Raise every problem as one error, with the code of the one that waiting would help least."""
        if len(self.problems) == 1:
            raise self.problems[0]
        if self.problems:
            lines = ["  - " + str(problem).replace("\n", "\n    ") for problem in self.problems[:_MOST_LISTED]]
            lines += ["  ... and more, once these are mended."] * (len(self.problems) > _MOST_LISTED)
            worst = min(self.problems, key=lambda problem: problem.code)
            raise worst.reworded("\n".join([f"{len(self.problems)} problems:", *lines]))
