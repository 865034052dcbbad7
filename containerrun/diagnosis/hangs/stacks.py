"""Reads where each rank is from the answers of nodes/scripts/stacks.sh."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from containerrun.log import passed_over

_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
_LIBRARY = re.compile(r"^<(?!string>)|/(site|dist)-packages/|/lib(64)?/python\d|/containerrun_hooks/")


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class _Report(Struct):
    frames: list[StackFrame] = []
    collectives: dict[str, int] = {}
    completed: dict[str, int] = {}
    pending: bool = False
    uses_nccl: bool = False


class ProcessState(Struct, kw_only=True):
    pid: int = 0
    parent: int = 0
    name: str = ""
    state: str = ""
    """The kernel's letter: R runs, S sleeps, D waits for a disk, T is stopped. Empty once it has ended."""
    wchan: str = ""
    frames: list[StackFrame] = []
    """The innermost first."""
    torch_rank: int | None = None
    collectives: dict[str, int] = {}
    """How many it has begun, by process group."""
    pending: bool = False
    """Whether one of them has not ended."""
    completed: dict[str, int] = {}
    """How many have ended, where NCCL's flight recorder tells."""
    uses_nccl: bool = False

    @property
    def own_frame(self) -> StackFrame | None:
        """Find the innermost frame that is in no library."""
        own = (frame for frame in self.frames if not _LIBRARY.search(frame.file))
        return next(own, self.frames[0] if self.frames else None)

    def is_in(self, pattern: str) -> bool:
        return any(re.search(pattern, frame.file) for frame in self.frames)


class RankState(Struct, kw_only=True):
    rank: int
    node: int
    log_rank: int
    """Whose log it writes to. It differs where the command starts ranks of its own."""
    main: ProcessState
    others: list[ProcessState] = []
    lost_peer: bool = False
    """Whether its log says that it gave up waiting."""

    @property
    def processes(self) -> list[ProcessState]:
        return [self.main, *self.others]

    @property
    def worker(self) -> ProcessState | None:
        """The data loader's worker that the rank is waiting for."""
        if not self.main.is_in(r"torch/utils/data/dataloader\.py$"):
            return None
        stopped = [process for process in self.others if process.state == "T"]
        fetching = [process for process in self.others if process.is_in(r"torch/utils/data/_utils/fetch\.py$")]
        return next(iter(stopped or fetching), None)

    @property
    def where(self) -> str | None:
        frame = (self.worker and self.worker.own_frame) or self.main.own_frame
        return frame.place if frame else None


class Stacks(Struct):
    ranks: list[RankState]
    silent_nodes: list[int] = []
    """The nodes that did not answer."""


def _take_report(process: ProcessState, text: str, folder: str) -> None:
    with passed_over(msgspec.DecodeError):  # it was cut short
        report = msgspec.json.decode(text.encode(errors="replace"), type=_Report)
        process.frames = [frame._replace(file=frame.file.removeprefix(folder)) for frame in report.frames]
        process.collectives, process.pending = report.collectives, report.pending
        process.completed, process.uses_nccl = report.completed, report.uses_nccl


def _take_line(process: ProcessState, line: str, folder: str) -> None:
    key, _, value = line.partition(" ")
    if frame := _DUMPED_FRAME.fullmatch(_ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), line)):
        number = int(frame[2]) if frame[2].isdecimal() else 0
        process.frames.append(StackFrame(frame[1].removeprefix(folder), number, frame[3]))
    elif key == "stat":
        name, _, rest = value.partition("(")[2].rpartition(") ")
        state, parent, *_ = rest.split()
        process.name, process.state, process.parent = name, state, int(parent)
    elif key == "wchan":
        process.wchan = "" if value == "0" else value
    elif key == "listens":
        process.torch_rank = int(value)
    elif key == "report":
        _take_report(process, value, folder)


def _families(answer: str) -> dict[int, list[ProcessState]]:
    """List each supervised process with its descendants, parents first."""
    families: dict[int, list[ProcessState]] = {}
    process, folder = ProcessState(), "\0"
    for line in answer.split("\n"):
        with passed_over(ValueError):  # the process ended while it was read
            match line.split(" ", 3):
                case ["process", owner, pid]:
                    families.setdefault(int(owner), []).append(process := ProcessState(pid=int(pid)))
                case ["cwd", *_]:
                    folder = line.removeprefix("cwd ") + "/" if line != "cwd " else folder
                case ["left", rank, owner, report]:
                    family, process = families.setdefault(int(owner), []), ProcessState(torch_rank=int(rank))
                    _take_report(process, report, folder)
                    family[:] = [process, *(other for other in family if other.torch_rank != process.torch_rank)]
                case _:
                    _take_line(process, line, folder)
    return families


def _descendants(root: ProcessState, family: Iterable[ProcessState]) -> list[ProcessState]:
    found, pids = [], {root.pid}
    for process in family:
        if process.parent in pids:
            found.append(process)
            pids.add(process.pid)
    return found


def _main_of(family: list[ProcessState]) -> ProcessState:
    """Pick the trainer among a rank's processes, and not a shell that waits for it."""
    in_group = (process for process in family if process.torch_rank is not None)
    in_python = (process for process in family if process.frames)
    working = (process for process in family if process.wchan != "do_wait" and "sigsuspend" not in process.wchan)
    return next(in_group, None) or next(in_python, None) or next(working, family[0])


def read_answer(node: int, answer: str) -> list[RankState]:
    ranks = []
    for owner, family in _families(answer).items():
        members = {process.torch_rank: process for process in family if process.torch_rank is not None}
        if len(members) > 1:
            ranks += [
                RankState(rank=rank, node=node, log_rank=owner, main=main, others=_descendants(main, family))
                for rank, main in members.items()
            ]
        else:
            main = _main_of(family)
            others = [process for process in family if process is not main]
            ranks.append(RankState(rank=owner, node=node, log_rank=owner, main=main, others=others))
    return ranks


def read_stacks(answers: dict[int, str | None]) -> Stacks:
    ranks = [rank for node, answer in answers.items() for rank in read_answer(node, answer or "")]
    return Stacks(sorted(ranks, key=lambda rank: rank.rank), [node for node in answers if answers[node] is None])
