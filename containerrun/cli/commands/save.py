import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result
from containerrun.cli.selection import select_run
from containerrun.operations.save import save
from containerrun.status.observer import Observer


@click.command("save", epilog=options.example("save", "save codegpt"))
@options.run_argument
@options.common
def command(run: str | None) -> None:
    """Have the live RUN save a checkpoint at its next step, wait for it, and print its path. The run goes on.

    Hugging Face and Lightning can be asked, and so can a Python loop that tests $CR_SAVE_REQUEST.
    """
    observer, messages = Observer(), Messages()
    answer, path = save(observer, select_run(run, observer), messages.progress)
    messages.say(f"{answer}." + ("" if path else " To have its path named, set checkpoint_glob."))
    if path:
        result(path)
