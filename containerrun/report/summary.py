"""Gives a run's figures as JSON and in words. The reference's run-directory.md says what each means."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from containerrun.logs.metrics import Loss, Losses
from containerrun.report.curves import Curves, read_curves
from containerrun.report.goodput import AttemptSpan, Goodput, gpu_hours, read_attempts, read_goodput, running_seconds
from containerrun.report.gpus import Card, Usage, read_usage
from containerrun.status.model import Status
from containerrun.text import counted, duration, size

UNKNOWN = "n/a"


@dataclass
class Summary:
    status: Status
    attempts: list[AttemptSpan]
    curves: list[Curves]
    usage: Usage
    goodput: Goodput

    @classmethod
    def of(cls, status: Status) -> "Summary":
        attempts = read_attempts(status)
        curves = read_curves(status)
        return cls(status, attempts, curves, read_usage(status, attempts), read_goodput(status, attempts))

    def as_json(self) -> dict[str, Any]:
        status, cards = self.status.as_json(), self.usage.cards
        return {
            **{key: status[key] for key in ("format", "name", "tag", "id", "run_dir", "state")},
            "attempts": len(self.attempts),
            "running_seconds": running_seconds(self.attempts),
            "gpu_hours": gpu_hours(self.attempts),
            "goodput": self.goodput.as_json(),
            **_gpu_figures(cards),
            "gpus": [_card_json(card) for card in cards],
            "stages": [_stage_json(curves) for curves in self.curves],
        }

    def gpu_rows(self) -> list[tuple[str, str]]:
        cards, hours = self.usage.cards, gpu_hours(self.attempts)
        rows = [("GPU-hours", f"{hours:,.2f}" if hours >= 1 else _small(hours))] if hours else []
        if not cards:
            return rows
        figures = _gpu_figures(cards)
        idle, watched = (
            figures["idle_gpu_seconds"],
            sum(card.seconds for card in cards if card.idle_seconds is not None),
        )
        return [
            *rows,
            ("GPU use", _with_unit(figures["mean_use_percent"], "%")),
            ("peak memory", _memory(figures["peak_memory_mib"])),
            ("energy", _energy(figures["energy_wh"])),
            ("idle", f"{idle / watched:.0%} of GPU time" if idle is not None and watched else UNKNOWN),
        ]

    def card_table(self) -> list[list[str]]:
        """Make a row for each card, below a heading."""
        several = len(self.status.run.plan.nodes) > 1
        rows = [["GPU", "name", "use", "peak memory", "power", "energy", "peak temp.", "idle", "samples"]]
        for card in map(_card_json, self.usage.cards):
            peak, total, idle = card["peak_memory_mib"], card["total_memory_mib"], card["idle_gpu_seconds"]
            rows.append(
                [
                    f"node {card['node']}: {card['index']}" if several else str(card["index"]),
                    card["name"],
                    _with_unit(card["mean_use_percent"], "%"),
                    _memory(peak) + (f" of {_memory(total)}" if total and peak is not None else ""),
                    _with_unit(card["mean_power_w"], " W"),
                    _energy(card["energy_wh"]),
                    _with_unit(card["peak_temperature_c"], " C"),
                    UNKNOWN if idle is None else duration(idle),
                    f"{card['samples']:,}",
                ]
            )
        return rows

    @property
    def time_text(self) -> str:
        seconds, count = running_seconds(self.attempts), len(self.attempts)
        return duration(seconds) + (f" in {counted(count, 'attempt')}" if count > 1 else "")


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _gpu_figures(cards: list[Card]) -> dict[str, Any]:
    use = [card.tallies["use"] for card in cards if card.tallies["use"].count]
    energy, idle = _known(card.energy_wh for card in cards), _known(card.idle_seconds for card in cards)
    return {
        "mean_use_percent": round(sum(tally.total for tally in use) / sum(tally.count for tally in use), 2)
        if use
        else None,
        "peak_memory_mib": max(_known(card.tallies["memory"].peak for card in cards), default=None),
        "energy_wh": round(sum(energy), 6) if energy else None,
        "idle_gpu_seconds": round(sum(idle), 3) if idle else None,
    }


def _card_json(card: Card) -> dict[str, Any]:
    power = card.tallies["power"].mean
    return {
        "node": card.node,
        "index": card.index,
        "name": card.name,
        "samples": card.samples,
        **_gpu_figures([card]),
        "total_memory_mib": card.total_memory,
        "mean_power_w": power and round(power, 2),
        "peak_temperature_c": card.tallies["temperature"].peak,
    }


def _losses_json(losses: Losses) -> dict[str, Any] | None:
    def value(loss: Loss | None) -> float | None:
        return loss.value if loss and math.isfinite(loss.value) else None

    if not losses.last:
        return None
    figures = {"first": value(losses.first), "last": value(losses.last), "lowest": value(losses.lowest)}
    return figures | {"lowest_step": losses.lowest and losses.lowest.step}


def _stage_json(curves: Curves) -> dict[str, Any]:
    metrics = {name: value if math.isfinite(value) else None for name, value in curves.metrics.items()}
    return {
        "name": curves.stage,
        **dict(zip(("step", "total"), position(curves), strict=True)),
        "loss": _losses_json(curves.losses("train")),
        "val_loss": _losses_json(curves.losses("val")),
        "diverged_at_step": curves.diverged_at,
        "tokens_per_second": curves.tokens_per_second,
        **({"metrics": metrics} if metrics else {}),
    }


def position(curves: Curves) -> tuple[int | None, int | None]:
    """Return the latest step, and the total."""
    return next(
        ((stretch.step, stretch.total) for stretch in reversed(curves.stretches) if stretch.step is not None),
        (None, None),
    )


def loss_text(loss: Loss) -> str:
    return f"{loss.value:.4f}" if 1e-3 <= abs(loss.value) < 1e5 else f"{loss.value:.4g}"


def stage_rows(curves: Curves) -> list[tuple[str, str]]:
    step, total = position(curves)
    rows = [] if step is None else [("step", f"{step:,}" + (f" of {total:,}" if total else ""))]
    for label, losses in (("loss", curves.losses("train")), ("val loss", curves.losses("val"))):
        if losses.last:
            text = " -> ".join(loss_text(loss) for loss in dict.fromkeys([losses.first, losses.last]) if loss)
            if losses.lowest and losses.lowest.value != losses.last.value:
                text += f" (lowest {loss_text(losses.lowest)} at step {losses.lowest.step:,})"
            rows.append((label, text))
    if curves.diverged_at is not None:
        rows.append(("diverged", f"at step {curves.diverged_at:,}"))
    if rate := curves.tokens_per_second:
        rows.append(("throughput", f"{rate:,} tokens/s"))
    return rows + [(name, f"{value:.6g}") for name, value in curves.metrics.items()]


def _small(value: float) -> str:
    """Format a number to two significant digits, with no exponent."""
    return f"{value:.{max(0, 1 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def _with_unit(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def _memory(mib: float | None) -> str:
    return UNKNOWN if mib is None else size(mib * (1 << 20))


def _energy(wh: float | None) -> str:
    return UNKNOWN if wh is None else f"{wh / 1000:,.2f} kWh" if wh >= 1000 else f"{_small(wh)} Wh"
