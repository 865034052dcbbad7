"""The checks that need torch: its own out-of-memory error, and a hang in a collective."""

import json
import time

from gpu_check.results import Failed, Skipped, require
from gpu_check.smi import Card
from gpu_check.supplies import find_torch
from gpu_check.workspace import HERE, Run, Workspace, last_lines

_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def _culprit_line() -> str:
    lines = (HERE / "torch_rank.py").read_text().splitlines()
    return next(f"torch_rank.py:{number}" for number, line in enumerate(lines, 1) if "the culprit's line" in line)


def _is_hanging(run: Run) -> bool:
    return "hanging" in run.text("rank1.log")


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

    def hang(self, stall_timeout: str) -> str:
        python, version = self._torch()
        backend, shares = "gloo" if self._simulated else "nccl", len(self._cards) == 1
        keys = {"command": [python, "torch_rank.py", "hang", backend], "ranks_per_node": 2, "stacks": True}
        keys |= {"stall_timeout": stall_timeout, "env": _ON_LOOPBACK}
        with self._workspace.up("hang", self._cards, 200, **keys) as run:
            if not run.reaches(lambda: _is_hanging(run)):
                said = "\n".join(last_lines(run.text(f"rank{rank}.log"), 4) for rank in (0, 1)).strip() or run.said
                if shares and not self._simulated:
                    raise Skipped(
                        f"two ranks could not share the one card. Try with two free cards. They said:\n{said}"
                    )
                raise Failed(f"the ranks did not get as far as the hang:\n{said}")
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
        how = "gloo in place of NCCL" if self._simulated else "two ranks on one card" if shares else "two cards"
        return f"rank 1 at {expected[2]} was named, and the run ended after {took:.0f}s (torch {version}, {how})"
