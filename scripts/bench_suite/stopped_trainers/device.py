"""What stands in for the trainers' GPU and disk, and notes each step and save. It knows of no launcher."""

import os
import time
from pathlib import Path

import torch

_FOLDER, _BORN = Path(os.environ["BENCH_DIR"]), time.monotonic()
_STEP_SECONDS, _SAVE_SECONDS = (float(os.environ[f"BENCH_{name}_SECONDS"]) for name in ("STEP", "SAVE"))


def stamp(what: str, step: int = 0) -> None:
    with (_FOLDER / "stamps").open("a") as file:
        file.write(f"{what} {step} {time.monotonic()} {_BORN}\n")


def examples() -> torch.Tensor:
    return torch.randn(20_000, 4, generator=torch.Generator().manual_seed(0))


class Net(torch.nn.Linear):
    def __init__(self) -> None:
        super().__init__(4, 4)
        self.has_trained = False

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        if (order := _FOLDER / "crash").exists():
            order.unlink()
            raise RuntimeError("the bench's crash")
        time.sleep(_STEP_SECONDS)
        self.has_trained = True
        return {"loss": (super().forward(x) - x).square().mean()}

    def state_dict(self, *args, **kwargs):
        if self.has_trained:
            time.sleep(_SAVE_SECONDS)
            stamp("save")
        return super().state_dict(*args, **kwargs)
