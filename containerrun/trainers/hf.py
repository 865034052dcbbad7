"""Finds and judges the checkpoints of the Hugging Face Trainer, and reads its bar."""

import glob
import json
import os
import re
from functools import cached_property

from containerrun.errors import Error
from containerrun.logs.lines import Reading
from containerrun.trainers.base import Assumed, Checkpoint, Command, Setup, Trainer
from containerrun.trainers.files import File, inside
from containerrun.trainers.hooked import HookedReader, saved_files
from containerrun.trainers.python_scripts import (
    count_option,
    folder_option,
    imports,
    option,
    words_of,
    written_folder,
)
from containerrun.trainers.wholeness import any_is_torn

_STATE = "trainer_state.json"
_PARSER = re.compile(r"\b(?:HfArgumentParser|TrlParser)\b")
# Every other bar but an evaluation's has a description: "Loading weights", "Map", "Writing model shards".
_BAR = re.compile(r" *\d+%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[")
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*|global_step\d+")
_TAIL_BYTES = 4096


class HuggingFaceReader(HookedReader):
    _total: int | None = None
    """The training bar's. It is the first to be drawn, and the one that is drawn again after a loss."""

    def read_own(self, line: str) -> Reading | None:
        if "{'loss'" in line or "{'eval_loss'" in line:
            self._total = None if "{'loss'" in line else self._total
            return super().read_own(line[line.index("{'") :])
        if not (bar := _BAR.match(line)):
            return None
        self._total = self._given_total or self._total or int(bar[2])
        return Reading(int(bar[1]), self._total) if int(bar[2]) == self._total else None

    @cached_property
    def _given_total(self) -> int | None:
        return count_option(self.words, "max_steps")


def _step(state: File, setup: Setup) -> int | None:
    """Returns the step in a trainer_state.json, or None if the file is incomplete."""
    try:
        with setup.files.open(state.path) as stream:
            head = stream.read(_TAIL_BYTES)
            # It holds the whole log, so it may be large. Its keys are sorted, and only its last brace has no indent.
            if state.size > _TAIL_BYTES and (match := re.search(rb'\n  "global_step": (\d{1,15}),', head)):
                stream.seek(state.size - 8)
                return int(match[1]) if stream.read().rstrip().endswith(b"\n}") else None
            step = json.loads(head + stream.read())["global_step"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return step if type(step) is int else None


class HuggingFace(Trainer):
    name = "hf"
    finds_checkpoints = True
    resume_flag = "--resume_from_checkpoint"
    line_reader = HuggingFaceReader

    def recognises(self, command: Command) -> bool:
        words = words_of(command)
        uses_trainer = imports(command.source, "transformers|trl") and re.search(r"Trainer\b", command.source)
        is_lightning = imports(command.source, "lightning|pytorch_lightning")
        is_trl = re.search(r"(?:^|[ /])trl (?:sft|dpo|grpo|kto|rloo|reward) ", " ".join(words))
        return bool((uses_trainer and not is_lightning) or is_trl or option(words, "per_device_train_batch_size"))

    def assume(self, command: Command) -> Assumed:
        words, source = words_of(command), command.source
        folder = written_folder(source, r"output_dir *=|TrainingArguments\(")
        # The examples read a settings file only if it is their one word, and a shell need not pass words on.
        is_settings_file = len(words) > 1 and words[-2].endswith(".py") and words[-1].endswith((".json", ".yaml"))
        takes_words = not is_settings_file and ("$@" in command.shell or not command.shell)
        is_placed = option(words, "output_dir|config") is not None or re.search(r"output_dir *[:=]", source)
        own_folder = f"${{run_dir}}/output/{command.stage}".rstrip("/")
        args = ["--output_dir", own_folder] if takes_words and _PARSER.search(source) and not is_placed else []
        # The examples of transformers 4 refuse a folder with anything in it, such as an earlier attempt's logs.
        is_own = args or (option(words, "output_dir") or "").startswith("${run_dir}")
        if is_own and takes_words and "training_args.overwrite_output_dir" in source:
            args += ["--overwrite_output_dir", "true"]
        # Before the first attempt nothing shows whether the hook reaches a program that wraps the trainer.
        is_wrapped = option(words, "output_dir") and not imports(source, "transformers|trl")
        needs_flag = command.from_checkpoint and takes_words and is_wrapped and "CR_CHECKPOINT" not in source
        resume = [self.resume_flag, "${checkpoint}"] if needs_flag else []
        return Assumed(args=args, resume_args=resume, checkpoint_folder=folder)

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        return folder_option(argv, "output_dir")

    def candidates(self, setup: Setup) -> list[File]:
        saved = saved_files(setup)
        # A folder that is written in the script is every run's, so there the hook's list counts.
        own = setup.folder if saved is None or self.checkpoint_folder(setup.argv) else None
        folders = {os.path.dirname(state.path) for state in saved or ()}
        above = {os.path.dirname(folder) for folder in folders} | ({own} if own else set())
        return [
            file
            for folder in sorted(above)
            for name, file in inside(setup.files, folder, "checkpoint-*").items()
            if re.fullmatch(r"checkpoint-\d+", name) and (folder == own or file.path in folders)
        ]

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        return self._read(file.path, setup, setup.world_size) if file.is_folder else super().inspect(file, setup)

    def _read(self, folder: str, setup: Setup, world_size: int) -> Checkpoint | None:
        files = inside(setup.files, folder)
        if _STATE not in files or (step := _step(files[_STATE], setup)) is None:
            return None
        # Rank 0 writes the state last of its own files, but does not wait for the other ranks' random states.
        ranks = {name for name in files if re.fullmatch(r"rng_state_\d+\.pth", name)}
        if ranks and not ranks >= {f"rng_state_{rank}.pth" for rank in range(max(2, world_size))}:
            return None
        tensors = (file for name, file in files.items() if name.endswith((".pt", ".pth", ".bin", ".safetensors")))
        if any_is_torn(tensors, setup.files):
            return None
        has_weights = any(map(_WEIGHTS.fullmatch, files))
        return Checkpoint(folder, step, files[_STATE].modified, (folder,), proven=has_weights)

    def has_whole_state(self, checkpoint: Checkpoint, setup: Setup) -> bool:
        names = inside(setup.files, checkpoint.path)
        return _STATE in names and any(name.startswith(("optimizer", "global_step", "rank0-of")) for name in names)

    def refusal(self, checkpoint: Checkpoint, setup: Setup) -> str | None:
        """Passes over one of `save_only_model`, if one that was saved on request has all that training needs."""
        if self.has_whole_state(checkpoint, setup):
            return None
        others = inside(setup.files, os.path.dirname(checkpoint.path), "checkpoint-*").values()
        found = filter(None, (self._read(other.path, setup, setup.world_size) for other in others))
        return "it lacks the optimizer's state" if any(self.has_whole_state(each, setup) for each in found) else None

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        if not setup.files.glob(glob.escape(path)):  # it may be on the hosts alone
            return super().given_checkpoint(path, setup)
        if found := self._read(path, setup, 1):  # it may be of a run with fewer ranks
            return found
        within = (self._read(file.path, setup, 1) for file in inside(setup.files, path, "checkpoint-*").values())
        if newest := max(filter(None, within), key=lambda checkpoint: checkpoint.step or 0, default=None):
            return newest
        raise Error(
            f"--from-checkpoint: {path} is not a whole Hugging Face checkpoint. Give a checkpoint-N folder with "
            f"{_STATE} and every rank's files. To start from weights alone, give them to the script as its model."
        )
