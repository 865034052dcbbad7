"""Describes GPUs, and chooses a run's cards among them."""

from typing import NamedTuple

from containerrun.errors import Busy, Error
from containerrun.text import counted

Wanted = list[int | str] | int | str


class Gpu(NamedTuple):
    number: int
    """NVML's index, which follows the PCI bus."""
    uuid: str
    name: str
    capability: str
    """As nvcc writes it, such as "80"; empty if unknown."""


class GpuRequest(NamedTuple):
    wanted: Wanted
    share: bool = False
    """Take busy cards if too few are free."""
    granted: bool = False
    """A scheduler has given us the visible cards, so they need no claim, and only our own runs can be in the way."""
    patience: float = 0
    """How many seconds to wait for busy cards first."""
    kept: dict[str, str] | None = None
    """By UUID, the cards that must be left to runs that are ahead in the queue, and for whom."""


def find(gpus: list[Gpu], name: int | str) -> Gpu | None:
    """Find a card by index, or by UUID or the start of one."""
    matches = [
        gpu for gpu in gpus if str(gpu.number) == str(name) or (len(str(name)) > 4 and gpu.uuid.startswith(str(name)))
    ]
    return matches[0] if len(matches) == 1 else None


def _named(gpus: list[Gpu], names: list[int | str], key: str) -> list[Gpu]:
    if missing := [str(name) for name in names if not find(gpus, name)]:
        have = f"GPUs 0 to {len(gpus) - 1}" if gpus else "no GPUs"
        raise Error(f"{key}: there is no GPU {', '.join(missing)}. This machine has {have}: choose among those.")
    return [gpu for name in names if (gpu := find(gpus, name))]


def visible(gpus: list[Gpu], variable: str | None) -> list[Gpu]:
    """List the cards that CUDA_VISIBLE_DEVICES leaves. As in CUDA, the list ends at its first bad entry."""
    found: list[Gpu] = []
    for name in (variable or "").split(","):
        if not (gpu := find(gpus, _silent_for(gpus, [name.strip()])[0])):
            break
        found.append(gpu)
    return gpus if variable is None else found


class BadGpus(Error):
    """The run would have its cards if they were all usable."""

    bad: dict[Gpu, str]
    """Why each is not."""
    node = 0


def describe_bad(bad: dict[Gpu, str]) -> str:
    return "; ".join(f"GPU {gpu.number} cannot be used, as {why}" for gpu, why in bad.items())


def refusal(start: str, bad: dict[Gpu, str], fix: str) -> BadGpus:
    error = BadGpus(f"gpus: {start}{describe_bad(bad)}. {fix} `containerrun gpus` lists the cards.")
    error.bad = bad
    return error


def _silent_for(gpus: list[Gpu], names: list[int | str]) -> list[int | str]:
    """Replace an unknown UUID by the index of a lost card, since such a card does not tell its UUID."""
    silent = [gpu.number for gpu in gpus if not gpu.uuid]
    return [silent[0] if silent and str(name).startswith("GPU-") and not find(gpus, name) else name for name in names]


def pool_of(gpus: list[Gpu], pool: list[int | str], variable: str | None) -> list[Gpu]:
    """List the cards that a count or "all" picks from, in order of preference."""
    allowed = visible(gpus, variable)
    named = _named(gpus, _silent_for(gpus, pool), "gpu_pool") if pool else gpus
    return [gpu for gpu in dict.fromkeys(named) if gpu in allowed]


def candidates(
    gpus: list[Gpu], wanted: Wanted, pool: list[int | str], variable: str | None, unusable: dict[Gpu, str] | None = None
) -> tuple[list[Gpu], int]:
    """Return the cards that may be used, in order of preference, and how many of them are needed."""
    limit, unusable = f"CUDA_VISIBLE_DEVICES={variable}", unusable or {}
    if isinstance(wanted, list):
        named = _named(gpus, _silent_for(gpus, wanted), "gpus")
        if bad := {gpu: unusable[gpu] for gpu in named if gpu in unusable}:
            raise refusal("", bad, "Name another, or give a count.")
        if len(set(named)) < len(named):
            raise Error("gpus: one card is named twice, by index and by UUID. Name it once.")
        if hidden := [str(gpu.number) for gpu in named if gpu not in visible(gpus, variable)]:
            raise Error(f"gpus: {limit} leaves out GPU {', '.join(hidden)}. Unset it, or give a count.")
        return named, len(named)
    found = pool_of(gpus, pool, variable)
    good = [gpu for gpu in found if gpu not in unusable]
    count = wanted if isinstance(wanted, int) else max(1, len(good))
    if count > len(found):
        within = " and ".join(["gpu_pool"] * bool(pool) + [limit] * (variable is not None))
        have = f"{within} leaves" if within else "this machine has"
        raise Error(f"gpus: the run needs {counted(count, 'GPU')}, but {have} {len(found)}. Lower `gpus`.")
    if count > len(good):
        bad = {gpu: unusable[gpu] for gpu in found if gpu in unusable}
        raise refusal(f"the run needs {counted(count, 'GPU')}, and {len(good)} can be used: ", bad, "Lower `gpus`.")
    return good, count


class GpusBusy(Busy):
    holders: dict[int, str]
    """Who has each busy card, by its number."""
    free: int

    @property
    def lines(self) -> list[str]:
        return [f"GPU {number}: {holder}" for number, holder in self.holders.items()]


def too_busy(pool: list[Gpu], count: int, holders: dict[str, str]) -> GpusBusy:
    taken = {gpu.number: holders[gpu.uuid] for gpu in pool if gpu.uuid in holders}
    error = GpusBusy(
        f"gpus: the run needs {counted(count, 'GPU')}, and {len(taken)} of the {len(pool)} it may use "
        f"{'is' if len(taken) == 1 else 'are'} busy. "
        "Wait your turn with --queue or --wait-gpus 1h, or share with --allow-busy-gpus."
    )
    error.holders, error.free = taken, len(pool) - len(taken)
    return error.reworded("\n  ".join([str(error), *error.lines]))


def for_stage(wanted: Wanted, held: list[Gpu]) -> list[Gpu]:
    """Choose a stage's share of the cards that its run holds."""
    if not isinstance(wanted, list):
        return held[:wanted] if isinstance(wanted, int) else held
    named = [gpu for name in wanted if (gpu := find(held, name))]
    return named if len(named) == len(wanted) else held[: len(wanted)]  # a resume may be on other cards
