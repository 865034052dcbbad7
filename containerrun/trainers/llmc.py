"""llm.c's train_gpt2cu: its checkpoints, and what it needs of a build."""

import os
import re
from glob import escape
from shlex import quote

from containerrun.errors import Error
from containerrun.launchers.llmc import flags_of
from containerrun.trainers import llmc_checks
from containerrun.trainers.base import Checkpoint, Inputs, Setup, Trainer
from containerrun.trainers.files import File, inside

_CHECKPOINT_FILE = re.compile(r"(?:skipped\.)?(?:DONE|model|state)_(\d{8})(?:_\d{5})?(?:\.bin)?")


class Llmc(Trainer):
    name = "llmc"
    finds_checkpoints = True
    stall_timeout = 900.0

    def check(self, argv: list[str], inputs: Inputs) -> None:
        llmc_checks.check(argv, inputs)

    def build_problem(self, log: str, world_size: int) -> str | None:
        if world_size > 1 and re.search(r"NCCL is not found|Multi-GPU \(NCCL\) is manually disabled", log):
            return (
                f"the build has no NCCL, so all {world_size} ranks would train as rank 0 and overwrite each other. "
                "Install libnccl2 and libnccl-dev (the Makefile asks dpkg), or use an nvidia/cuda devel image"
            )
        return None

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        return flags_of(argv).get("-o")

    def candidates(self, setup: Setup) -> list[File]:
        return list(inside(setup.files, setup.folder, f"model_{'[0-9]' * 8}.bin").values()) if setup.folder else []

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        folder, name = os.path.split(file.path)
        if not (named := _CHECKPOINT_FILE.fullmatch(name)):
            return super().inspect(file, setup)
        step = named[1]
        files = inside(setup.files, folder, f"*_{step}*")
        done, model = files.get(f"DONE_{step}"), files.get(f"model_{step}.bin")
        states = [state for rank in range(setup.world_size) if (state := files.get(f"state_{step}_{rank:05}.bin"))]
        # One that was passed over may since have been half written again.
        if not done and model and (skipped := files.get(f"skipped.DONE_{step}")):
            done = skipped if all(part.modified <= skipped.modified for part in (model, *states)) else None
        if not (done and model and len(states) == setup.world_size and all(part.size for part in (model, *states))):
            return None
        paths = tuple(part.path for part in (model, *states, done))
        return Checkpoint(model.path, int(step), model.modified, paths, proven=True)

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        named, world_size = _CHECKPOINT_FILE.fullmatch(os.path.basename(path)), setup.world_size
        folder = os.path.dirname(path) if named else path
        whole = filter(None, (self.inspect(file, setup) for file in self.candidates(setup._replace(folder=folder))))
        found = sorted(checkpoint for checkpoint in whole if not named or checkpoint.step == int(named[1]))
        if not found:
            raise Error(
                f"{path} is not a complete llm.c checkpoint for {world_size} ranks. Name a model_*.bin or its folder, "
                "with its DONE file and a state file for each rank. To start from weights alone, use -e."
            )
        if setup.files.glob(f"{escape(folder)}/state_{found[-1].step:08}_{world_size:05}.bin"):
            raise Error(f"{path} was written by more than {world_size} ranks, and llm.c resumes only with as many.")
        return found[-1]

    def selection_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        if not (folder := setup.folder):
            return ""
        # `-y 1` takes the highest DONE file in -o, so later ones are renamed and the chosen one is brought there.
        done = f"DONE_{checkpoint.step:08}"
        lines = [f"set -e; mkdir -p {quote(folder)}; cd {quote(folder)}"]
        lines.append(f'for f in DONE_*; do if [ -e "$f" ] && [ "${{f#DONE_}}" -gt {checkpoint.step} ]; then')
        lines.append('mv "$f" "skipped.$f"; fi; done')
        if os.path.dirname(checkpoint.path) != folder:
            # Copies, not links: the trainer rewrites and deletes its checkpoints in place.
            source = quote(os.path.dirname(checkpoint.path))
            lines += [f"[ {source} -ef . ] || cp -p {quote(file)} ." for file in checkpoint.files[:-1]]
        lines.append(f"rm -f skipped.{done}; [ -e {done} ] || : >{done}")
        return "\n".join(lines)
