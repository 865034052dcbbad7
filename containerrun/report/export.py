"""Writes curves for other programs: as CSV that is safe in a spreadsheet, and as TensorBoard's event files."""

import csv
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from containerrun.config.placeholders import as_text
from containerrun.diagnosis.progress import readings_of
from containerrun.errors import Error, Findings
from containerrun.extras import how_to_install
from containerrun.logs.lines import Reading
from containerrun.logs.metrics import MetricsReader, Stretch
from containerrun.plan.model import digest
from containerrun.plan.secrets import load_secrets
from containerrun.record.layout import size_of
from containerrun.report.curves import evaluated_readings, log_parts, read_curves
from containerrun.secrets import hiding
from containerrun.status.model import Status
from containerrun.text import printable

Rows = dict[int, dict[str, float]]
"""Each step's values."""
_FIRST_COLUMNS = ("loss", "val_loss")


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = hiding.clean(printable(as_text(value)))
    if re.fullmatch(r"-\d*\.?\d+([eE][-+]?\d+)?", text):
        return text
    return f"'{text}" if text.startswith("\t") or text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


@dataclass
class _EveryPoint(Stretch):
    """Keeps each value, where a `Stretch` thins them."""

    rows: Rows = field(default_factory=dict)

    def record(self, step: int, reading: Reading) -> None:
        earlier = self.val.last
        super().record(step, reading)
        own = {"loss": reading.loss, "val_loss": None if self.val.last is earlier else reading.val_loss}
        own |= {"tokens_per_second": reading.tokens_per_second or None, **(reading.metrics or {})}
        if values := {name: value for name, value in own.items() if value is not None}:
            self.rows.setdefault(step, {}).update(values)


def _stage_rows(status: Status, stage: str) -> Rows:
    rows: Rows = {}
    is_growing = status.is_live and stage in status.history.active
    for attempt, rank, start, end in log_parts(status, stage):
        readings, own = readings_of(status.run, stage, attempt, rank, start), _EveryPoint(attempt)
        reader = MetricsReader(attempt, readings, into=own)
        reader.read(size_of(status.run.rank_log(stage, rank)) if end is None else end)
        reader.finish(final=not is_growing or end is not None)
        if own.rows:  # steps that were taken again count as they were last
            cut = min(own.rows) if own.first_step is None else own.first_step
            rows = {step: values for step, values in rows.items() if step < cut}
            rows |= {step: rows.get(step, {}) | values for step, values in own.rows.items()}
    return rows


def curves_table(status: Status) -> list[list[Any]]:
    """Make a heading, and a row for each step that has a value. A pipeline's rows start with their stage."""
    load_secrets(status.run.plan, Findings())  # a metric's name is a rank's own text
    stages = {}
    for curves in read_curves(status):
        rows = stages[curves.stage] = _stage_rows(status, curves.stage)
        evaluated = _EveryPoint(0, rows=rows)
        for step, reading in evaluated_readings(status) if curves.is_evaluated else ():
            evaluated.record(step, reading)
    names = dict.fromkeys(name for rows in stages.values() for values in rows.values() for name in values)
    columns = sorted(names, key=lambda name: (*_FIRST_COLUMNS, name).index(name))
    table: list[list[Any]] = [["stage", "step", *columns]]
    table += [[stage, step, *map(rows[step].get, columns)] for stage, rows in stages.items() for step in sorted(rows)]
    return table if status.run.plan.pipeline else [row[1:] for row in table]


def write_events(curves_csv: str, folder: str, label: str) -> Path:
    """Write a run's curves for TensorBoard, in place of an earlier export. Returns the folder that has them.

    TensorBoard takes a folder for one run. So where this one has another's events, the run gets a folder inside it.
    """
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        fix = how_to_install("tensorboard")
        raise Error(f"--tensorboard needs the extra `tensorboard`. Install it:\n  {fix}") from None
    heading, *rows = csv.reader(io.StringIO(curves_csv))
    if not rows:
        raise Error(f"{label} has no curve to write. progress_regex reads other formats of log.")
    at, has_stages = heading.index("step"), heading[0] == "stage" and len({row[0] for row in rows}) > 1
    place, suffix = Path(os.path.abspath(os.path.expanduser(folder))), f".containerrun-{digest(label)}"
    if any(not path.name.endswith(suffix) for path in place.glob("*tfevents*")):
        place /= re.sub(r"[^\w.-]", "_", label)
    try:
        place.mkdir(parents=True, exist_ok=True)
        for earlier in place.glob(f"*tfevents*{suffix}"):
            earlier.unlink()
        with SummaryWriter(str(place), filename_suffix=suffix, max_queue=10_000) as writer:
            for row in rows:
                for name, value in zip(heading[at + 1 :], row[at + 1 :], strict=True):
                    if value:
                        tag = re.sub(r"[^-/\w.]", "_", f"{row[0]}/" * has_stages + name).lstrip("/")
                        writer.add_scalar(tag, float(value), int(row[at]))
    except OSError as error:
        raise Error(f"--tensorboard: cannot write to {place}: {error.strerror}. Name another folder.") from None
    return place
