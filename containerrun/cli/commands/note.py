import click

from containerrun.cli import options
from containerrun.cli.messages import result
from containerrun.cli.selection import select_run, select_runs
from containerrun.record import notes
from containerrun.status.observer import Observer


@click.command(
    "note",
    context_settings={"ignore_unknown_options": True},
    epilog=options.example("note gpt:wide 'warm-up was too short'", "note gpt:wide"),
)
@click.argument("run", metavar="RUN", shell_complete=options.complete_run)
@click.argument("text", nargs=-1, metavar="[TEXT]")
@options.common
def command(run: str, text: tuple[str, ...]) -> None:
    """Put a note on RUN, in place of its last. With no TEXT, print it; '' removes it.

    RUN is NAME, NAME:TAG, NAME:PATTERN, NAME/ID or a run directory.
    """
    if text:
        for found in select_runs([run], Observer()):
            notes.write(found, " ".join(text))
    elif note := notes.read(select_run(run, Observer())):
        result(note)
