"""llm.c's train_gpt2cu: its rank flags and its checkpoints."""

import os
import re
from glob import escape
from shlex import quote

from containerrun.errors import Error
from containerrun.launchers.base import Checkpoint, Glob, Inputs, Launcher, Topology
from containerrun.trainers import llmc_checks
from containerrun.trainers.llmc_checks import flags_of

_CHECKPOINT_FILE = re.compile(r"(?:skipped\.)?(?:DONE|model|state)_(\d{8})(?:_\d{5})?(?:\.bin)?")


class Llmc(Launcher):
    finds_checkpoints = True
    stall_timeout = 900.0

    def rank_argv(self, words: list[str], launcher_args: list[str], topology: Topology, rank: str) -> list[str]:
        given = flags_of(words)
        method = given.get("-pi", "fs" if topology.sync_dir else "tcp")
        ours = {"-y": "1" if topology.resuming else "0", "-pi": method}
        if method == "fs":
            ours["-pf"] = topology.sync_dir
        elif method == "tcp":
            ours["-ps"] = topology.master_addr
        ours |= {"-pn": str(topology.world_size), "-pg": str(topology.ranks_per_node), "-pr": rank}
        if topology.resuming and given.get("-y") != "1":
            given.pop("-y", None)  # the last repeat wins, and `-y 0` would silently start afresh
        return words + [word for flag, value in ours.items() if flag not in given for word in (flag, value)]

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

    def checkpoints(self, folder: str, world_size: int, glob: Glob) -> list[Checkpoint]:
        files = {os.path.basename(file.path): file for file in glob(f"{escape(folder)}/*_[0-9]*")}
        found = []
        for step in sorted({match[1] for name in files if (match := _CHECKPOINT_FILE.fullmatch(name))}):
            done = files.get(f"DONE_{step}")
            model = files.get(f"model_{step}.bin")
            states = [file for rank in range(world_size) if (file := files.get(f"state_{step}_{rank:05}.bin"))]
            # One that was passed over may since have been half written again.
            if not done and model and (skipped := files.get(f"skipped.DONE_{step}")):
                done = skipped if all(file.modified <= skipped.modified for file in (model, *states)) else None
            if done and model and model.size and len(states) == world_size and all(file.size for file in states):
                paths = tuple(file.path for file in (model, *states))
                found.append(Checkpoint(model.path, int(step), model.modified, (*paths, done.path)))
        return found

    def foreign_checkpoint(self, path: str, world_size: int, glob: Glob) -> Checkpoint:
        named = _CHECKPOINT_FILE.fullmatch(os.path.basename(path))
        folder = os.path.dirname(path) if named else path
        found = [one for one in self.checkpoints(folder, world_size, glob) if not named or one.step == int(named[1])]
        if not found:
            raise Error(
                f"{path} is not a complete llm.c checkpoint for {world_size} ranks. Name a model_*.bin or its folder, "
                "with its DONE file and a state file for each rank. To start from weights alone, use -e."
            )
        if glob(f"{escape(folder)}/state_{found[-1].step:08}_{world_size:05}.bin"):
            raise Error(f"{path} was written by more than {world_size} ranks, and llm.c resumes only with as many.")
        return found[-1]

    def selection_script(self, folder: str, checkpoint: Checkpoint) -> str:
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
