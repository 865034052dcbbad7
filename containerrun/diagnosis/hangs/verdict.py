"""Finds in the ranks' stacks which rank the others wait for, and shows that as text and as JSON.

In a healthy run some rank is always the last to arrive, so a verdict means something only if it stays the same.
"""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from containerrun.diagnosis.hangs.stacks import ProcessState, RankState, Stacks
from containerrun.text import printable

_COMMUNICATION = re.compile(r"torch/distributed/(distributed_c10d|c10d_logger|rendezvous|_functional_collectives)\.py$")
_GRADIENT_EXCHANGE = re.compile(r"torch/(autograd|nn/parallel|distributed)/")
_POINT_TO_POINT = re.compile(r"i?(send|recv)(_object_list)?|batch_isend_irecv")
_SOCKET_WAITS = re.compile(r"sk_wait_data|sk_stream_wait|wait_woken|unix_stream|inet_csk_accept")
_STATES = {"R": "running", "S": "sleeping", "D": "waiting for a disk", "T": "stopped", "t": "traced", "": "ended"}


class Verdict(NamedTuple):
    culprit: RankState | None
    reason: str


def groups(ranks: list[RankState]) -> list[list[RankState]]:
    """Group the ranks that are at the same place, the smallest group first."""
    alike: dict[object, list[RankState]] = {}
    for rank in ranks:
        alike.setdefault((_place(rank), rank.where, rank.main.state == "T"), []).append(rank)
    return sorted(alike.values(), key=len)


def _place(rank: RankState) -> object:
    return tuple(rank.main.frames) or (rank.main.name, rank.main.state, rank.main.wchan)


def _outdone(counts: dict[int, dict[str, int]], best: Callable[[int, int], int] = max) -> set[int]:
    """Find the ranks whose count in one of their groups is not the `best` of that group's."""
    bests: dict[str, int] = {}
    for own in counts.values():
        bests |= {name: best(count, bests.get(name, count)) for name, count in own.items()}
    return {rank for rank, own in counts.items() if any(count != bests[name] for name, count in own.items())}


def _begun(ranks: list[RankState]) -> dict[int, dict[str, int]]:
    return {rank.rank: rank.main.collectives for rank in ranks}


def waiting_ranks(ranks: list[RankState]) -> set[int]:
    """Find the ranks that wait for another.

    Under NCCL a collective returns once it is enqueued, and the rank then spins at whichever line needs its result.
    """
    lagging, ahead = _outdone(_begun(ranks)), _outdone(_begun(ranks), min)

    def waits(rank: RankState) -> bool:
        main = rank.main
        if rank.lost_peer:
            return True
        if not main.frames:
            return bool(_SOCKET_WAITS.search(main.wchan))
        # With no flight recorder, we still know that a collective which another rank has not begun cannot end.
        if main.uses_nccl and (main.pending or (not main.completed and main.state == "R" and rank.rank in ahead)):
            return True
        # gloo's collectives may end out of order and leave one looking pending, so that does not excuse a laggard.
        has_joined = rank.rank not in lagging or _GRADIENT_EXCHANGE.search(main.frames[0].file)
        return bool(_COMMUNICATION.search(main.frames[0].file) or (main.pending and has_joined))

    return {rank.rank for rank in ranks if waits(rank)}


def _odd_one_out(ranks: list[RankState]) -> RankState | None:
    sizes = groups(ranks)
    return sizes[0][0] if len(sizes) == 2 and len(sizes[0]) == 1 < len(sizes[1]) else None


def _is_in_a_collective(rank: RankState) -> bool:
    calls = [frame.function for frame in rank.main.frames if _COMMUNICATION.search(frame.file)]
    has_begun = calls or rank.main.pending or (rank.lost_peer and rank.main.frames)
    return bool(has_begun) and not any(map(_POINT_TO_POINT.fullmatch, calls))


def _fewest(ranks: list[RankState], counts: dict[int, dict[str, int]]) -> RankState | None:
    behind = _outdone(counts)
    return next(rank for rank in ranks if rank.rank in behind) if len(behind) == 1 else None


def _among_the_waiting(ranks: list[RankState]) -> Verdict:
    lines_tell = all(map(_is_in_a_collective, ranks))
    if any(rank.main.uses_nccl for rank in ranks):
        if found := _fewest(ranks, {rank.rank: rank.main.completed for rank in ranks}):
            return Verdict(found, "it has completed fewer collectives than the others, so its GPU may have stopped")
        alike = groups(ranks)[-1]
        if len(alike) > 2 and alike[0].main.frames and (found := _fewest(alike, _begun(alike))):
            return Verdict(found, "it has begun fewer collectives than others at its line, so it may have skipped one")
        # A rank that logs needs a result sooner than the others, and so stops at another line with no fault.
        are_in_calls = all(rank.main.frames and _COMMUNICATION.search(rank.main.frames[0].file) for rank in ranks)
        lines_tell &= are_in_calls and not _outdone(_begun(ranks))
    if lines_tell and (odd := _odd_one_out(ranks)):
        return Verdict(odd, "it is in a different collective from all the others, so it may have skipped one")
    return Verdict(None, "every rank waits for another, as in a deadlock or with a broken network")


def verdict(stacks: Stacks) -> Verdict:
    """Name the rank that the others wait for, if the evidence singles one out."""
    ranks = stacks.ranks
    if stacks.silent_nodes or not ranks:
        return Verdict(None, "not every node said where its ranks are")
    if len(ranks) == 1 and (ranks[0].lost_peer or _is_in_a_collective(ranks[0])):
        return Verdict(None, "the one rank that can be seen was waiting for another")
    if len(ranks) == 1:
        return Verdict(ranks[0], "it is the only rank that still runs")
    stopped = [rank for rank in ranks if (rank.worker or rank.main).state == "T"]
    if stopped:
        only = len(stopped) == 1
        return Verdict(stopped[0], "a signal has stopped it") if only else Verdict(None, "several ranks are stopped")
    waiting, lagging = waiting_ranks(ranks), _outdone(_begun(ranks))
    suspects = [rank for rank in ranks if rank.rank not in waiting]
    if not suspects:
        return _among_the_waiting(ranks)
    if waiting:
        behind = [rank for rank in suspects if rank.rank in lagging]
        for found in (behind, [rank for rank in behind if not rank.main.pending]):
            if len(found) == 1:
                return Verdict(found[0], "it has not begun the collective that others wait in")
        if len(suspects) == 1:
            return Verdict(suspects[0], "it alone is not waiting for another rank")
        return Verdict(None, "several ranks are not waiting for another")
    # Ranks that sleep by the clock are waiting for nobody.
    odd = _odd_one_out(ranks)
    # If all spin, as they do when they wait for a GPU, rank 0 is likely elsewhere only because it logs.
    only_logs = odd and odd.rank == 0 and all(rank.main.state == "R" for rank in ranks)
    if odd and not only_logs and not any("nanosleep" in rank.main.wchan for rank in ranks if rank is not odd):
        return Verdict(odd, "all the others are in one place, and it is in another")
    return Verdict(None, "no rank is seen to wait for another")


def _numbers(ranks: list[RankState]) -> str:
    runs = [[rank.rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1].rank - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spans}"


def _doing(process: ProcessState) -> str:
    state = _STATES.get(process.state, process.state)
    return f"{process.name} is {state}" + f" in {process.wchan}" * bool(process.wchan) if process.name else state


def place_of(rank: RankState) -> str:
    """Say where a rank is, in a phrase that follows its name."""
    if not rank.where:
        return printable(f"({_doing(rank.main)})")
    return printable(f"at {rank.where}" + ", in a data loader's worker" * bool(rank.worker and rank.worker.frames))


def _stack_lines(process: ProcessState) -> list[str]:
    return [f"    {frame.place} in {frame.function}" for frame in reversed(process.frames)]


def _count_lines(what: str, counts: list[dict[str, int]]) -> list[str]:
    found = {name: sorted({own[name] for own in counts if name in own}) for name in counts[0]}
    return [f"  collectives {what} in group {name}: {' or '.join(map(str, some))}" for name, some in found.items()]


def as_text(stacks: Stacks, *, is_hung: bool) -> str:
    lines, waiting = [], waiting_ranks(stacks.ranks)
    for group in groups(stacks.ranks):
        first = group[0]
        waits = all(rank.rank in waiting for rank in group)
        lines.append(f"{_numbers(group)} {place_of(first)}" + ", waiting for another rank" * waits)
        lines += [f"  {_doing(first.main)}"] * bool(first.where)
        lines += _count_lines("begun", [rank.main.collectives for rank in group])
        lines += _count_lines("completed", [rank.main.completed for rank in group])
        lines += _stack_lines(first.main)
        if worker := first.worker:
            lines += [f"  its worker: {_doing(worker)}", *_stack_lines(worker)]
        lines.append("")
    lines += [f"Node {node} did not answer." for node in stacks.silent_nodes]
    culprit, reason = verdict(stacks)
    if culprit and len(stacks.ranks) > 1:
        lines.append(f"The others {'waited' if is_hung else 'seem to wait'} for rank {culprit.rank}: {reason}.")
    elif is_hung and not culprit:
        lines.append(f"No rank is blamed: {reason}.")
    return "\n".join(map(printable, lines)).rstrip("\n")


def _process_json(process: ProcessState) -> dict[str, Any]:
    shown = {"pid": process.pid or None, "name": process.name, "state": _STATES.get(process.state, process.state)}
    return shown | {"wchan": process.wchan or None, "stack": [frame._asdict() for frame in process.frames]}


def as_json(stacks: Stacks) -> dict[str, Any]:
    (culprit, reason), waiting = verdict(stacks), waiting_ranks(stacks.ranks)
    return {
        "groups": [{"ranks": [rank.rank for rank in group], "where": group[0].where} for group in groups(stacks.ranks)],
        "ranks": [
            {"rank": rank.rank, "node": rank.node, "where": rank.where, "waiting": rank.rank in waiting}
            | _process_json(rank.main)
            | {"collectives": rank.main.collectives, "completed": rank.main.completed}
            | {"others": list(map(_process_json, rank.others))}
            for rank in stacks.ranks
        ],
        "silent_nodes": stacks.silent_nodes,
        "culprit": culprit and {"rank": culprit.rank, "where": culprit.where},
        "reason": reason,
    }
