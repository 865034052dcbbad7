"""Reads what llm.c prints."""

import re

from containerrun.logs.lines import LineReader, Reading
from containerrun.trainers.llmc.flags import Flags

_FLOAT = r"(-?(?:\d{1,40}(?:\.\d+)?(?:e[-+]\d+)?|nan|inf))"
# A healthy run prints (+nanz) for the z-scores, which are passed over.
_STEP = re.compile(
    rf"step +(\d{{1,10}})/(\d{{1,10}}) \| loss {_FLOAT} \(\S+z\)\| norm {_FLOAT} \(\S+z\)\| lr {_FLOAT}"
    rf" \| (\d{{1,20}}\.\d+) ms \| {_FLOAT}% \w+ MFU \| {_FLOAT} tok/s"
)
_VALIDATION = re.compile(rf"val loss {_FLOAT}")
_HELLASWAG = re.compile(rf"HellaSwag: \d+/\d+ = {_FLOAT}")
_START = re.compile(r"batch_size B=\d+ \* seq_len T=\d+ \* num_processes=\d+ and total_batch_size=(\d{1,10})")


class LlmcLines(LineReader):
    """Reads llm.c's lines. The parser has left out its generated samples."""

    def __init__(self, words: list[str]) -> None:
        super().__init__(words)
        flags = Flags(words)
        self._batch, self._validates = flags.batch(), flags.number("-m") != 0
        self._is_stock = self._saw_first_step = False

    def may_match(self, text: str) -> bool:
        return "total_batch_size=" in text or super().may_match(text)

    def read(self, line: str) -> Reading | None:
        line = line.rstrip()
        if found := _STEP.search(line):
            return self._read_step(found)
        if found := _VALIDATION.fullmatch(line):
            return Reading(val_loss=float(found[1])) if self._validates else None  # the mean of no batches is NaN
        if found := _HELLASWAG.fullmatch(line):
            return Reading(metrics={"hellaswag": float(found[1])})
        if found := _START.fullmatch(line):
            self._batch, self._saw_first_step = int(found[1]), False
            return None
        # A fork may print its steps in another way.
        return None if self._is_stock or line.startswith(("|", "evaluating")) else super().read(line)

    def _read_step(self, found: re.Match[str]) -> Reading:
        step, total = int(found[1]), int(found[2])
        loss, norm, rate, ms, mfu, average = map(float, found.groups()[2:])
        self._is_stock = True
        self._saw_first_step |= step == 1
        speed = self._batch * 1000 / ms if self._times_steps and ms else average
        metrics = {"grad_norm": norm, "lr": rate} | ({"mfu": mfu} if mfu > 0 else {})  # -100 on an unknown GPU
        return Reading(
            step, total, loss, tokens_per_second=round(speed) if 0 <= speed < 1e18 else None, metrics=metrics
        )

    @property
    def _times_steps(self) -> bool:
        """Tells whether to work out the speed here. After a resume, llm.c's own is an average from zero."""
        return bool(self._batch) and not self._saw_first_step
