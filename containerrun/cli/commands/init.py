import shutil
from pathlib import Path

import click

from containerrun import templates
from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.errors import Error

_FOLDER = Path(templates.__file__).parent


@click.command("init", epilog=options.example("init demo"))
@click.argument("template", default="demo")
@options.common
def command(template: str) -> None:
    """Write a runs.toml to start from, in this folder. It never overwrites."""
    source = _FOLDER / template
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    if taken := [str(file) for file in files if file.exists()]:
        raise Error(f"{', '.join(taken)} exists already. Use an empty folder.")
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, file)
    Messages().say("Wrote runs.toml.")
