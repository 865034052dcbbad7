"""Merges [defaults], `extends` and `--set` into one run's table, and that table into each of its stages."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from containerrun import limits
from containerrun.config.file import parse_toml, read_config
from containerrun.config.placeholders import Scope, as_text
from containerrun.config.schema import Run, Stage, Work, keys
from containerrun.config.spelling import Verbatim
from containerrun.errors import Error, Findings
from containerrun.text import suggestion

_COUNTS = ("max_steps", "steps_per_epoch", "train_tokens", "total_batch_size", "epochs", "nodes", "world_size")


def typed(text: str) -> Any:
    # Inside brackets a comment is an error, so "1 # one" stays text.
    try:
        values = parse_toml(f"value = [{text}]")["value"]
    except ValueError:
        return text
    whole = len(values) == 1 and text == text.strip().rstrip(",") and "\n" not in text
    return values[0] if whole and (not isinstance(values[0], str) or text[0] in "'\"") else text


def params_of(table: dict[str, Any]) -> dict[str, Any]:
    return table["params"] if isinstance(table.get("params"), dict) else {}


def path_of(key: str, params: dict[str, Any]) -> list[str]:
    return ["params", key] if key in params else key.split(".")


def _is_number(name: str, params: dict[str, Any]) -> bool:
    """Whether the file has a number for this param, or works one out."""
    value = params.get(name)
    if not isinstance(value, str):
        return name in _COUNTS if value is None else not isinstance(value, bool)
    if not (found := re.fullmatch(r"""\$\{([^}'"]*)\}""", value)):
        return False
    others = {other: value for other, value in params.items() if other != name}
    return bool(re.search(r"\b\d|[-*/%(]", found[1])) or any(
        _is_number(used, others) for used in re.findall(r"\w+", found[1])
    )


def value_of(path: list[str], text: str, params: dict[str, Any]) -> Any:
    """Parses the value of a `--set` as TOML, unless a program would then get other text. `params` are the file's."""
    value = typed(text)
    if path[-2:-1] == ["env"] and not isinstance(value, str):
        return text
    if isinstance(value, str | bool) or "options" in path[:-1]:
        return value
    is_param = len(path) == 2 and path[0] == "params"
    is_number = is_param and _is_number(path[1], params)
    if isinstance(value, list | dict):
        is_kept = is_param and not is_number and isinstance(params.get(path[1]), str)
    else:
        is_kept = as_text(value) != text and not (is_number and re.fullmatch(r"-?[\d_.]+([eE][-+]?\d+)?", text))
    if not is_kept:
        return value
    verbatim = Verbatim(text)
    verbatim.value = value
    return verbatim


Table = dict[str, Any]
_ALTERNATIVES = {"command": "shell", "shell": "command", "image": "dockerfile", "dockerfile": "image"}
_SUBTABLES = {name: key.kind for name, key in keys(Run).items() if isinstance(key.kind, type)}
_CHORES = ("per-node", "once")
_FREE_TABLES = ("env", "params", "options", "pod", "node_selector")


def merge(under: Table, over: Table, *, ours: bool = True) -> Table:
    """Lays one table over another: tables merge, values replace, `false` drops a table. `ours`: schema keys."""
    merged = dict(under)
    for name, value in over.items():
        if ours and name in _ALTERNATIVES and _ALTERNATIVES[name] not in over:
            merged.pop(_ALTERNATIVES[name], None)
        below = merged.get(name)
        if value is False and (isinstance(below, dict) or (ours and (name in _SUBTABLES or name in _FREE_TABLES))):
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(below, dict):
            merged[name] = merge(below, value, ours=ours and name not in _FREE_TABLES)
        else:
            merged[name] = value
    return merged


def _homes(name: str) -> list[str]:
    return [f"{table}.{name}" for table, kind in _SUBTABLES.items() if kind is not Stage and name in keys(kind)]


def _unknown_keys(table: Any, kind: type[Struct], where: str) -> Iterator[str]:
    for name, value in table.items() if isinstance(table, dict) else ():
        if name not in keys(kind):
            if kind is not Run and name in keys(Run):
                fix = "It belongs to the run: move it above this table's heading."
            elif kind is Run and _homes(name):
                fix = f"Did you mean {_homes(name)[0]}?"
            else:
                fix = suggestion(name.replace("-", "_"), keys(kind), "Remove it, or put it under [params].")
            yield f"unknown key {where}{name}. {fix}"
        elif isinstance(inner := keys(kind)[name].kind, type):
            for item in value if isinstance(value, list) else [value]:
                yield from _unknown_keys(item, inner, f"{where}{name}.")


def read_runs(file: Path, findings: Findings, document: Table | None = None) -> tuple[Table, dict[str, Table]]:
    """Returns the file's defaults and its runs. `document` is the file, if it has been read already."""
    document = read_config(file) if document is None else document
    defaults, runs = document.get("defaults", {}), document.get("runs", {})
    for name in document.keys() - {"defaults", "runs"}:
        fix = suggestion(name, ["defaults", "runs"], "Keys go under [runs.NAME] or [defaults].")
        findings.add(f"{file}: unknown key {name}. {fix}")
    if not isinstance(runs, dict) or not all(isinstance(table, dict) for table in (defaults, *runs.values())):
        raise Error(f"{file}: each run needs a heading of its own, such as [runs.train], and defaults [defaults].")
    for where, table in {"defaults.": defaults, **{f"runs.{name}.": run for name, run in runs.items()}}.items():
        for problem in _unknown_keys(table, Run, where):
            findings.add(f"{file}: {problem}")
    return defaults, runs


def load_run(
    file: Path, name: str, overrides: Sequence[str], findings: Findings, document: Table | None = None
) -> Table:
    defaults, runs = read_runs(file, findings, document)
    chain: list[str] = []
    following: Any = name
    while following:
        if not isinstance(following, str) or following not in runs:
            fix = suggestion(str(following), runs, f"It has: {', '.join(runs) or 'none; add [runs.NAME]'}.")
            asker = f"runs.{chain[-1]}.extends: " if chain else ""
            findings.add(f"{asker}{file} has no run named {following}. {fix}")
            findings.refuse()
        if following in chain:
            raise Error(f"{file}: extends goes in a circle: {' -> '.join([*chain, following])}. Remove one of them.")
        if len(chain) > limits.EXTENDS_DEPTH:
            raise Error(f"{file}: runs.{name}.extends is over {limits.EXTENDS_DEPTH} runs deep. Shorten the chain.")
        chain.append(following)
        following = runs[following].get("extends")
    table = merge({}, defaults)
    for ancestor in reversed(chain):
        table = merge(table, runs[ancestor])
    params = params_of(table)
    for override in overrides:
        with findings.collect(f"--set {override.partition('=')[0]}: "):
            table = _apply(table, override, params)
    return table


def _apply(table: Table, override: str, files_params: Table) -> Table:
    key, equals, text = override.partition("=")
    if not equals:
        raise Error("write it as KEY=VALUE.")
    params = params_of(table)
    path = path_of(key := key.strip(), params)
    value = value_of(path, text, files_params)
    if path[0] not in keys(Run):
        known = f"Its params are {', '.join(list(params)[:12])}{', ...' * (len(params) > 12)}. " if params else ""
        fix = suggestion(key, [*params, *keys(Run)], f"{known}To add a param, write --set params.{key}=...")
        raise Error(f"no such key or param. {f'Did you mean {_homes(key)[0]}?' if _homes(key) else fix}")
    if path[0] == "extends":
        raise Error("extends can be set only in the file.")
    if path[0] == "stages" and len(path) > 2:
        stages = stage_list(table)
        names = [str(stage.get("name")) for stage in stages]
        if path[1] not in names:
            raise Error(f"no such stage. {suggestion(path[1], names, 'Write stages.NAME.KEY.')}")
        changed = [_set(stage, path[2:], value, Stage) if stage.get("name") == path[1] else stage for stage in stages]
        return {**table, "stages": changed}
    return _set(table, path, value, Run)


def _set(table: Table, path: list[str], value: Any, kind: type[Struct]) -> Table:
    for name in reversed(path):
        value = {name: value}
    for problem in _unknown_keys(value, kind, ""):
        raise Error(problem)
    return merge(table, value)


def stage_list(table: Table) -> list[Table]:
    stages = table.get("stages", [])
    if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
        raise Error("stages: give each stage a heading with double brackets, [[runs.NAME.stages]].")
    return stages


def stage_tables(table: Table, scope: Scope | None = None) -> list[Table]:
    """Returns each stage's table, with the keys that it inherits from the run. A run without stages is one stage."""

    def read(stage: Table, name: str) -> Any:
        """Parses a key early, since what is inherited depends on its value and not on how it was typed."""
        value, kind = stage.get(name, inherited.get(name, False)), keys(Stage)[name].kind
        assert not isinstance(kind, type)
        try:
            return kind.read(scope.fill(value, name) if scope else value)
        except Error:
            return None  # the stage's reader reports it, with its key

    inherited = {name: value for name, value in table.items() if name in keys(Work)}
    if not (stages := stage_list(table)):
        return [inherited]
    inherited.setdefault("launcher", "per-node")
    # The run's timeout covers all its stages together.
    inherited.pop("timeout", None)
    merged = []
    own_work = [stage for stage in stages if not (read(stage, "service") or read(stage, "on_checkpoint"))]
    has_only_chores = all(read(stage, "launcher") in _CHORES for stage in own_work)
    for stage in stages:
        under = dict(inherited)
        if is_beside := stage not in own_work:
            stage = {"launcher": "per-node", **stage, "background": True}
        launcher = read(stage, "launcher")
        unwanted = ["gpus", "ranks_per_node"][bool(read(stage, "own_node")) :] if read(stage, "background") else []
        unwanted += ["ranks_per_node"] if "gpus" in stage else []
        unwanted += ["launcher_args"] if launcher not in ("torchrun", "accelerate") else []
        # The run's checkpoints are the trainer's, not those of the chores around it.
        if is_beside or (launcher in _CHORES and not (stage is own_work[-1] and has_only_chores)):
            unwanted += ["checkpoint_glob", "checkpoint_requires", "resume_args", "trainer", "skip_checks"]
        for name in unwanted:
            under.pop(name, None)
        merged.append(merge(under, stage))
    return merged
