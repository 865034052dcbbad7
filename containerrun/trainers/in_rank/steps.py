"""Counts a rank's training steps by its torch optimizers. Nothing that runs at a step reads a tensor on a GPU."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from time import monotonic, time
from typing import Any

from . import plain_loop
from .channel import report
from .rank import before, harmless

_FIRST_STEPS = 100
"""Each of these is reported, and later ones only as `least_gap` allows."""
_STEP_GAP_SECONDS = 0.25
"""A report costs up to 0.3 ms. Saves and scalars report their own step, so this delays only what is shown."""
_began = monotonic()


def least_gap(now: float) -> float:
    """Returns the least seconds between two reports of one thing. It grows, so that a long run's file stays small."""
    return min(1.0, max(0.05, (now - _began) / 10_000))


def _state_step(optimizer: Any, *, may_wait: bool) -> int | None:
    """Returns the step that an optimizer's state has. Adam and its kin keep one, and SGD does not."""
    found = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    steps = [step for step, _ in zip(found, range(16)) if step is not None]  # noqa: B905 (Python 3.8)
    if not steps or not (may_wait or all(str(getattr(step, "device", "cpu")) == "cpu" for step in steps)):
        return None
    return max(map(int, steps))


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(rank) if (rank := os.environ.get("RANK", "0")).isdigit() else 0


class _Count:
    """Counts rounds of optimizers: a new step begins when one steps that has stepped in the last.

    So a GAN's two optimizers, or one for each layer, count once. Batches that only accumulate do not count.
    """

    def __init__(self) -> None:
        self.taken = self._reported = self.pid = self._rank = 0
        self.first: int | None = 0
        """The step that this process began at, or None if it has resumed from one that is not known."""
        self.in_round: set[int] = set()
        self.is_repeat = self.is_paused = self._rewinds = False
        self._restored: list[int | None] = []
        self._reported_at = self.began = 0.0

    @property
    def step(self) -> int | None:
        return None if self.first is None else self.first + self.taken

    def restore(self, optimizer: Any, had_state: bool) -> None:
        if not self.taken:
            self._restored.append(_state_step(optimizer, may_wait=True))
        elif had_state and not optimizer.state:  # the steps so far have only warmed up the kernels
            self._rewinds = True

    def _begin(self, optimizer: Any) -> None:
        from . import saved

        self.pid, self._rank, self.first = os.getpid(), _rank(), None
        self.began = time()
        atexit.register(self.finish)
        # A child of multiprocessing leaves without atexit.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self.finish, exitpriority=0)
        known = [step for step in self._restored if step is not None]
        if not known and (now := _state_step(optimizer, may_wait=False) or 0) > 2:  # it was filled in some other way
            known = [now - 1]
        self.first = saved.first_step(max(known, default=None), was_restored=bool(self._restored))

    def add(self, optimizer: Any) -> None:
        if self.in_round and id(optimizer) not in self.in_round and not self._rewinds:
            self.in_round.add(id(optimizer))
            return
        self.in_round = {id(optimizer)}
        if plain_loop.is_open():  # a stop may come while it holds this step, which then is not done
            self.tell()
        plain_loop.at_step(self.step + 1 if self.pid and self.step is not None else None)
        self.taken, self._rewinds = 1 if self._rewinds else self.taken + 1, False
        if not self.pid:
            self._begin(optimizer)
        now = monotonic()
        gap = 1 if self._rank else max(_STEP_GAP_SECONDS, least_gap(now))
        if self.taken <= _FIRST_STEPS or now - self._reported_at >= gap:
            self._reported_at = now
            self.tell()

    def tell(self, **more: object) -> None:
        """Reports the count, if it has changed."""
        if (more or self.taken != self._reported) and self.pid == os.getpid():
            self._reported = self.taken
            report("steps", step=self.step, rank=self._rank, **more)

    def finish(self) -> None:
        if scalars := sys.modules.get(f"{__package__}.scalars"):
            scalars.flush()
        self.tell(ended=True)


count = _Count()
os.register_at_fork(after_in_child=lambda: vars(count).update(vars(_Count())))


_pre_hooks: list[Any] = []


def _before_step(*_: Any) -> None:
    count.is_repeat = False


@harmless
def _after_step(optimizer: Any, *_: Any) -> None:
    if not (count.is_repeat or count.is_paused):
        count.is_repeat = bool(_pre_hooks)
        count.add(optimizer)


def _attach_to_optimizers(module: Any) -> None:
    if not hasattr(module, "register_optimizer_step_post_hook"):  # before torch 2
        return
    # torch.compile would trace the hooks, and compile the step again for each new count.
    untraced = getattr(sys.modules["torch"], "_disable_dynamo", lambda hook: hook)
    module.register_optimizer_step_post_hook(untraced(_after_step))

    def making(optimizer: Any, *_: Any, **__: Any) -> None:
        plain_loop.has_optimizer = True
        count.in_round.clear()  # one that is made during training takes over from the others
        # A step that calls its base class's ends twice. None of torch's own does, so they are spared a second hook.
        if not (_pre_hooks or type(optimizer).__module__.startswith("torch.optim.")):
            _pre_hooks.append(module.register_optimizer_step_pre_hook(untraced(_before_step)))

    before(module.Optimizer, "__init__", making)
    original, restore = module.Optimizer.load_state_dict, harmless(count.restore)

    @functools.wraps(original)
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        had_state = bool(getattr(self, "state", None))
        result = original(self, *args, **kwargs)
        restore(self, had_state)
        return result

    module.Optimizer.load_state_dict = load_state_dict


def _count_skipped_steps(scaler: Any) -> None:
    """Counts a step that fp16 skips, as the script itself does."""
    original = scaler._maybe_opt_step

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = count.taken, len(count.in_round)
        result = original(self, optimizer, *args, **kwargs)
        if earlier == (count.taken, len(count.in_round)) and hasattr(optimizer, "_optimizer_step_post_hooks"):
            _before_step()
            _after_step(optimizer)
        return result

    scaler._maybe_opt_step = step


def _pass_over_empty_steps(module: Any) -> None:
    """Leaves out the step that torch.distributed.checkpoint takes only to fill an optimizer's state."""
    original = module._init_optim_state

    @functools.wraps(original)
    def fill(*args: Any, **kwargs: Any) -> Any:
        count.is_paused = True
        try:
            return original(*args, **kwargs)
        finally:
            count.is_paused = False

    module._init_optim_state = fill


def attach(module: Any) -> None:
    if module.__name__ == "torch.optim.optimizer":
        _attach_to_optimizers(module)
    elif hasattr(module, "_init_optim_state"):
        _pass_over_empty_steps(module)
    elif "_maybe_opt_step" in vars(getattr(module, "GradScaler", object)):
        _count_skipped_steps(module.GradScaler)
