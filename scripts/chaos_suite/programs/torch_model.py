"""Real PyTorch for train.py. `plain` leaves out torch.optim and the DDP wrapper, which double the time to load."""

import gc

gc.disable()  # collecting while torch loads would be a fifth of a case's cost

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


class _Slow:
    """Takes its time while torch.save has the file open."""

    def __init__(self, slowly):
        self.slowly = slowly

    def __reduce__(self):
        self.slowly(lambda: None)
        return set, ([],)


class Model:
    def __init__(self, style, rank, ranks):
        self.style, self.rank, self.ranks = style, rank, ranks
        if ranks > 1:
            dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.net = self.forward = torch.nn.Linear(8, 8)
        if style == "ddp":
            self.forward = torch.nn.parallel.DistributedDataParallel(self.net)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1) if style == "optimizer" else None

    def from_rank_0(self, number):
        shared = torch.tensor([0 if self.rank else int(number)])
        if self.ranks > 1:
            dist.all_reduce(shared)
        return int(shared)

    def step(self, step):
        batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + self.rank))
        loss = self.forward(batch).square().mean()
        loss.backward()
        if self.optimizer:
            self.optimizer.step()
        for weight in self.net.parameters():
            if not self.optimizer:
                weight.data -= 0.1 * weight.grad
            weight.grad = None
        return loss.item()

    def idle(self):
        """A held loop goes on stepping, with no gradients, since requests to save are heard at a step."""
        if self.optimizer:
            self.optimizer.step()

    def save(self, path, step, run, attempt, slowly):
        torch.save({"net": self.net.state_dict(), "step": step, "by": run, "in": attempt, "_": _Slow(slowly)}, path)

    def load(self, path):
        try:
            saved = torch.load(path, weights_only=False)
        except Exception:
            return None
        self.net.load_state_dict(saved["net"])
        return saved["step"], saved["by"]
