"""Knows nanochat. Only its base_train can resume; chat_sft and chat_rl save, but always start again."""

import json
import os
import re
from glob import escape
from shlex import quote

from containerrun.errors import Error
from containerrun.logs.lines import LineReader, Reading
from containerrun.text import counted
from containerrun.trainers.base import Assumed, Checkpoint, Command, Inputs, Setup, Trainer
from containerrun.trainers.files import File, inside
from containerrun.trainers.python_scripts import as_template, count_option, option, script_words, shell_notes
from containerrun.trainers.wholeness import is_whole

_FOLDERS = {"base_train": "base_checkpoints", "chat_sft": "chatsft_checkpoints", "chat_rl": "chatrl_checkpoints"}
_SCRIPT = re.compile(rf"(?:^|[./])({'|'.join(_FOLDERS)})(?:\.py)?$")
_FILE = re.compile(r"(?:model|meta|optim)_(\d{6,15})(?:_rank\d+)?\.(?:pt|json)")
_BASE_DIR = "NANOCHAT_BASE_DIR"
_SAVES, _USUAL_SAVE_EVERY = 5, 1000  # it never removes a checkpoint, and each takes gigabytes
_LARGEST_META = 1 << 20
_LINE = re.compile(r"\b[Ss]tep (\d{1,15})(?:/(\d{1,15}))?(?: \((\d{1,3}\.\d+)%\))? \| ")
_FIELD = re.compile(r"\| ([\w /]{1,30}): (-?(?:\d[\d,]{0,20}(?:\.\d+)?(?:e[-+]\d+)?|nan|inf))")
_METRICS = {"mfu": "mfu", "bf16_mfu": "mfu", "CORE metric": "core", "ChatCORE": "chatcore", "Average reward": "reward"}


def _script(words: list[str]) -> str | None:
    return next((found[1] for found in map(_SCRIPT.search, words) if found), None)


def _has_meta(file: File, setup: Setup) -> bool:
    try:
        with setup.files.open(file.path) as stream:
            return isinstance(json.loads(stream.read(min(file.size, _LARGEST_META))), dict)
    except (OSError, ValueError, RecursionError):
        return False


def _parts(folder: str, step: int, setup: Setup) -> list[File]:
    """Returns a step's model, optimizer states and metadata, if all are whole. chat_rl saves no optimizer."""
    ranks = 0 if _script(setup.argv) == "chat_rl" else setup.world_size
    names = [f"model_{step:06}.pt", *(f"optim_{step:06}_rank{rank}.pt" for rank in range(ranks))]
    files = inside(setup.files, folder, f"*_{step:06}[._]*")
    archives, meta = [files[name] for name in names if name in files], files.get(f"meta_{step:06}.json")
    if meta and len(archives) == len(names) and _has_meta(meta, setup):
        return [*archives, meta] if all(is_whole(file, setup.files) for file in archives) else []
    return []


def _is_one_save(parts: list[File], setup: Setup) -> bool:
    """Whether the files are of one save. An interrupted save leaves its files among an earlier run's."""
    model, *states, _ = parts
    if states and states[0].modified < model.modified:
        return False
    # The other ranks do not wait for rank 0, but cannot have saved before the previous checkpoint.
    models = inside(setup.files, os.path.dirname(model.path), "model_*.pt").values() if states[1:] else ()
    earlier = [other.modified for other in models if other.path < model.path and other.modified < model.modified]
    return all(state.modified >= max(earlier, default=0) for state in states)


def _checkpoint(parts: list[File], step: int) -> Checkpoint:
    return Checkpoint(parts[0].path, step, parts[0].modified, tuple(part.path for part in parts), proven=True)


def _whole_in(folder: str, setup: Setup) -> dict[int, list[File]]:
    steps = {int(named[1]) for named in map(_FILE.fullmatch, inside(setup.files, folder, "model_*")) if named}
    return {step: parts for step in steps if (parts := _parts(folder, step, setup))}


class NanochatLines(LineReader):
    def may_match(self, text: str) -> bool:
        return "tep " in text

    def read(self, line: str) -> Reading | None:
        if not (found := _LINE.search(line)):
            return None
        fields = {name: float(text.replace(",", "")) for name, text in _FIELD.findall(line)}
        metrics = {ours: fields[name] for name, ours in _METRICS.items() if name in fields} or None
        loss, bits = fields.get("loss", fields.get("Training loss")), fields.get("Validation bpb")
        if loss is None and bits is None and not found[2]:
            return Reading(metrics=metrics) if metrics else None
        step, total = int(found[1]), int(found[2] or 0)
        if not total and (percent := float(found[3] or 0)) >= 1:  # chat_sft knows only its share of the data
            total = max(step, round(100 * step / percent))
        rate = fields.get("tok/sec", 0)
        return Reading(step, total or None, loss, bits, int(rate) if 0 < rate < 1e18 else None, metrics)


class Nanochat(Trainer):
    name = "nanochat"
    finds_checkpoints = True
    another_folder = "give nanochat another --model-tag"
    check_names = ("batch",)
    line_reader = NanochatLines

    def recognises(self, command: Command) -> bool:
        return bool(_script(script_words(command, _SCRIPT))) and "nanochat" in command.source

    def assume(self, command: Command) -> Assumed:
        words = script_words(command, _SCRIPT)
        if not (script := _script(words)):
            return Assumed(resumes=False)  # such as the tokenizer, in a stage that inherits `trainer`
        env, notes, args = {}, [], []
        if not (base := command.env.get(_BASE_DIR)):
            if base := os.environ.get(_BASE_DIR):
                env[_BASE_DIR] = as_template(base)
            else:
                base = os.path.expanduser("~/.cache/nanochat")
                notes.append(f"Where the ranks have another home, as in a container, set env.{_BASE_DIR}.")
        tag = option(words, "model_tag")
        if script != "base_train":
            notes.append(f"{script} cannot resume, so a retry starts it again.")
            folder = as_template(os.path.join(base, _FOLDERS[script], tag or ""))
            return Assumed(env=env, checkpoint_folder=folder, notes=notes, resumes=False)
        folder = os.path.join(base, _FOLDERS[script], tag or f"d{option(words, 'depth') or 20}")
        if option(words, "save_every") is None:
            steps = count_option(words, "num_iterations")
            args.append(f"--save-every={-(-steps // _SAVES) if steps else _USUAL_SAVE_EVERY}")
            notes.append("nanochat keeps every checkpoint. With --save-every=-1 it saves only at the end.")
        return Assumed(
            args=args,
            resume_args=["--resume-from-step=${checkpoint_step}"],
            env=env,
            checkpoint_folder=as_template(folder),
            notes=notes + shell_notes(command),
        )

    def check(self, argv: list[str], inputs: Inputs) -> None:
        script, ranks = _script(argv), inputs.world_size
        if script and ranks > 1 and option(argv, "device_type") in ("cpu", "mps"):
            inputs.findings.warn(f"command: without GPUs nanochat's {ranks} ranks would each train alone. Use one.")
        if script != "base_train":
            return
        total = count_option(argv, "total_batch_size")
        rows, length = count_option(argv, "device_batch_size"), count_option(argv, "max_seq_len")
        if total and rows and length and total % (micro := rows * length * ranks):
            inputs.refuse(
                "batch",
                f"command: --total-batch-size {total} is not a multiple of --device-batch-size {rows} x --max-seq-len "
                f"{length} x {counted(ranks, 'rank')} = {micro}. Give one, such as {-(-total // micro) * micro}.",
            )

    def candidates(self, setup: Setup) -> list[File]:
        # Without a tag, the later scripts name their folder after the model that they happen to load.
        pattern = "*/model_*.pt" if os.path.basename(setup.folder or "") in _FOLDERS.values() else "model_*.pt"
        return list(inside(setup.files, setup.folder, pattern).values()) if setup.folder else []

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        folder, name = os.path.split(file.path)
        if not (named := _FILE.fullmatch(name)):
            return None
        parts = _parts(folder, int(named[1]), setup)
        return _checkpoint(parts, int(named[1])) if parts and _is_one_save(parts, setup) else None

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        named = _FILE.fullmatch(os.path.basename(path))
        folder, ranks = os.path.dirname(path) if named else path, counted(setup.world_size, "rank")
        whole = _whole_in(folder, setup)
        if (step := int(named[1]) if named else max(whole, default=-1)) not in whole:
            raise Error(
                f"{path} is not a whole nanochat checkpoint for {ranks}. Name a model_*.pt or its folder, with its "
                "meta file and an optim file for each rank."
            )
        model = whole[step][0]
        if setup.files.glob(f"{escape(folder)}/optim_{step:06}_rank{setup.world_size}.pt"):
            raise Error(f"{path} was written by more than {ranks}, and nanochat resumes only with as many.")
        if (total := count_option(setup.argv, "num_iterations")) and total <= step:
            raise Error(
                f"{model.path} is of step {step}, and --num-iterations={total} counts from step 0. "
                "To train further, add `-- --num-iterations=N` with a larger N."
            )
        for other_step, (other, *_) in _whole_in(setup.folder, setup).items() if setup.folder else ():
            if other_step > step or (other_step == step and other[1:] != model[1:]):
                raise Error(f"the run could overwrite {other.path}. Give it a new folder with `-- --model-tag=NAME`.")
        return _checkpoint(whole[step], step)

    def selection_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        folder, source = setup.folder, os.path.dirname(checkpoint.path)
        if not folder or folder == source or _script(setup.argv) in ("chat_sft", "chat_rl"):
            return ""
        # It is told only a step, which it looks for in its own folder. The new times show that they are one save.
        states = (os.path.basename(path) for path in checkpoint.files[1:-1])
        return f"""set -e; mkdir -p {quote(folder)}; cd {quote(folder)}
            if [ {quote(source)} -ef . ]; then exit; fi
            cp -p {" ".join(map(quote, checkpoint.files))} .
            touch {" ".join(map(quote, states))}"""
