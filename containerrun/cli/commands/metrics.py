from itertools import accumulate, pairwise

import click

from containerrun.cli import options
from containerrun.cli.messages import result, result_json, table
from containerrun.cli.selection import select_run
from containerrun.errors import Error
from containerrun.report import export
from containerrun.report.goodput import PARTS, Goodput
from containerrun.report.summary import Summary, stage_rows
from containerrun.status.observer import Observer
from containerrun.text import duration

_BAR_WIDTH = 50
_LETTERS = dict(zip(PARTS, "#bsrhw.", strict=True))


def _goodput_rows(goodput: Goodput) -> list[tuple[str, str]]:
    if goodput.fraction is None:
        return []
    held, parts = goodput.held_seconds, {part: seconds for part, seconds in goodput.seconds.items() if seconds >= 0.05}
    edges = pairwise(round(total / held * _BAR_WIDTH) for total in accumulate(parts.values(), initial=0.0))
    bar = "".join(_LETTERS[part] * (end - start) for part, (start, end) in zip(parts, edges, strict=True))
    legend = ", ".join(f"{_LETTERS[part]} {part} {duration(seconds)}" for part, seconds in parts.items())
    rows = [("goodput", f"{goodput.fraction:.0%} of {duration(held)}  [{bar}]"), ("held time", legend)]
    return rows + ([("advice", goodput.advice.text)] if goodput.advice else [])


def _text(summary: Summary) -> str:
    run = summary.status.run
    rows = [("state", summary.status.state.value), ("running time", summary.time_text), *summary.gpu_rows()]
    if not summary.usage.cards:
        rows.append(("GPUs", "not sampled" if run.plan.config.gpus else "none"))
    if not summary.curves:
        rows.append(("loss", "none found in the logs; progress_regex reads other formats"))
    rows += _goodput_rows(summary.goodput)
    sections = [(run.label, rows)]
    for curves in summary.curves:
        if run.plan.pipeline:
            sections.append((f"stage {curves.stage}", stage_rows(curves)))
        else:
            rows += stage_rows(curves)
    parts = ["\n".join([title, *(f"  {label + ':':14} {value}" for label, value in rows)]) for title, rows in sections]
    return "\n\n".join(parts + ([table(summary.card_table())] if summary.usage.cards else []))


@click.command("metrics", epilog=options.example("metrics codegpt", "metrics codegpt --tensorboard tb"))
@options.run_argument
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print every curve, by step, as CSV.")
@click.option("--tensorboard", metavar="DIR", help="Write every curve there, as TensorBoard's event files.")
@options.common
def command(run: str | None, as_json: bool, as_csv: bool, tensorboard: str | None) -> None:
    """Sum up RUN: GPU use, peak memory, energy, GPU-hours, idle time, goodput and loss.

    RUN is NAME, NAME:TAG, NAME/ID or a run directory. Left out, it is the one live run, else the newest.
    """
    if as_json + as_csv + (tensorboard is not None) > 1:
        raise Error("give only one of --json, --csv and --tensorboard.")
    observer = Observer()
    status = observer.status(select_run(run, observer))
    if tensorboard is not None:
        result(str(export.write_events(export.csv_text(export.curves_table(status)), tensorboard, status.run.label)))
    elif as_csv:
        result(export.csv_text(export.curves_table(status)).removesuffix("\n"))
    elif as_json:
        result_json(Summary.of(status).as_json())
    else:
        result(_text(Summary.of(status)))
