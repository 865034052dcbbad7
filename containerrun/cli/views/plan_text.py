"""Writes the text that `plan` prints."""

import json
import re
from itertools import groupby
from typing import Any

from containerrun.config.placeholders import as_text
from containerrun.config.words import shell_line
from containerrun.text import counted

Json = dict[str, Any]
_MOST_COMMANDS = 16
_MOST_WORDS = 8


def _line(argv: list[str]) -> str:
    """Quote a command for a shell, except for names that are filled in later, and for globs."""
    return " ".join(
        word if re.fullmatch(r"(\$\{[\w.-]+\}|[\w@%+=:,./-])+", word) else shell_line([word]) for word in argv
    )


def _arithmetic(plan: Json) -> list[str]:
    values = plan["values"]
    lines = [
        f"{split}: {counted(data['tokens'], 'token')} in {counted(data['shards'], 'shard')} ({data['pattern']})"
        for split, data in plan["data"].items()
    ]
    for name, left, sign, right in (
        ("steps_per_epoch", "train_tokens", "//", "total_batch_size"),
        ("max_steps", "steps_per_epoch", "x", "epochs"),
    ):
        if values.get(name) is not None and name not in plan["params"]:
            lines.append(f"{name} = {left} {sign} {right} = {values[left]} {sign} {values[right]} = {values[name]}")
    return lines


def _container(container: Json | list[str] | None) -> list[str]:
    if not isinstance(container, dict):
        return [f"container: {_line(container)}"] if container else []
    mounts = [f"{mount['Source']}:{mount['Target']}{':ro' * mount['ReadOnly']}" for mount in container["mounts"]]
    shown = {name: value for name, value in container.items() if name not in ("image", "mounts", "entrypoint")}
    settings = " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in shown.items()
    )
    return [f"container: {settings}", *(f"mount: {mount}" for mount in mounts)]


def _by_turns(words: tuple[str, ...]) -> str:
    """Show one word of several commands: itself where they agree, else each one's, in a shell's braces."""
    if len(set(words)) == 1:
        return _line([words[0]])
    stem = words[0].rstrip("0123456789")
    if (number := words[0][len(stem) :]) and len(number) < 10:
        numbers = range(int(number), int(number) + len(words))
        if list(words) == [f"{stem}{next_number}" for next_number in numbers]:
            return f"{_line([stem]) if stem else ''}{{{numbers[0]}..{numbers[-1]}}}"
    shown = [_line([word]) for word in words]
    return f"{{{','.join(shown if len(shown) <= _MOST_WORDS else [*shown[: _MOST_WORDS - 2], '...', shown[-1]])}}}"


def _differences(others: list[list[str]], shown: list[str]) -> str:
    """List the words in which the other commands differ from the one that is shown, each after its flag."""
    columns = list(zip(*others, strict=True))
    differing = {place for place, words in enumerate(columns) if set(words) != {shown[place]}}
    flags = {place - 1 for place in differing if place and re.fullmatch(r"-[^=]+", shown[place - 1])}
    return " ".join(_by_turns(columns[place]) for place in sorted(differing | flags))


def alike_once(commands: list[list[str]]) -> list[tuple[range, str]]:
    """Shorten a series of similar commands to its last and how the others differ. Each line has its indexes."""
    lines, end = [], 0
    for _, series in groupby(commands, key=len):
        *others, last = series
        start, end = end, end + len(others) + 1
        if others and (differences := _differences(others, last)):
            lines += [(range(end - 1, end), _line(last)), (range(start, end - 1), f"the same, with {differences}")]
        else:
            lines.append((range(start, end), _line(last)))
    return lines


def _commands(stage: Json) -> list[str]:
    lines = [f"launcher: {line}" for _, line in alike_once([[*argv, "WORKER"] for argv in stage["launcher_commands"]])]
    for places, line in alike_once(stage["commands"]):
        first, last = stage["ranks"][places[0]], stage["ranks"][places[-1]]
        lines.append(f"rank {first}: {line}" if first == last else f"ranks {first}-{last}: {line}")
    if len(lines) <= _MOST_COMMANDS:
        return lines
    return [*lines[:2], f"... {len(lines) - 3} more, which --json lists", lines[-1]]


def _assumed(assumed: Json) -> list[str]:
    lines = [f"checkpoints in {assumed['checkpoint_folder']}"] if assumed["checkpoint_folder"] else []
    lines += [f"added: {_line(assumed['args'])}"] if assumed["args"] else []
    lines += [f"when resuming: {_line(assumed['resume_args'])}"] if assumed["resume_args"] else []
    lines += [f"{name}={value}" for name, value in assumed["env"].items()]
    return [f"assumed: {line}" for line in lines + assumed["notes"]]


def _stage(stage: Json) -> tuple[str, list[str]]:
    traits = [f"launcher {stage['launcher']}", f"runtime {stage['runtime']}"]
    traits += [f"trainer {stage['trainer']}"] if stage["trainer"] not in ("generic", stage["launcher"]) else []
    traits += [f"gpus {stage['gpus']}"] if stage["gpus"] else []
    traits += ["a service" + " on a node of its own" * stage["own_node"]] if stage["service"] else []
    traits += [f"at each checkpoint of {stage['on_checkpoint']}"] if stage["on_checkpoint"] else []
    traits += ["in the background"] if stage["background"] and not (stage["service"] or stage["on_checkpoint"]) else []
    traits += [f"after {', '.join(stage['wait_for'])}"] if stage["wait_for"] else []
    lines = [f"image: {stage['image']} ({stage['image_id'] or 'fetched if it is missing'})"] if stage["image"] else []
    lines += _container(stage["container"])
    lines += [f"env: {name}={value}" for name, value in stage["env"].items()]
    lines += _assumed(stage["assumed"])
    lines += _commands(stage)
    return f"Stage {stage['name']} ({', '.join(traits)})", lines


def plan_text(plan: Json) -> str:
    values = plan["values"]
    run = [f"workspace: {plan['workspace']}", f"run directory: {plan['run_root']}/${{run_id}}"]
    if plan["snapshot"]:
        run += ["snapshot: the working directory is ${run_dir}/code, a frozen copy; new relative outputs go there"]
    run += [f"resumes: {plan['resumes']}"] if plan["resumes"] else []
    run += [f"nodes: {values['nodes']} {' '.join(plan['hosts'])}".strip(), f"world size: {values['world_size']}"]
    run += [f"GPU {gpu['number']}: {gpu['name']} ({gpu['uuid']})" for gpu in plan["gpus"]]
    changes = plan["changes"] or ["nothing, so --if-changed would skip this run"]
    sections = [
        (f"Run {plan['name']}{':' + plan['tag'] if plan['tag'] else ''}, from {plan['file']}", run),
        ("Data", _arithmetic(plan)),
        ("Params", [f"{name} = {as_text(values.get(name))}" for name in plan["params"]]),
        ("Build", [_line(plan["build"])] if plan["build"] else []),
        *map(_stage, plan["stages"]),
        (f"Changed since {plan['last_success']} succeeded", changes if plan["last_success"] else []),
        ("Not checked", plan["unchecked"]),
    ]
    text = "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections if lines)
    # Last and not indented, so that it can be pasted: sbatch reads directives only in the first column.
    if plan["manifest"]:
        return f"{text}\n\nManifest\n{json.dumps(plan['manifest'], indent=2)}"
    return f"{text}\n\nBatch script\n{plan['batch_script'].rstrip()}" if plan["batch_script"] else text
