"""Finds and judges the checkpoints of Lightning, under either of its names, and reads its bar."""

import glob
import re
from contextlib import suppress

from containerrun.errors import Error
from containerrun.logs.lines import Reading
from containerrun.trainers.base import Assumed, Checkpoint, Command, Inputs, Setup, Trainer
from containerrun.trainers.files import File, inside
from containerrun.trainers.hooked import GIVING_CHECKPOINT, HookedReader, hook_files, saved_files
from containerrun.trainers.python_scripts import (
    all_words,
    count_option,
    folder_option,
    imports,
    option,
    trains_repeatedly,
    words_of,
    written_folder,
)
from containerrun.trainers.wholeness import is_whole, read_pickle, top_level_int

_PACKAGES = "lightning|pytorch_lightning"
_BAR = re.compile(r"Epoch (\d{1,9}): +\d+%\|[^|]*\| *(\d{1,12})/(\d{1,12}) \[")
_FOLDER_KEYS = (r"(.*\.)?dirpath", r"(.*\.)?default_root_dir", r"(.*\.)?(save|output|log)_dir|hydra\.run\.dir")
# Below a dirpath, a default_root_dir with no logger, lightning_logs, and a default_root_dir.
_PLACES = ("*.ckpt", "checkpoints/*.ckpt", "*/checkpoints/*.ckpt", "*/*/checkpoints/*.ckpt")


def _count(words: list[str], name: str) -> int | None:
    return count_option(words, rf"(.*\.)?{name}")


class LightningReader(HookedReader):
    def read_own(self, line: str) -> Reading | None:
        """Reads Lightning's tqdm bar, which counts batches within an epoch."""
        if not (bar := _BAR.match(line)):
            return None
        epoch, batch, batches = map(int, bar.groups())
        group, epochs = _count(self.words, "accumulate_grad_batches") or 1, _count(self.words, "max_epochs")
        per_epoch = -(-batches // group)
        step = epoch * per_epoch + (per_epoch if batch == batches else batch // group)
        total = min(filter(None, (epochs and epochs * per_epoch, _count(self.words, "max_steps"))), default=None)
        losses = super().read_own(line) or Reading()
        return Reading(step, total, losses.loss, losses.val_loss) if batch else None


def _resume_args(command: Command, words: list[str]) -> list[str]:
    """Returns the words that give the script a checkpoint, or none if it is not known to take one."""
    source = command.source
    if command.shell and "$@" not in command.shell:
        return []
    if "fit" in words:
        return ["--ckpt_path", "${checkpoint}"]
    is_real = imports(source, _PACKAGES) or "trainer.fit(" in source
    if imports(source, "hydra") or (not source and any(re.match(r"\+*[\w./]+=", word) for word in words)):
        # Unquoted, the = in epoch=1-step=40.ckpt is a syntax error.
        is_read = not is_real or re.search(r"""(cfg|config)(\.|\.get\(["']|\[["'])ckpt_path""", source)
        return ["++ckpt_path='${checkpoint}'"] if is_read else []
    if flag := re.search(r"""["'](--(?:ckpt[-_]path|resume[-_]from[-_]checkpoint))["']""", source):
        return [flag[1], "${checkpoint}"]
    return [] if is_real else ["--ckpt_path", "${checkpoint}"]


class Lightning(Trainer):
    name = "lightning"
    finds_checkpoints = True
    picks_free_names = True
    line_reader = LightningReader

    def recognises(self, command: Command) -> bool:
        uses_trainer = imports(command.source, _PACKAGES) and re.search(r"Trainer\b|LightningCLI", command.source)
        return bool(uses_trainer) or any(word.startswith("--trainer.") for word in words_of(command))

    def assume(self, command: Command) -> Assumed:
        words, source = words_of(command), command.source
        # Slurm's tasks are nodes here. This name is Lightning's own way to be told not to count them as ranks.
        env, args, notes = {"SLURM_JOB_NAME": "interactive"}, [], []
        shape = {"num_nodes": command.nodes if command.launcher != "once" else 1}
        if command.ranks_per_node > 1 and command.launcher not in ("per-node", "once"):  # else it starts its own
            shape["devices"] = command.ranks_per_node
        for name, count in shape.items():
            if (given := _count(words, name)) and given != count:
                fix = 'Make them agree, or set launcher = "per-node"' if name == "devices" else "Make them agree"
                notes.append(f"the command has {name} {given}, but the run's launcher gives it {count}. {fix}")
            elif count > 1 and "fit" not in words:
                env[f"PL_TRAINER_{name.upper()}"] = str(count)  # a default, for a Trainer that is not told
            elif count > 1 and not command.shell and option(words, rf"trainer\.{name}") is None:
                args += [f"--trainer.{name}", str(count)]
        resume = [] if "CR_CHECKPOINT" in source else _resume_args(command, words)
        if not resume and "CR_CHECKPOINT" not in source:
            if trains_repeatedly(source, "fit"):
                notes.append("the script fits more than once, so it must read $CR_CHECKPOINT to resume")
                return Assumed(args=args, env=env, notes=notes, resumes=False)
            env |= GIVING_CHECKPOINT
            notes.append("when resuming, the first Trainer.fit() gets the checkpoint")
        folder = written_folder(source, r"dirpath *=|ModelCheckpoint\(") or written_folder(
            source, "default_root_dir *="
        )
        return Assumed(
            args=args, resume_args=resume, env=env, checkpoint_folder=folder or "lightning_logs", notes=notes
        )

    def python_files(self) -> dict[str, str]:
        return hook_files("lightning", "rich")

    def check(self, argv: list[str], inputs: Inputs) -> None:
        words = all_words(argv)
        for name, value in (("enable_checkpointing", "false"), ("barebones", "true"), ("save_weights_only", "true")):
            if (option(words, rf"(.*\.)?{name}") or "").lower() == value:
                inputs.findings.warn(f"command: with {name} {value} there is no checkpoint that a retry can take.")

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        return next(filter(None, (folder_option(argv, key) for key in _FOLDER_KEYS)), None)

    def candidates(self, setup: Setup) -> list[File]:
        saved = saved_files(setup)
        if not setup.folder or (saved is not None and not self.checkpoint_folder(setup.argv)):
            return saved or []  # every run in the workspace shares lightning_logs
        found = [file for place in _PLACES for file in inside(setup.files, setup.folder, place).values()]
        return list({file.path: file for file in (*found, *(saved or ()))}.values())

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        if file.is_folder:
            return self._sharded(file, setup)
        if (whole := is_whole(file, setup.files)) is False or file.size < len(b"PK\3\4"):
            return None
        step = None
        with suppress(OSError), setup.files.open(file.path) as stream:
            step = top_level_int(stream, "global_step")
        return Checkpoint(file.path, step, file.modified, (file.path,), bool(whole))

    def _sharded(self, folder: File, setup: Setup) -> Checkpoint | None:
        """Inspects a checkpoint that is a folder. FSDP writes meta.pt last, and DeepSpeed `latest`."""
        files = inside(setup.files, folder.path)
        last = files.get("meta.pt") or files.get("latest")
        found = last and not last.is_folder and is_whole(folder, setup.files) is not False and self.inspect(last, setup)
        return found._replace(path=folder.path, files=(folder.path,), proven=False) if found else None

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        if not (files := setup.files.glob(glob.escape(path))):  # it may be on the hosts alone
            return super().given_checkpoint(path, setup)
        if not (found := self.inspect(files[0], setup)):
            raise Error(f"--from-checkpoint: {path} is not a whole Lightning checkpoint. Give a complete .ckpt file.")
        if reason := self.refusal(found, setup):
            raise Error(f"--from-checkpoint: {path}: {reason}. Load it in the script, with load_from_checkpoint.")
        return found

    def refusal(self, checkpoint: Checkpoint, setup: Setup) -> str | None:
        with suppress(OSError), setup.files.open(checkpoint.path) as stream:
            pickle = read_pickle(stream)
            if b"pytorch-lightning_version" in pickle and b"optimizer_states" not in pickle:
                return "it holds only weights, and Lightning needs the optimizer's state to go on"
        return None
