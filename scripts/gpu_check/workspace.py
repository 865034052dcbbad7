"""A temporary workspace and state directory, in which runs are started as a user would start them."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_check.results import Failed, Skipped, require
from gpu_check.smi import Card

HERE = Path(__file__).parent
# The rest of the 8 minutes is for stopping a run, and for the last look at the cards.
_SECONDS_FOR_RUNS = 390
_BUSY = 75


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def last_lines(text: str, count: int = 6) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


class Workspace:
    def __init__(self, root: Path, search_path: list[str]) -> None:
        self.folder, self._deadline = root / "work", time.monotonic() + _SECONDS_FOR_RUNS
        self.folder.mkdir()
        (root / "tmp").mkdir()
        for name in ("probe.cu", "simulated_cuda.h", "torch_rank.py"):
            shutil.copy(HERE / name, self.folder)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("CONTAINERRUN_")}
        self.env.pop("GPU_COMPUTE_CAPABILITY", None)
        self.env |= {"XDG_STATE_HOME": f"{root}/state", "TMPDIR": f"{root}/tmp", "CUDA_CACHE_PATH": f"{root}/tmp"}
        self.env["APPTAINER_CONFIGDIR"] = f"{root}/tmp/apptainer"
        # Not by PYTHONPATH, which would put containerrun's dependencies before torch's own in the ranks.
        start = f"import sys; sys.path[:1] = {search_path!r}; from containerrun.cli.main import main; main()"
        self.program = [sys.executable, "-c", start]

    def at_most(self, seconds: float) -> float:
        left = self._deadline - time.monotonic()
        require(left > 5, "the earlier checks used up the time")
        return min(seconds, left)

    def command(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.program, *words],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=60,
        )

    def json(self, *words: str) -> Any:
        done = self.command(*words, "--json")
        require(done.stdout, f"`containerrun {' '.join(words)}` exited {done.returncode}: {last_lines(done.stderr)}")
        return json.loads(done.stdout)

    @contextmanager
    def up(self, name: str, cards: list[Card], seconds: float = 90, **keys: Any) -> Iterator["Run"]:
        """Start a run on these cards. Whatever happens in the block, it is over afterwards."""
        seconds = self.at_most(seconds)
        # With `timeout`, the cards are given back even if this process is killed.
        keys = {"runtime": "host", **keys, "gpus": [card.uuid for card in cards], "timeout": seconds + 30, "grace": 3}
        keys |= {"run_root": f"runs/{name}", "metrics_interval": 0.5}
        with (self.folder / "runs.toml").open("a", encoding="utf-8") as file:
            file.writelines([f"[runs.{name}]\n", *(f"{key} = {_toml(value)}\n" for key, value in keys.items())])
        run = Run(self, name, seconds)
        try:
            yield run
        finally:
            run.stop()


class Run:
    def __init__(self, workspace: Workspace, name: str, seconds: float) -> None:
        self._workspace, self.name, self._deadline = workspace, name, time.monotonic() + seconds
        self.folder, self._output = workspace.folder / "runs" / name / "latest", workspace.folder / f"{name}.out"
        with self._output.open("w") as output:
            # The driver may list the last run's processes for a moment after their end.
            self._process = subprocess.Popen(
                [*workspace.program, "up", name, "--wait-gpus", "15s"],
                cwd=workspace.folder,
                env=workspace.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def text(self, name: str) -> str:
        file = self.folder / name
        return file.read_text(errors="replace") if file.exists() else ""

    @property
    def said(self) -> str:
        return last_lines(self._output.read_text(errors="replace"))

    def reaches(self, condition: Callable[[], object]) -> bool:
        """Whether it comes true before the run or its time ends."""
        while not condition() and self._process.poll() is None and time.monotonic() < self._deadline:
            time.sleep(0.25)
        if self._process.poll() == _BUSY:
            raise Skipped(f"somebody has taken the card: {self.said}")
        return bool(condition())

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def status(self) -> dict[str, Any]:
        """Once it has ended."""
        require(self.reaches(self.has_ended), f"the run did not end in time. It said:\n{self.said}")
        code = self._process.returncode
        if code not in (0, 1) or not self.folder.exists():
            raise Failed(f"`up` exited {code}:\n{self.said}")
        status: dict[str, Any] = self._workspace.json("status", self.name)
        require(status["state"] == ("failed" if code else "succeeded"), f"`up` exited {code}, with {status}")
        return status

    def diagnosis(self, cause: str, words: str) -> dict[str, Any]:
        """The failure of a run that should have ended of this cause, with these words in its message."""
        failure: dict[str, Any] = self.status()["failure"] or {}
        require(failure, "the program was to fail, and it succeeded")
        found = (failure["kind"], failure["rank"], failure["cause"])
        is_right = found == ("exit", 0, cause) and words in failure["message"] and failure["hint"]
        require(is_right, f"expected an exit of rank 0 with the cause {cause}, and got {found}: {failure['message']}")
        return failure

    def stop(self) -> None:
        if not self.has_ended():
            self._process.kill()  # first, so that it starts nothing after `down`. A run goes on without it
            self._process.wait()
        if self._process.returncode < 0:
            self._workspace.command("down", self.name)
