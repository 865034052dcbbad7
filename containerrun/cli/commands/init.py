import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import click

from containerrun import templates
from containerrun.cli import options
from containerrun.cli.messages import Messages, table
from containerrun.errors import Error
from containerrun.text import some, suggestion


class Template(NamedTuple):
    about: str
    run: str
    first: str = ""
    """What the user must do before the run can start."""


TEMPLATES = {
    "demo": Template("a small model that trains on the CPU, with its code and data", "demo"),
    "llmc": Template("llm.c in a container, on this machine's GPUs", "gpt2", "name your shards and batch size"),
    "nightly": Template(
        "llm.c every night on new shards, from the last good model", "nightly", "name your shards and first model"
    ),
    "torchrun": Template("a PyTorch script, on one machine or several", "train", "name your image and script"),
    "hf": Template("a Hugging Face Trainer script, with retries", "train", "name your image and script"),
    "lightning": Template("a Lightning script, with retries", "train", "name your image and script"),
    "nanogpt": Template("nanoGPT's train.py, with retries from its checkpoint", "gpt", "name your config file"),
    "nanochat": Template("nanochat, from its data to a chat model", "chat", "choose the depth and the GPUs"),
    "pipeline": Template("stages in order: prepare, train, evaluate", "pipeline", "write your stages' commands"),
    "search": Template("a search for the best params, by TPE", "train", "name your script and its ranges"),
    "service": Template("RL fine-tuning beside a vLLM server, with evaluation", "grpo", "name your model and scripts"),
    "slurm": Template("a PyTorch script under Slurm, with requeueing", "train", "name your partition and script"),
    "kubernetes": Template("a PyTorch script on Kubernetes, from any machine", "train", "name your volume and script"),
}
_FOLDER = Path(templates.__file__).parent
_SCHEMA = "runs.schema.json"
# A checkout's templates may have been built and run in.
_LEFT_OVERS = ("__pycache__", ".*_cache", ".containerrun*", "log_*_runs", "train_gpt2cu", "*.o")
_OPTIONAL = (_SCHEMA, ".gitignore")


def _listing() -> str:
    return table([[f"  {name}", template.about] for name, template in TEMPLATES.items()])


def _sources(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not any(fnmatch(path.name, pattern) for pattern in _LEFT_OVERS):
            yield from _sources(path) if path.is_dir() else [path]


def _contents(name: str) -> dict[Path, bytes]:
    files = {path.relative_to(_FOLDER / name): path.read_bytes() for path in _sources(_FOLDER / name)}
    config = f"#:schema ./{_SCHEMA}\n".encode() + files.pop(Path("runs.toml"))
    files = {Path("runs.toml"): config, Path(_SCHEMA): (_FOLDER / _SCHEMA).read_bytes(), **files}
    return {path: data for path, data in files.items() if not (str(path) in _OPTIONAL and os.path.lexists(path))}


def _in_the_way(path: Path) -> Path | None:
    blocking = (folder for folder in path.parents if os.path.lexists(folder) and not folder.is_dir())
    return path if os.path.lexists(path) else next(blocking, None)


def _write(files: dict[Path, bytes]) -> None:
    """Write all of the files, or none."""
    written = []
    try:
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                written.append(path)
                file.write(data)
    except OSError as error:
        for own in written:
            own.unlink()
        raise Error(f"cannot write {path.absolute()}: {error.strerror}. Use a folder that you can write in.") from None


@click.command(
    "init", epilog=f"\b\nTemplates:\n{_listing()}\n\n" + options.example("init torchrun", f"init --schema > {_SCHEMA}")
)
@click.argument("template", required=False, shell_complete=options.completer(lambda _: TEMPLATES))
@click.option("--schema", is_flag=True, help="Print the JSON Schema of runs.toml, and write nothing.")
@options.common
def command(template: str | None, schema: bool) -> None:
    """Write a commented runs.toml into this folder, from TEMPLATE (demo). It never overwrites."""
    if schema:
        click.echo((_FOLDER / _SCHEMA).read_text(), nl=False)
        return
    name = template or "demo"
    if name not in TEMPLATES:
        raise Error(f"there is no template {name}. {suggestion(name, TEMPLATES, 'Choose one:')}\n{_listing()}")
    others = "" if template else f"\nThe templates, for `containerrun init TEMPLATE`:\n{_listing()}"
    files = _contents(name)
    if taken := list(dict.fromkeys(str(found) for path in files if (found := _in_the_way(path)))):
        raise Error(
            f"{some(taken)} already {'exists' if len(taken) == 1 else 'exist'}, and init never overwrites. "
            f"Nothing was written. Use an empty folder.{others}"
        )
    _write(files)
    tops = dict.fromkeys(path.parts[0] + "/" * (len(path.parts) > 1) for path in files)
    _, run, first = TEMPLATES[name]
    steps = [[f"  containerrun plan {run}", "show what would run"], [f"  containerrun up {run}", "start it and watch"]]
    steps += [[f"  containerrun schedule install {run}", "have cron start it"]] * (name == "nightly")
    steps += [[f"  containerrun sweep {run}", "start the search"]] * (name == "search")
    then = f"Next, {first} in runs.toml. Then:" if first else "Next:"
    Messages().say(f"Wrote {', '.join(tops)}.\n{then}\n{table(steps)}{others}")
