"""Decides from a log's losses whether training has diverged."""

import math
from dataclasses import dataclass, field

from containerrun.logs.lines import Reading

_SEVERAL = 5
_MOST_SKIPPED = 50
"""fp16 skips its first steps while the loss scale comes down by halves, from as much as 2^32."""


@dataclass
class Divergence:
    """Judges one log's readings, in order.

    A reading is bad if its loss is NaN or infinite, or is 0 beside such a gradient norm. Bad readings are divergence
    when there are several with no good training loss between them, or when the log ends on them.
    """

    has_been_finite: bool = False
    good_step: int = -1
    bad_step: int = -1
    """The last step of each kind."""
    first_bad: Reading | None = None
    certain: Reading | None = None
    bad_count: int = 0
    bad_steps: list[int] = field(default_factory=list)
    is_validated: bool = False
    norm: float = 0.0
    loss: float | None = None
    val_loss: float | None = None
    shown_for: int = 0
    refresh_steps: int = 1

    def add(self, reading: Reading, step: int | None) -> None:
        """Judges the next reading. `step` is the last one known, for a reading that has none."""
        loss, val_loss = reading.loss, reading.val_loss
        if reading.metrics:
            self.norm = reading.metrics.get("grad_norm", self.norm)
        if loss is not None:
            if math.isfinite(loss) and (loss or math.isfinite(self.norm)):
                self._add_good(loss, -1 if step is None else step)
            else:
                self._add_bad(reading, step)
        elif val_loss is not None:
            if not math.isfinite(val_loss):
                self._add_bad(reading, step)
            elif self.first_bad and self.first_bad.loss is None:
                self._clear()
            else:
                self.has_been_finite = True
                self.is_validated |= val_loss != self.val_loss
        if val_loss is not None:
            self.val_loss = val_loss

    def _clear(self) -> None:
        self.has_been_finite, self.first_bad, self.bad_count = True, None, 0
        self.bad_steps.clear()

    def _add_good(self, loss: float, step: int) -> None:
        if self.first_bad or not self.has_been_finite:
            self._clear()
        # A bar whose loss is refreshed every so many steps shows one NaN for as many.
        if loss != self.loss:
            self.loss, self.refresh_steps, self.shown_for = loss, self.shown_for, 1
        elif step != self.good_step:
            self.shown_for += 1
        self.good_step = step

    def _add_bad(self, reading: Reading, step: int | None) -> None:
        self.is_validated, self.bad_step = False, -1 if step is None else step
        # A bar is drawn again, and ranks that share a log each print the step.
        if self.certain or reading.step in self.bad_steps:
            return
        if reading.step is not None:
            self.bad_steps = [*self.bad_steps[-1:], reading.step]
        self.first_bad = self.first_bad or reading._replace(step=step)
        self.bad_count += 1
        may_be_skipped = reading.loss == 0 and self.loss is None
        self.has_been_finite |= may_be_skipped
        if self.bad_count >= (_MOST_SKIPPED if may_be_skipped else max(_SEVERAL, 2 * self.refresh_steps + 1)):
            self.certain = self.first_bad

    def verdict(self, *, ended: bool) -> Reading | None:
        """Returns the reading with which the run diverged, if it has."""
        # A finite validation after one bad batch shows that the weights are sound.
        is_excused = self.bad_count == 1 and self.is_validated
        return self.certain or (self.first_bad if ended and not is_excused else None)
