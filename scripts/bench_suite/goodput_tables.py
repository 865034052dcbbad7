"""What the trace of faults measured, and apart from that, what it would come to in a week."""

from collections import Counter
from collections.abc import Iterator
from math import inf
from statistics import mean, median
from typing import NamedTuple

from bench_suite.fault_trace import CARD, CRASH, HANG, LLAMA_3, NODE, WAITS
from bench_suite.figures import Figure, markdown

OURS, DEFAULT, TUNED = "containerrun", "torchrun", "torchrun-60s"
FT = "ft_launcher-60s"
QUICK = [OURS, TUNED, FT]
_TO_MATCH = {CRASH: (TUNED, FT), CARD: (TUNED, FT), HANG: (FT,), NODE: (FT,)}

# The projection's assumptions.
_HOURS_BETWEEN_FAULTS = {"8 GPUs": 48 * 24, "1,024 GPUs": 8}
_REDONE_S, _LOADING_S = 300, 120
_PERSON_S = {"15 minutes": 900, "2 hours": 7200}
_WEEK_HOURS = 168


class Met(NamedTuple):
    kind: str
    seconds: float | None
    """From the last step before the fault to the first after it. None if the run did not come back by itself."""
    blamed: str


def _by_kind(results: dict[str, list[Met]]) -> dict[str, dict[str, list[Met]]]:
    """torchrun meets crashes and bad cards once, for both of its timeouts."""
    shared = [met for met in results.get(TUNED, []) if met.kind not in WAITS]
    results = {name: mets + shared if name == DEFAULT else mets for name, mets in results.items()}
    return {name: {kind: [m for m in mets if m.kind == kind] for kind in LLAMA_3} for name, mets in results.items()}


def _times(mets: list[Met]) -> list[float]:
    return [met.seconds for met in mets if met.seconds]


def _cell(mets: list[Met]) -> str:
    times, stuck = _times(mets), len(mets) - len(_times(mets))
    spread = f" ({min(times):.1f} to {max(times):.1f})" if len(times) > 2 else ""
    took = [f"{median(times):.1f} s{spread}"] if times else []
    blamed = ", ".join(f"{who} {count}" for who, count in Counter(met.blamed for met in mets).most_common())
    return "; ".join([*took, *[f"**stuck** {stuck} of {len(mets)}"] * bool(stuck), blamed])


def measured(results: dict[str, list[Met]]) -> str:
    rows = [[name, *map(_cell, kinds.values())] for name, kinds in _by_kind(results).items()]
    return markdown(["time to training again; who was blamed", *LLAMA_3], rows)


def seconds_a_fault(kinds: dict[str, list[Met]], person_seconds: float) -> float:
    costs = (share * mean(met.seconds or person_seconds for met in kinds[kind]) for kind, share in LLAMA_3.items())
    return sum(costs) / sum(LLAMA_3.values()) + _REDONE_S + _LOADING_S


def _week(hours_between: float, seconds: float) -> str:
    lost = seconds / (seconds + 3600 * hours_between)
    return f"{1 - lost:.2%}, {60 * _WEEK_HOURS * lost:,.1f} min lost"


def projected(results: dict[str, list[Met]]) -> str:
    cases = [(size, person) for size in _HOURS_BETWEEN_FAULTS for person in _PERSON_S]
    rows = [
        [name, *(_week(_HOURS_BETWEEN_FAULTS[size], seconds_a_fault(kinds, _PERSON_S[who])) for size, who in cases)]
        for name, kinds in _by_kind(results).items()
        if all(kinds.values())
    ]
    return markdown(["projected week", *(f"{size}, a person in {person}" for size, person in cases)], rows)


def targets(results: dict[str, list[Met]]) -> Iterator[Figure]:
    took = {
        (name, kind): median(met.seconds or inf for met in mets)
        for name, kinds in _by_kind(results).items()
        for kind, mets in kinds.items()
        if mets
    }
    if (hang := took.get((OURS, HANG))) and (theirs := took.get((DEFAULT, HANG))):
        ours, beside = f"{hang:.0f} s ({theirs / hang:.1f}x sooner)", f"torchrun's default {theirs:.0f} s"
        yield Figure("a hang, against the default timeout", ours, beside, "at least 5x sooner", theirs / hang >= 5)
    for kind, peers in _TO_MATCH.items():
        theirs = {name: took[name, kind] for name in peers if (name, kind) in took}
        if (seconds := took.get((OURS, kind))) and theirs:
            beside = "; ".join(f"{name} " + ("stuck" if s == inf else f"{s:.1f} s") for name, s in theirs.items())
            yield Figure(
                f"a {kind} to training again", f"{seconds:.1f} s", beside, "no slower", seconds <= min(theirs.values())
            )
