"""Reads train_gpt2cu's command line as llm.c will, and adds the flags that give each process its rank."""

import os
import re

from containerrun.config.placeholders import Late
from containerrun.launchers.base import Launcher, Topology

FLAG = re.compile(r"-[a-z]{1,2}")
_PATH_FLAGS = ("-e", "-i", "-j", "-o", "-pf", "--output")
_WRAPPER = re.compile(
    r"nsys|profile|ncu|numactl|nice|ionice|chrt|taskset|env|time|timeout|stdbuf|strace|perf|gdb|valgrind"
    r"|compute-sanitizer|mpirun|mpiexec|srun"
)
_DEFAULTS = {"-b": 4, "-t": 1024, "-d": -1, "-x": -1, "-v": 20, "-m": 20, "-s": 20, "-g": 64, "-w": 1, "-pn": 1}
_DEFAULTS |= dict.fromkeys(("-u", "-n", "-a", "-z"), 0)


def unpaired(words: list[str]) -> str | None:
    """Finds the first word that should start a `-x VALUE` pair, and does not."""
    pairs = zip(words[::2], [*words[1::2], None], strict=False)
    return next((f for f, value in pairs if not FLAG.fullmatch(f) or value is None or FLAG.fullmatch(value)), None)


def named_program(argv: list[str]) -> int | None:
    """Finds where train_gpt2cu is, if it has about that name."""
    for i, word in enumerate(argv):
        if re.fullmatch(r"train_gpt2[\w-]*cu[\w-]*", os.path.basename(word)) and (
            not i or argv[i - 1] not in _PATH_FLAGS
        ):
            return i
    return None


def flag_words(argv: list[str]) -> list[str]:
    """Returns the program's own words. An interpreter, or a wrapper with flags of its own, may come before."""
    if (program := named_program(argv)) is not None:
        return argv[program + 1 :]
    first = next((i for i, word in enumerate(argv) if i and word.startswith("-")), len(argv))
    is_wrapped = bool(argv and _WRAPPER.fullmatch(os.path.basename(argv[first - 1])))
    for i in range(first + 1, len(argv)) if is_wrapped or unpaired(argv[first:]) is not None else ():
        is_path, follows_flag = "/" in argv[i], argv[i - 1].startswith("-")
        may_be_program = (is_path or not follows_flag) if is_wrapped else (is_path and not follows_flag)
        if may_be_program and not argv[i].startswith("-") and unpaired(argv[i + 1 :]) is None:
            return argv[i + 1 :]
    return argv[first:]


def flags_of(argv: list[str]) -> dict[str, str]:
    """Returns llm.c's flags with their values. The last repeat wins, and -bs is -b, as llm.c reads them."""
    words = flag_words(argv)
    return {"-b" if flag == "-bs" else flag: value for flag, value in zip(words[::2], words[1::2], strict=False)}


class LlmcLauncher(Launcher):
    def rank_argv(self, words: list[str], launcher_args: list[str], topology: Topology, rank: str) -> list[str]:
        given = flags_of(words)
        method = given.get("-pi", "fs" if topology.sync_dir else "tcp")
        ours = {"-y": "1" if topology.resuming else "0", "-pi": method}
        if method == "fs":
            ours["-pf"] = topology.sync_dir
        elif method == "tcp":
            ours["-ps"] = topology.master_addr
        ours |= {"-pn": str(topology.world_size), "-pg": str(topology.ranks_per_node), "-pr": rank}
        if topology.resuming and given.get("-y") != "1":
            given.pop("-y", None)  # the last repeat wins, and `-y 0` would silently start afresh
        return words + [word for flag, value in ours.items() if flag not in given for word in (flag, value)]


def is_shell(argv: list[str]) -> bool:
    """Whether the flags are inside a shell line, where we cannot read them."""
    return argv[:1] in (["bash"], ["sh"]) and "-c" in argv[1:4]


class Flags:
    def __init__(self, argv: list[str]) -> None:
        self.given = {} if is_shell(argv) else flags_of(argv)
        self.are_all_seen = not is_shell(argv) and (named_program(argv) is not None or "-pn" in self.given)
        """False for a script, which may add flags of its own."""
        self.uses_mpi = self.given.get("-pi", "mpi") == "mpi"

    def number(self, flag: str) -> int | None:
        """Returns the flag's value or its default. None where that is not known, or is no plain whole number."""
        if flag == "-pn" and self.uses_mpi:
            return None
        if (value := self.given.get(flag)) is None:
            return _DEFAULTS.get(flag) if self.are_all_seen else None
        return int(value) if not isinstance(value, Late) and re.fullmatch(r"-?\d{1,18}", value) else None

    def micro_batch(self, ranks: int | None = None) -> int:
        """Counts the tokens that all ranks read at once, or 0 if that is not known."""
        sizes = [max(0, size or 0) for size in (self.number("-b"), self.number("-t"), ranks or self.number("-pn"))]
        return sizes[0] * sizes[1] * sizes[2]

    def batch(self, ranks: int | None = None) -> int:
        """Counts the tokens of one step, or 0 if that is not known."""
        return self.micro_batch(ranks) if self.number("-d") == -1 else max(0, self.number("-d") or 0)

    def steps(self, train_tokens: int, ranks: int | None = None) -> int | None:
        if (steps := self.number("-x")) != -1:
            return steps
        return train_tokens // batch if train_tokens and (batch := self.batch(ranks)) else None

    @property
    def train_pattern(self) -> str | None:
        return self.given.get("-j" if self.number("-a") == 1 else "-i")
