"""Finds and judges the checkpoints of Lightning, under either of its names, and reads its bar."""

import glob
import re
from contextlib import suppress

from containerrun.errors import Error
from containerrun.logs.lines import Reading
from containerrun.trainers.base import Assumed, Checkpoint, Command, Setup, Trainer
from containerrun.trainers.files import File, inside
from containerrun.trainers.hooked import HookedReader, saved_files
from containerrun.trainers.python_scripts import (
    count_option,
    folder_option,
    imports,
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


class Lightning(Trainer):
    name = "lightning"
    finds_checkpoints = True
    picks_free_names = True
    resume_flag = "--ckpt_path"
    line_reader = LightningReader

    def recognises(self, command: Command) -> bool:
        uses_trainer = imports(command.source, _PACKAGES) and re.search(r"Trainer\b|LightningCLI", command.source)
        return bool(uses_trainer) or any(word.startswith("--trainer.") for word in words_of(command))

    def assume(self, command: Command) -> Assumed:
        words, source, notes = words_of(command), command.source, []
        shape = {"num_nodes": command.nodes if command.launcher != "once" else 1}
        if command.ranks_per_node > 1 and command.launcher not in ("per-node", "once"):  # else it starts its own
            shape["devices"] = command.ranks_per_node
        for name, count in shape.items():
            if (given := _count(words, name)) and given != count:
                fix = 'Make them agree, or set launcher = "per-node"' if name == "devices" else "Make them agree"
                notes.append(f"the command has {name} {given}, but the run's launcher gives it {count}. {fix}")
        root = written_folder(source, "default_root_dir *=") or "lightning_logs"
        return Assumed(checkpoint_folder=written_folder(source, r"dirpath *=|ModelCheckpoint\(") or root, notes=notes)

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

    def has_whole_state(self, checkpoint: Checkpoint, setup: Setup) -> bool:
        with suppress(OSError), setup.files.open(checkpoint.path) as stream:
            pickle = read_pickle(stream)
            # The pickle may be too large to read.
            return b"optimizer_states" in pickle if pickle else checkpoint.path.endswith(".ckpt")
        return not inside(setup.files, checkpoint.path).keys().isdisjoint(("meta.pt", "latest"))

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
