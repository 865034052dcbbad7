"""The checks that need torch: its own out-of-memory error, and two ranks that crash, save and hang."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_check.results import Failed, Skipped, require
from gpu_check.smi import Card
from gpu_check.supplies import find_torch
from gpu_check.workspace import HERE, Run, Workspace, last_lines

_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def _culprit_line() -> str:
    lines = (HERE / "torch_rank.py").read_text().splitlines()
    return next(f"torch_rank.py:{number}" for number, line in enumerate(lines, 1) if "the culprit's line" in line)


class TorchChecks:
    def __init__(self, workspace: Workspace, cards: list[Card], given: str | None, *, simulated: bool) -> None:
        self._workspace, self._cards, self._given, self._simulated = workspace, cards, given, simulated
        self._found: tuple[str, str] | Skipped | None = None

    def _torch(self) -> tuple[str, str]:
        if not self._found:
            try:
                self._found = find_torch(self._given, self._workspace.at_most(120), needs_cuda=not self._simulated)
            except Skipped as reason:
                self._found = reason
        if isinstance(self._found, Skipped):
            raise self._found
        return self._found

    def out_of_memory(self) -> str:
        if self._simulated:
            raise Skipped("torch cannot use a simulated card")
        python, version = self._torch()
        command = [python, "torch_rank.py", "out-of-memory"]
        with self._workspace.up("torch-memory", self._cards[:1], command=command) as run:
            return f"torch {version}: {run.diagnosis('gpu-memory', 'out of memory')['message'][:150]}"

    @contextmanager
    def _two_ranks(self, mode: str, seconds: float, **keys: Any) -> Iterator[Run]:
        """A run of two ranks, once they have made a few steps together."""
        command = [self._torch()[0], "torch_rank.py", mode, "gloo" if self._simulated else "nccl"]
        keys |= {"command": command, "ranks_per_node": 2, "env": _ON_LOOPBACK}
        with self._workspace.up(mode, self._cards, seconds, **keys) as run:
            if not run.reaches(lambda: "step 4 " in run.text("rank1.log")):
                said = "\n".join(last_lines(run.text(f"rank{rank}.log"), 4) for rank in (0, 1)).strip() or run.said
                if len(self._cards) == 1 and not self._simulated:
                    raise Skipped(f"two ranks could not share the card. Try with two free cards. They said:\n{said}")
                raise Failed(f"the ranks did not make their first steps:\n{said}")
            yield run

    def _setting(self) -> str:
        cards = "two ranks on one card" if len(self._cards) == 1 else "two cards"
        return f"torch {self._torch()[1]}, {'gloo in place of NCCL' if self._simulated else cards}"

    def blame(self) -> str:
        with self._two_ranks("crash", 120) as run:
            failure = run.status()["failure"] or {}
        is_right = failure.get("rank") == 1 and "a bad batch" in failure["message"]
        require(is_right, f"expected rank 1 and its error, and got {failure}")
        return f"rank 1 was named with its error, though it was slow to exit ({self._setting()})"

    def save_on_request(self) -> str:
        with self._two_ranks("save", 120) as run:
            saved, stopped = (self._workspace.command(verb, run.name) for verb in ("save", "down"))
            for done in (saved, stopped):
                require(done.returncode == 0, f"`{done.args[3]}` exited {done.returncode}: {last_lines(done.stderr)}")
            require(Path(saved.stdout.strip()).is_file(), f"`save` printed {saved.stdout!r}, which is no file")
            status = self._workspace.json("status", run.name)
        saves = [re.findall(r"saving at (\d+), of a sum of (\d+)", run.text(f"rank{rank}.log")) for rank in (0, 1)]
        agree = saves[0] == saves[1] and all(2 * int(step) == int(total) for step, total in saves[0])
        require(agree and len(saves[0]) == 2, f"expected two saves by both ranks at the same steps, and got {saves}")
        found = status["state"], status["unsaved_steps"]
        require(found == ("stopped", 0), f"expected a stop that lost no step, and got {found}")
        return f"both ranks saved at step {saves[0][0][0]} for `save`, and `down` lost no step ({self._setting()})"

    def hang(self, stall_timeout: str) -> str:
        with self._two_ranks("hang", 200, stall_timeout=stall_timeout) as run:
            began = time.monotonic()
            if not run.reaches(run.has_ended):
                stacks = self._workspace.command("stacks", run.name).stdout
                raise Failed(f"the hang was not ended in {time.monotonic() - began:.0f}s. `stacks` says:\n{stacks}")
            took, failure = time.monotonic() - began, run.status()["failure"] or {}
        found, expected = [failure.get(key) for key in ("kind", "rank", "where")], ["stall", 1, _culprit_line()]
        require(found == expected, f"expected {expected}, and got {found}: {failure.get('message')}")
        ranks = json.loads(run.text(".containerrun/attempt1/train/stacks.json"))["ranks"]
        waiting, counts = ([rank[key] for rank in ranks] for key in ("waiting", "collectives"))
        require(waiting == [True, False] and counts[0] != counts[1], f"waiting is {waiting}, the counts are {counts}")
        return f"rank 1 at {expected[2]} was named, and the run ended after {took:.0f}s ({self._setting()})"
