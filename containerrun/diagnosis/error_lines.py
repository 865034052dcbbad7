"""Finds the error in a log: which lines show it, and which one line says it.

Only what follows the last step line is read, so an error that the script trained past gives no hint. The error is
Python's last traceback with those chained to it, the message above a C++ stack, a C assertion or llm.c's error line,
or a compiler's first error. In a log that ranks share, it is the first exception that is not a lost peer.
"""

import copy
import re
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from containerrun.diagnosis import hints
from containerrun.logs.files import read_end, screen_lines
from containerrun.logs.lines import ProgressParser

_READ_BYTES, _READ_LINES = 1 << 19, 5000
_NEAR = 40
"""So many lines above an error may explain it, as NCCL's warnings do."""
_FAR = 60
"""A process that printed so many lines after an error has outlived it."""
_STEPS_AHEAD = 10
"""So many step lines may follow a fatal error in a shared log, from ranks that have not noticed yet."""
_LAST_LINES = 200

# As torch, torchrun --tee, mpirun --tag-output and srun --label mark a rank's lines.
_RANK_PREFIX = re.compile(r"(?:\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std\w+>:| {0,3}\d{1,4}:(?= |$))+ ?")
_BAR = re.compile(r".{0,500}?\d(?:it)? \[\d+:\d\d[^\]]{0,500}\] *")
_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = re.compile("During handling of the above exception|The above exception was the direct cause")
_PASSED_OVER = re.compile("Exception ignored |--- Logging error ---|Error in atexit")
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*[A-Za-z_]\w*(?:: .*|:)?$")
_NOT_AN_EXCEPTION = re.compile(r"(?:[a-z]+|[A-Z]+|Warning|Info)(?::|$)")
_NATIVE = re.compile(
    r"terminate called after throwing|\bAssertion [`'].*' failed|Assertion failed: |Fatal Python error: "
    r"|\[(?:CUDA|NCCL|MPI|cuBLAS|CUDNN) ERROR\]|^thread '.*' panicked at"
)
_COMPILER = re.compile(r"\S+(?::\d+|\(\d+\)): (?:fatal )?error\b")
_ERROR_LINE = re.compile(r"(?:[\w.]*(?:Error|Exception)|(?:\S+: )?(?:(?i:fatal )?error|ERROR|FATAL|fatal)): ")
_FRAME = re.compile(rf"(?:{_RANK_PREFIX.pattern})?\s*(?:frame )?#\d+:? ")
_LAUNCHER_LINE = re.compile(
    r"[WE]\d{4} [\d:.]+ .{0,200}distributed/elastic|(?:\[.{0,30}\] |\w+:)torch\.distributed\.elastic"
    r"|mpirun (?:detected|noticed)|srun: error: "
)
_LAUNCHER_EXCEPTION = re.compile(r"\S*ChildFailedError|subprocess\.CalledProcessError")
_WORKER_EXIT = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: \d+")
_WORKER_KILLED = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\n +exitcode +: -(4|7|8|9|11) ")


class Found(NamedTuple):
    shown: list[str]
    """What to quote."""
    line: str = ""
    """The error's own line, if there is one."""
    error: str = ""
    """All of the error, with what is chained to it. Where none was recognised, the log's last lines."""
    context: str = ""
    """The error and what was printed around it since the last sign of health, less other errors."""
    raised: bool = False
    """Whether it is a Python exception."""


@dataclass
class _Block:
    """One process's account of one error."""

    kind: str
    """traceback, native, compiler, line, or ignored."""
    rank: str
    numbers: list[int] = field(default_factory=list)
    line: str = ""
    line_number: int = 0
    expects: str = ""
    """What must still come: an exception after frames, a traceback after a link in a chain, or a message."""

    @property
    def is_fatal(self) -> bool:
        """Tell whether the process died of it. Torch marks a traceback with its rank only when nothing caught it."""
        return self.kind == "native" or (self.kind == "traceback" and "[rank" in self.rank)

    def take(self, number: int, text: str) -> bool:
        """Read this process's next line. Returns whether it goes on with the error's own account."""
        if _TRACEBACK in text:
            # "Original Traceback" is how a loader's worker passes its exception on.
            if self.expects not in ("traceback", "exception") and not text.startswith("Original "):
                return False
            self.expects = "exception"
        elif self.expects == "exception" and _EXCEPTION.match(text) and not _NOT_AN_EXCEPTION.match(text):
            self.line, self.line_number, self.expects = text, number, ""
        elif self.expects == "message" and text.strip():
            said = text.strip().removeprefix("what():").strip()
            self.line = f"{self.line} {said}" if self.line.endswith(":") else said
            self.line_number, self.expects = number, ""
        elif _CHAINED.match(text) and self.kind in ("traceback", "ignored"):
            self.expects = "traceback"
        else:
            return bool(self.expects) and not _NATIVE.search(text)
        return True


def _start(number: int, rank: str, text: str) -> _Block | None:
    if _PASSED_OVER.match(text):
        return _Block("ignored", rank, [], "", number, "traceback")
    if _TRACEBACK in text:
        return _Block("traceback", rank, [], "", number, "exception")
    if _NATIVE.search(text):
        message_follows = text.endswith(":") or "terminate called" in text
        return _Block("native", rank, [], text, number, "message" if message_follows else "")
    if _COMPILER.match(text):
        return _Block("compiler", rank, [], text, number)
    return _Block("line", rank, [], text, number) if _ERROR_LINE.match(text) else None


def _blocks(lines: list[str]) -> list[_Block]:
    """Split a log into its errors, reading each rank's lines by themselves however they are interleaved."""
    blocks: list[_Block] = []
    current: dict[str, _Block] = {}
    for number, line in enumerate(lines):
        rank = prefix[0] if (prefix := _RANK_PREFIX.match(line)) else ""
        # In an exception group, the group's own line is the one that is indented least.
        text, rank = re.sub(r"^  [+|] ", "", line[len(rank) :]), rank.strip()
        block = current.get(rank)
        if _LAUNCHER_LINE.match(line):
            if block and not block.expects:
                del current[rank]
            continue
        if not (block and block.take(number, text)) and (started := _start(number, rank, text)):
            block = current[rank] = started
            blocks.append(block)
        # A message may have several lines, but not without end.
        if block and (block.expects or len(block.numbers) < 2 or _is_near(block, text)):
            block.numbers.append(number)
    return [block for block in blocks if block.line]


def _text(lines: list[str], numbers: list[int]) -> str:
    return "\n".join(lines[number] for number in numbers)


def _is_near(block: _Block, text: str) -> bool:
    return bool(_FRAME.match(text)) or len(block.numbers) < _FAR or block.numbers[-_FAR] <= block.line_number


def _signs_of_health(raw_lines: list[bytes], parser: ProgressParser) -> list[int]:
    """List the numbers of the lines that show a step being taken, the latest first."""
    signs: list[int] = []
    is_farewell = False
    for number, raw in enumerate(raw_lines):
        steps = {reading.step for reading in parser.read_all(raw[-4096:]) if reading.is_training}
        # An error's message may quote a step and a loss.
        if steps and (b"\r" in raw.rstrip() or not re.search(rb"(Error|Exception): ", raw)):
            signs.append(number)
            # A bar is drawn once more as its process exits, below the traceback.
            is_farewell = len(steps) == 1 and bool(_BAR.match(raw.decode(errors="replace").strip()))
    return signs[-2::-1] if is_farewell else signs[::-1]


def _latest_signs(raw_lines: list[bytes], parser: ProgressParser) -> list[int]:
    """Find the last step lines. Where the log ends mostly in steps, the rest need not be parsed."""
    if (skipped := len(raw_lines) - _LAST_LINES) > 0:
        signs = _signs_of_health(raw_lines[skipped:], copy.deepcopy(parser))
        if len(signs) > _LAST_LINES // 2:
            return [skipped + number for number in signs]
    return _signs_of_health(raw_lines, parser)


def _lost_a_peer(block: _Block, lines: list[str]) -> bool:
    known = hints.explain(_text(lines, block.numbers))
    return bool(known and known.cause == hints.PEER_LOST)


def _worker_exit(lines: list[str], start: int) -> _Block | None:
    """Find what torchrun said of a worker that printed no error itself."""
    for number in reversed(range(start, len(lines))):
        if found := _WORKER_EXIT.search(lines[number]):
            return _Block("line", "", [number], f"a worker {found[0]}", number)
    return None


def _worker_killed(lines: list[str], start: int) -> _Block | None:
    """Find a killed worker in torchrun's summary, whose "Root Cause" may be a rank that only lost this one."""
    for number in range(start, len(lines) - 1):
        if found := _WORKER_KILLED.search("\n".join(lines[number : number + 2])):
            line = f"its rank {found[1]} was killed by {signal.Signals(int(found[2])).name}"
            return _Block("line", "", [number, number + 1], line, number)
    return None


def _choose(blocks: list[_Block], lines: list[str], signs: list[int], *, shared: bool) -> _Block | None:
    healthy = signs[0] if signs else 0
    ahead = signs[_STEPS_AHEAD] if len(signs) > _STEPS_AHEAD else 0
    recent = [block for block in blocks if block.line_number >= (ahead if shared and block.is_fatal else healthy)]
    wrappers = [block for block in recent if _LAUNCHER_EXCEPTION.match(block.line)]
    recent = [block for block in recent if block.kind != "ignored" and block not in wrappers]
    if not (shared or wrappers):
        far = [0, *(number for number, line in enumerate(lines) if not _FRAME.match(line))][-_FAR:][0]
        recent = [block for block in recent if block.kind == "compiler" or block.is_fatal or block.line_number >= far]
    errors = [block for block in recent if block.kind != "line"]
    if not (shared or any(block.kind == "compiler" for block in errors)):
        # One process: it outlived all but its last exception, though it may crash as it then exits.
        last = max((n for n, block in enumerate(errors) if block.kind == "traceback"), default=0)
        errors = errors[last:]
    else:
        errors.sort(key=lambda block: (block.line_number < healthy, not block.is_fatal))
    own = (block for block in errors if not _lost_a_peer(block, lines))
    others = [*errors, *reversed(recent), _worker_exit(lines, healthy), *reversed(wrappers)]
    return next(own, None) or _worker_killed(lines, healthy) or next(filter(None, others), None)


def _fold_frames(lines: list[str]) -> list[str]:
    """Shorten each C++ stack to its first frames."""
    folded: list[str] = []
    depth = 0
    for line in lines:
        depth = depth + 1 if _FRAME.match(line) else 0
        if depth > 3:
            folded[-1] = f"... {depth - 2} more frames"
        else:
            folded.append(line)
    return folded


def _without_bar(line: str) -> str:
    """Take a progress bar off the start of a line: a bar does not end its line, so an error may follow it."""
    bar = _BAR.match(line) if " [" in line else None
    return line[bar.end() :] if bar and "%" in bar[0] and "Error" not in bar[0] else line


def find_error(data: bytes, parser: ProgressParser | None = None, count: int = 10, *, alone: bool = False) -> Found:
    """Find the error that follows the last step line. Where there is none, the last `count` lines are shown.

    `alone`: the log is known to be one process's at a time.
    """
    screen = screen_lines(data)[-_READ_LINES:]
    lines = [_without_bar(line) for line in screen]
    signs = _latest_signs(data.removesuffix(b"\n").split(b"\n")[-_READ_LINES:], parser or ProgressParser())
    healthy, blocks = signs[0] if signs else 0, _blocks(lines)
    shared = len({block.rank for block in blocks} - {""}) > 1 or any(map(_LAUNCHER_LINE.match, lines[healthy:]))
    shared = shared and not alone
    if not (block := _choose(blocks, lines, signs, shared=shared)):
        said = lines[max(healthy, len(lines) - _NEAR) :]
        return Found(screen[-count:], "", "\n".join(said[-10:]), "\n".join(said))
    first, last = block.numbers[0], block.numbers[-1]
    others = {n for other in blocks if other is not block and other.kind != "line" for n in other.numbers}
    others -= {n for other in blocks for n in other.numbers if n > other.line_number and not shared}
    around = range(max(min(healthy, first), first - _NEAR), len(lines))
    context = [number for number in around if number not in others]
    # A lone line, such as "Error: training failed", may only sum up those above it.
    error = [number for number in context if number >= first - 5] if block.kind == "line" else block.numbers
    if shared or len(lines) - last > count:
        shown = [screen[number] for number in block.numbers]
    else:
        shown = screen[max(0, min(first, len(lines) - count)) :]
    return Found(
        _fold_frames(shown), block.line.strip(), _text(lines, error), _text(lines, context), block.kind == "traceback"
    )


def read_error(log: Path, not_before: int = 0, parser: ProgressParser | None = None, count: int = 10) -> Found:
    # A launcher's log has no offset at which the attempt began, so its last error counts and not its first.
    return find_error(read_end(log, _READ_BYTES, not_before), parser, count, alone=log.name.startswith("launcher_"))


def relevant_lines(log: Path, not_before: int = 0, count: int = 10, parser: ProgressParser | None = None) -> list[str]:
    """Return the lines that show the log's error, or else its last ones."""
    shown = read_error(log, not_before, parser, count).shown
    return [line if len(line) < 2000 else line[:2000] + "..." for line in shown]
