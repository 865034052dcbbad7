"""Knows nanoGPT's train.py. It writes its one checkpoint in place, so we keep a copy beside it.

The copy is put back after a kill in mid-save. `--from-checkpoint` trains on a copy too, in the new run's directory.
nanoGPT saves only every `eval_interval` steps, and not at its end.
"""

import ast
import operator
import os
import re
import shlex
from collections.abc import Callable
from glob import escape
from shlex import quote
from typing import Any

from containerrun.config.scripts import read_script
from containerrun.errors import Error
from containerrun.logs.lines import LineReader, Reading
from containerrun.text import suggestion
from containerrun.trainers.base import Assumed, Checkpoint, Command, Inputs, Setup, Trainer
from containerrun.trainers.files import File, inside
from containerrun.trainers.python_scripts import as_template, script_words, shell_notes
from containerrun.trainers.wholeness import top_level_int

_UNREADABLE = (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError)
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def split_at_script(words: list[str]) -> tuple[str, list[str]]:
    """Returns the first Python file that the words name, and its arguments."""
    at = next((at for at, word in enumerate(words) if word.endswith(".py")), None)
    return ("", words) if at is None else (words[at], words[at + 1 :])


def last_given(words: list[str], key: str) -> str | None:
    """Returns the value of the last `--key=value`, unless a config file follows and may set the key again."""
    for word in reversed(words):
        if word.startswith(f"--{key}="):
            return word.partition("=")[2]
        if "=" not in word:
            break
    return None


def _sets_any_name(statement: ast.stmt) -> bool:
    return any(
        (isinstance(node, ast.alias) and node.name == "*")
        or (isinstance(node, ast.Name) and node.id in ("exec", "globals", "locals", "vars"))
        for node in ast.walk(statement)
    )


def _written(text: str, expected: object) -> str:
    """Spells a value so that it has the type of `expected`."""
    if isinstance(expected, bool):
        return "False" if text.lower() in ("0", "false", "no", "off") else "True"
    try:
        return repr(text) if isinstance(expected, str) else repr(type(expected)(float(text)))  # type: ignore[call-arg]
    except _UNREADABLE:
        return repr(expected)


class Settings:
    def __init__(self, workspace: str, words: list[str]) -> None:
        self._workspace = workspace
        self.values: dict[str, Any] = {}
        """None for one that only running the code would tell."""
        self.problems: list[str] = []
        """The arguments at which the stock configurator would stop."""
        script, arguments = split_at_script(words)
        defaults, found, _ = read_script(os.path.join(workspace, script)).partition("\nconfig_keys = ")
        self.is_stock = bool(found)
        """Whether the script was read, and takes its settings as nanoGPT's does."""
        self._knows_all_keys = self.is_stock
        self._read(defaults if found else "")
        for word in arguments:
            self._take(word)

    def number(self, key: str) -> int | None:
        return value if type(value := self.values.get(key)) is int else None

    def text(self, key: str) -> str | None:
        return value if isinstance(value := self.values.get(key), str) else None

    def _forget(self) -> None:
        self.values, self._knows_all_keys = dict.fromkeys(self.values), False

    def _value(self, node: ast.expr) -> Any:
        try:
            if isinstance(node, ast.Name):
                return self.values.get(node.id)
            if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
                sides = self._value(node.left), self._value(node.right)
                are_numbers = all(isinstance(side, int | float) and abs(side) < 1e18 for side in sides)
                return _ARITHMETIC[type(node.op)](*sides) if are_numbers else None
            return ast.literal_eval(node)
        except _UNREADABLE:
            return None

    def _read(self, source: str) -> None:
        try:
            statements = ast.parse(source).body
        except _UNREADABLE:
            self._forget()
            return
        for statement in statements:
            if _sets_any_name(statement):
                self._forget()
            plain = statement.targets if isinstance(statement, ast.Assign) else []
            value = self._value(statement.value) if isinstance(statement, ast.Assign) else None
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self.values[node.id] = value if node in plain else None
                elif isinstance(node, ast.alias):
                    self.values[node.asname or node.name] = None

    def _take(self, word: str) -> None:
        flag, equals, text = word.partition("=")
        if not equals and not word.startswith("--"):
            if source := read_script(os.path.join(self._workspace, word)):
                self._read(source)
            else:
                self._forget()
            return
        if not (equals and flag.startswith("--")) or ("=" in text and "${" not in text):
            self.problems.append(f"nanoGPT takes only config files and --key=value, with one =, and not {word!r}.")
            return
        key, expected = flag[2:], self.values.get(flag[2:])
        if key not in self.values and self._knows_all_keys:
            self.problems.append(f"nanoGPT has no setting {key!r}. {suggestion(key, self.values, 'Remove it.')}")
        try:
            value = ast.literal_eval(text)
        except _UNREADABLE:
            value = text
        if expected is not None and type(value) is not type(expected) and "${" not in text:
            self.problems.append(
                f"nanoGPT needs {key} to be of type {type(expected).__name__}, and would read {word} as "
                f"{type(value).__name__}. Write {shlex.quote(f'{flag}={_written(text, expected)}')}."
            )
        self.values[key] = value


_SAVED = "ckpt.pt"
_COPY = "backup_ckpt.pt"  # it sorts first, so of two that are alike, ckpt.pt counts as the newer
_SCRIPT = re.compile(r"train\w*\.py$")
_FLOAT = r"-?(?:\d+\.\d+|nan|inf)"
_TRAINED = re.compile(rf"\biter (\d{{1,15}}): loss ({_FLOAT})(?:.*\bmfu (\d+\.\d+)%)?")
_VALIDATED = re.compile(rf"\bstep (\d{{1,15}}): train loss {_FLOAT}, val loss ({_FLOAT})")
# A zip archive ends with a record of 22 bytes that starts with these four.
_IS_WHOLE = """is_whole() { [ "$(tail -c 22 "$1" | od -An -N4 -tx1 | tr -d ' ')" = 504b0506 ]; }"""


def _max_iters(words: list[str]) -> int | None:
    text = (last_given(words, "max_iters") or "").replace("_", "")
    return int(text) if re.fullmatch(r"[0-9]{1,15}", text) else None


class NanoGptLines(LineReader):
    def __init__(self, words: list[str]) -> None:
        super().__init__(words)
        self._total = _max_iters(words) or None

    def may_match(self, text: str) -> bool:
        return "loss" in text

    def read(self, line: str) -> Reading | None:
        if found := _TRAINED.search(line):
            metrics = {"mfu": float(found[3])} if found[3] else None
            return Reading(int(found[1]), self._total, float(found[2]), metrics=metrics)
        if found := _VALIDATED.search(line):
            return Reading(int(found[1]), self._total, val_loss=float(found[2]))
        return None


def _why_not_out_dir(out_dir: str | None, command: Command) -> str:
    if not out_dir or "$" in out_dir.replace("${run_dir}", ""):
        return "out_dir cannot be told without running the code"
    if command.from_checkpoint and "${run_dir}" not in out_dir:
        return f"a run from another's checkpoint must not overwrite {out_dir}/{_SAVED}"
    return ""


class NanoGpt(Trainer):
    name = "nanogpt"
    finds_checkpoints = True
    check_names = ("arguments", "ranks")
    line_reader = NanoGptLines

    def recognises(self, command: Command) -> bool:
        return all(mark in command.source for mark in ("configurator.py", "init_from", "ckpt.pt", "val loss", "iter {"))

    def assume(self, command: Command) -> Assumed:
        words = script_words(command, _SCRIPT)
        settings = Settings(command.workspace, words)
        if "max_iters" not in settings.values and not any(map(_SCRIPT.search, words)):
            return Assumed(resumes=False)  # such as prepare.py or sample.py, in a stage that inherits `trainer`
        args, notes, env = [], shell_notes(command), {}
        out_dir = settings.text("out_dir") or ""
        if why := _why_not_out_dir(out_dir, command):
            out_dir = "${run_dir}"
            args.append(f"--out_dir={out_dir}")
            notes.append(f"It saves in the run's directory, as {why}.")
        if (total := settings.number("max_iters")) is None:
            notes.append("To see the total and the time left, give --max_iters=N after any config file.")
        elif _max_iters(command.words) != total:
            args.append(f"--max_iters={total}")  # the progress lines have no total, so they take it from here
        if settings.values.get("always_save_checkpoint") is False:
            notes.append("always_save_checkpoint is False, so a retry goes back to the best validation loss.")
        if command.nodes * command.ranks_per_node == 1:
            # Any RANK but -1 starts NCCL. A value that depends on the rank is set after torchrun has set its own.
            env["RANK"] = "${rank - 1}"
        return Assumed(
            args=args, resume_args=["--init_from=resume"], env=env, checkpoint_folder=as_template(out_dir), notes=notes
        )

    def check(self, argv: list[str], inputs: Inputs) -> None:
        workspace = inputs.host_path(".", "workspace") or ""
        settings, warn = Settings(workspace, argv), inputs.findings.warn
        if not settings.is_stock or "max_iters" not in settings.values:
            return
        for problem in settings.problems:
            inputs.refuse("arguments", f"command: {problem}")
        ranks, accumulation = inputs.world_size, settings.number("gradient_accumulation_steps")
        if accumulation and accumulation % ranks:
            inputs.refuse(
                "ranks",
                f"command: nanoGPT shares gradient_accumulation_steps = {accumulation} among {ranks} ranks. "
                f"Give a multiple, such as --gradient_accumulation_steps={-(-accumulation // ranks) * ranks}.",
            )
        if ranks > 1 and settings.text("device") in ("cpu", "mps"):
            inputs.refuse(
                "ranks", "command: with several ranks, nanoGPT ignores `device` and needs GPUs. Use one rank."
            )
        if settings.values.get("eval_only"):
            return
        total, interval = settings.number("max_iters"), settings.number("eval_interval")
        if total and interval and total % interval:
            warn(
                f"command: nanoGPT saves only every eval_interval = {interval} steps, so the last {total % interval} "
                f"of max_iters = {total} will not be saved. Make one a multiple of the other."
            )

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        return last_given(argv, "out_dir")

    def candidates(self, setup: Setup) -> list[File]:
        files = inside(setup.files, setup.folder, f"*{_SAVED}") if setup.folder else {}
        return [files[name] for name in (_COPY, _SAVED) if name in files]

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        if file.is_folder or not (found := super().inspect(file, setup)):
            return None
        try:
            with setup.files.open(file.path) as stream:
                step = top_level_int(stream, "iter_num")
        except OSError:
            return None
        # With no step, it was being written again as we read it, or is not one that nanoGPT could resume from.
        return None if step is None else found._replace(step=step)

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        files = [*setup.files.glob(escape(path)), *reversed(self.candidates(setup._replace(folder=path)))]
        if not (found := next(filter(None, (self.inspect(file, setup) for file in files)), None)):
            raise Error(f"{path} is not a whole nanoGPT checkpoint. Name a {_SAVED}, a {_COPY} or their folder.")
        for there in filter(None, (self.inspect(file, setup) for file in reversed(self.candidates(setup)))):
            if there.modified != found.modified or os.path.realpath(there.path) == os.path.realpath(found.path):
                raise Error(f"the run would overwrite {there.path}. Give it another --out_dir, or none after `--`.")
        if (total := _max_iters(setup.argv)) is not None and total <= (found.step or 0):
            raise Error(
                f"{found.path} is of step {found.step}, and max_iters = {total} counts from step 0. "
                "To train further, add `-- --max_iters=N` with a larger N."
            )
        return found

    def after_checkpoint_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        folder, name = os.path.split(checkpoint.path)
        if name != _SAVED:
            return ""
        # The next save may begin at any moment, so the copy counts only if it is whole and still equals the file.
        return f"""set -e; cd {quote(folder)}; {_IS_WHOLE}
            trap 'rm -f {_COPY}.part' EXIT
            if cmp -s {_SAVED} {_COPY}; then exit; fi
            cp -p {_SAVED} {_COPY}.part
            if is_whole {_COPY}.part && cmp -s {_SAVED} {_COPY}.part; then mv -f {_COPY}.part {_COPY}; fi"""

    def selection_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        if not setup.folder:
            return ""
        # It saves again as soon as it has resumed, so the copy must be there first.
        return f"""set -e; mkdir -p {quote(setup.folder)}; cd {quote(setup.folder)}; {_IS_WHOLE}
            chosen={quote(checkpoint.path)}; part=ckpt.$$.part; trap 'rm -f "$part"' EXIT
            if [ -e {_SAVED} ] && ! cmp -s "$chosen" {_SAVED} && is_whole {_SAVED}; then
                mv -f {_SAVED} "$(mktemp {_SAVED}.replaced-XXXXXX)"
            fi
            for name in {_COPY} {_SAVED}; do
                cmp -s "$chosen" $name || {{ cp -p "$chosen" "$part"; mv -f "$part" $name; }}
            done"""
