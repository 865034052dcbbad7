"""Finds the files and folders that a run's settings name, and lists what is in them."""

import glob
import os
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from containerrun.code.listing import is_code
from containerrun.config.operational import is_runtime_variable
from containerrun.config.placeholders import as_text
from containerrun.plan.bind import view_of
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_environment, is_within

_KEY = re.compile(
    r"(stages\.[^.]+\.)?(?P<key>command|launcher_args|shell|prelude|ARGS|shared|checkpoint_glob)"
    r"|(stages\.[^.]+\.)?(?P<table>env|params)\.(?P<name>.+)"
)
_PIECE = re.compile(r"""\w+://[^\s'",;|)\]]+|>+|\n|(?:\$\{\w+\}|[^\s'"`=,:;|&<>(){}@])+""")
_FLAG = re.compile(r"-.+|>+|tee|cd|pushd")
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_SEARCH_PATH = re.compile(r"(PYTHON|LD_LIBRARY_|LIBRARY_|C|MAN)?PATH|(CUDA_|JAVA_)?HOME|LD_PRELOAD")
_FOR_OUTPUTS = re.compile(
    r"(?i)^(>+|-o|tee)$|(?<![a-z])(out(puts?|dir|file)?|save(dir)?|log(s|dir|file|ging)?|results?|cache|wandb"
    r"|tensorboard|(ckpt|checkpoint)s?[-_](dir|glob)|(work|run|exp|default_root)[-_]?dir|hf_home|torch_home)(?![a-z])"
)
_REMOTE = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|hf|r2|oss|s?ftp)://|https?://.*\.(tar|gz|zip|csv|jsonl?|parquet)\b")
_SYSTEM = re.compile(r"/+((dev(?!/shm/)|proc|sys|s?bin|lib\d*|etc|usr/(local/)?(s?bin|lib\d*|cuda[^/]*))(/.*)?|tmp|)")
_FOR_INPUTS = re.compile(r"(?i)data|dir|path|root|folder|corpus|train|conf")
_IMPORT = re.compile(r"\s*(?:from|import) \.?(\w[\w.]*)")
_QUOTED = re.compile(r"""(["']).*?\1""")
# As `**/*.pt` does, which is meant for a folder that only the script knows.
_STARTS_WITH_A_WILDCARD = re.compile(r"[./]*[*?[$]|/[^/]*[*?[$]")
_MAY_NAME_DATA = (".py", ".sh", ".yaml", ".yml", ".json", ".toml", ".gin", ".jsonnet", ".cfg", ".ini", ".conf")
_MOST_READ, _MOST_READ_BYTES = 50, 100_000
_NOT_DATA = {".git", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "node_modules"}


class Named(NamedTuple):
    places: dict[str, bool]
    """By absolute path or glob on this machine: whether it is named as a place for outputs. It need not exist."""
    unseen: list[str]
    """Data that cannot be looked at from here."""


def _pieces(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield each part of the settings that could be a path, paired with what precedes it, such as its flag."""
    for key, value in plan.settings.items():
        if not (found := _KEY.fullmatch(key)):
            continue
        before = found["key"] or found["name"]
        if found["table"] == "env" and (is_runtime_variable(before) or _SEARCH_PATH.fullmatch(before)):
            continue
        for word in map(as_text, value if isinstance(value, list) else [value]):
            if found["key"] in ("shell", "prelude"):
                word = re.sub(r"(?m)(^|\s)#.*|\\\n|\b(PYTHON|LD_LIBRARY_)?PATH=\S+", " ", word)
            # A name may have spaces or commas in it, so the whole word is tried too.
            flag, _, whole = word.partition("=") if word.startswith("-") else (before, "", word)
            for name in (whole, *re.findall(r"""["']([^"'\n]+)["']""", word)):
                yield from () if _PIECE.fullmatch(name) else [(flag, name)]
            for match in _PIECE.finditer(word):
                yield match[0] if found["key"] == "shared" else before, match[0]
                is_flag = _FLAG.fullmatch(match[0]) or word.startswith("=", match.end())
                before = match[0] if is_flag else found["name"] or ""


def _variables(plan: Plan) -> dict[str, str]:
    """Return the variables that a script could build a path from."""
    known = dict(os.environ)
    for key, value in plan.settings.items():
        if (found := _KEY.fullmatch(key)) and found["table"]:
            known["CR_" + found["name"].upper() if found["table"] == "params" else found["name"]] = as_text(value)
    for script in (f"{stage.prelude}\n{stage.shell}" for stage in plan.stages):
        _add_assigned(script, known)
    return known


def _add_assigned(script: str, known: dict[str, str]) -> None:
    for name, value in re.findall(r"""\b([A-Za-z_]\w*)=["']?([^\s"';]+)""", script):
        default = re.fullmatch(r"\$\{(\w+):-(.*)\}", value)
        known[name] = _expanded(known.get(default[1]) or default[2] if default else value, known)
    known |= dict.fromkeys(re.findall(r"\b(?:for|read(?: -r)?) (\w+)", script), "*")


def _expanded(text: str, known: dict[str, str]) -> str:
    return os.path.expanduser(_VARIABLE.sub(lambda found: known.get(found[1], found[0]), text))


def _is_ours_to_fill(text: str) -> bool:
    """Say whether it starts with a placeholder or a variable that is known only once the run has started."""
    return bool(re.match(r"\$\{?([a-z]|CR_|SLURM_|\w*TMP)", text))


def _pieces_in(path: str, known: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield what a script or its file of settings may name as data, each paired with its key."""
    with suppress(OSError), open(path, errors="replace") as file:
        for line in file.read(_MOST_READ_BYTES).splitlines():
            line = re.sub(r"(^|\s)#.*", "", line)
            if path.endswith(".sh"):
                _add_assigned(line, known)
            elif module := _IMPORT.match(line):
                yield from (("", f"{top}/{module[1].replace('.', '/')}.py") for top in (".", os.path.dirname(path)))
            pieces = _QUOTED.finditer(line) if path.endswith(".py") else _PIECE.finditer(line)
            for found in islice(pieces, 100):
                piece = found[0].strip("\"'[]")
                key = " ".join(re.findall(r"[\w>]+", line[max(found.start() - 80, 0) : found.start()])[-2:])
                is_path = "/" in piece or "." in piece[1:] or _FOR_INPUTS.search(key)
                is_output = _FOR_OUTPUTS.search(key) or ">" in key or "cache" in piece
                if is_path and not (is_output or _STARTS_WITH_A_WILDCARD.match(_expanded(piece, known))):
                    yield key, piece


def _settings_in(place: str) -> list[str]:
    """List the files of settings at a place: the file itself, or those of a folder such as Hydra's `conf`."""
    if os.path.isfile(place):
        return [place] if place.endswith(_MAY_NAME_DATA) else []
    if not re.fullmatch(r"(?i)conf(igs?)?|cfgs?", os.path.basename(place)):
        return []
    return list(islice(_matches(f"{place}/**/*.y*ml"), _MOST_READ))


def absolute_words(plan: Plan) -> set[tuple[str, str, bool]]:
    """Return each absolute host path that the settings name, with its flag and whether that is for outputs."""
    known, views = _variables(plan), [view_of(plan.config, stage) for stage in plan.stages]
    words = ((before, _expanded(piece, known)) for before, piece in _pieces(plan))
    return {
        (path, before, bool(_FOR_OUTPUTS.search(before)))
        for before, text in words
        if re.fullmatch(r"/[^$*?\n\0]{1,1024}", text)
        for path in (view.outside(text) for view in views)
        if path and not _SYSTEM.fullmatch(path)
    }


def named_in_settings(plan: Plan) -> set[str]:
    return set(_places(plan, _pieces(plan), _variables(plan)).places)


def named_data(plan: Plan) -> Named:
    """Find the places that the settings name, and those that the scripts and config files among them name."""
    known, read = _variables(plan), set[str]()
    named = found = _places(plan, _pieces(plan), known)
    while True:
        files = {path for place, is_output in found.places.items() if not is_output for path in _settings_in(place)}
        if not (files := set(sorted(files - read)[: _MOST_READ - len(read)])):
            return named
        read.update(files)
        pieces = dict.fromkeys(piece for path in sorted(files) for piece in _pieces_in(path, known))
        found = _places(plan, pieces, known)
        # Most words of a file are no paths.
        found = found._replace(places={place: False for place in found.places if any(_matches(place))})
        remote = [what for what in found.unseen if re.match(r"(?!http)\w+://\w", what)]
        named = Named(found.places | named.places, list(dict.fromkeys(named.unseen + remote)))


def _places(plan: Plan, pieces: Iterable[tuple[str, str]], known: dict[str, str]) -> Named:
    config, named = plan.config, Named({}, [])
    views, folders = [view_of(config, stage) for stage in plan.stages], [""]
    own = {plan.file, config.env_file, config.run_root, os.path.expanduser("~")}
    for before, piece in pieces:
        text, is_output = _expanded(piece, known).removeprefix("file://"), bool(_FOR_OUTPUTS.search(before))
        if "\n" in text or "\0" in text or not text.strip("*?/[] ") or text.startswith("-") or len(text) > 1024:
            continue
        if before in ("cd", "pushd"):
            folders.append(os.path.join(folders[-1], text))
        elif _REMOTE.match(text) or (re.match(r"\$\{?\w+\}?/", text) and not _is_ours_to_fill(text)):
            named.unseen.extend([] if is_output else [re.sub(r"(?<=://)[^/]*@|\?.*", "", text)])
        elif not text.startswith("$") and "://" not in text:
            text = re.sub(r"\$(\{\w+\}|\w*)", "*", text)
            paths = (view.outside(os.path.join(folder, text)) for view in views for folder in folders)
            for path in {path for path in paths if path and path not in own and not _SYSTEM.fullmatch(path)}:
                if is_within(config.workspace, path):
                    continue
                named.places[path] = named.places.get(path, True) and is_output
                is_there = os.path.exists(path) or any(_matches(path))
                if plan.is_remote and text.startswith(("/", "../")) and not (is_there or is_output):
                    named.unseen.append(f"{text}, which is not on this machine")
    return named._replace(unseen=list(dict.fromkeys(named.unseen)))


def names_data(plan: Plan) -> bool:
    places, unseen = named_data(plan)
    return bool(unseen) or any(not is_code(path) for place in places for path in _matches(place))


def _matches(place: str) -> Iterator[str]:
    if os.path.lexists(place):
        yield place
    elif glob.has_magic(place):
        # The folders that exist are no pattern, whatever is in their names.
        folder = os.path.dirname(place)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        found = glob.iglob(os.path.relpath(place, folder), root_dir=folder, recursive=True)
        yield from (os.path.join(folder, name) for name in found)
    elif os.path.exists(place + ".idx"):  # Megatron names a pair of files by what their names start with
        yield from (place + ".idx", place + ".bin")


def covers(place: str, path: str) -> bool:
    pattern = place.replace("**/", "")
    return is_within(path, place) or fnmatchcase(path, pattern) or fnmatchcase(path, pattern + "/*")


def walk(place: str, run_root: str) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield the files and folders at a place, through links, but not runs or environments. None means unreadable."""
    waiting, entered = deque([_matches(place)]), set()
    while waiting:
        for path in waiting.popleft():
            try:
                found = os.stat(path)
            except OSError as error:
                yield from () if isinstance(error, FileNotFoundError) else [(path, None)]
                continue
            if stat.S_ISREG(found.st_mode):
                yield path, found
            elif stat.S_ISDIR(found.st_mode) and (found.st_dev, found.st_ino) not in entered:
                entered.add((found.st_dev, found.st_ino))
                is_run = path != place and os.path.isdir(f"{path}/.containerrun")
                if not (is_run or path == run_root or is_environment(path)):
                    yield path, found if os.access(path, os.R_OK | os.X_OK) else None
                    waiting.append(_entries(path))


def _entries(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries if entry.name not in _NOT_DATA)
