"""Finds and selects the checkpoints of llm.c's train_gpt2cu, and checks its build."""

import os
import re
from contextlib import suppress
from glob import escape
from shlex import quote

from containerrun.errors import Error
from containerrun.trainers.base import Assumed, Checkpoint, Command, Inputs, Setup, Trainer
from containerrun.trainers.files import File, Files, inside
from containerrun.trainers.llmc import checks, unequal
from containerrun.trainers.llmc import resume as llmc_resume
from containerrun.trainers.llmc.flags import Flags, named_program
from containerrun.trainers.llmc.lines import LlmcLines

_CHECKPOINT_FILE = re.compile(r"(?:skipped\.)?(?:DONE|model|state)_(\d{8})(?:_\d{5})?(?:\.bin)?")
_SCRIPT_RUNS_IT = re.compile(r"(?m)^[^#\n]*[/\s]train_gpt2cu[\"']?\s+(?:\\\s+)?-[a-z]{1,2}\s")
_SCRIPT_SAVES_TO = re.compile(r"""\s-o\s+"?\$\{?CR_RUN_DIR\}?"?((?:/[\w.-]+)*)/?"?(?:\s|$)""")


class Llmc(Trainer):
    name = "llmc"
    finds_checkpoints = True
    stall_timeout = 900.0
    check_names = checks.NAMES
    line_reader = LlmcLines

    def __init__(self) -> None:
        self._sound_sizes: set[tuple[str, int, frozenset[int]]] = set()

    def recognises(self, command: Command) -> bool:
        program = named_program(command.words)
        if program is not None and "-e" in command.words[program:]:  # `make train_gpt2cu` is no training
            return True
        return program == 0 or bool(_SCRIPT_RUNS_IT.search(f"{command.shell}\n{command.source}"))

    def assume(self, command: Command) -> Assumed:
        if command.launcher == "llmc":  # it adds -y itself
            return Assumed()
        assumed = Assumed(resume_args=["-y", "1"])
        if "-o" in Flags(command.words).given:
            return assumed
        if saves := _SCRIPT_SAVES_TO.search(f"{command.shell}\n{command.source}"):
            return Assumed(resume_args=assumed.resume_args, checkpoint_folder="${run_dir}" + saves[1])
        note = 'No -o can be seen, so no checkpoint will be found. Give -o ${run_dir}, or in a script -o "$CR_RUN_DIR".'
        return Assumed(resume_args=assumed.resume_args, notes=[note])

    def check(self, argv: list[str], inputs: Inputs) -> None:
        checks.check(argv, inputs)

    def least_shard_tokens(self, argv: list[str]) -> int:
        return micro_batch + 1 if (micro_batch := Flags(argv).micro_batch()) else 0

    def needs_master_ipv4(self, argv: list[str]) -> bool:
        return Flags(argv).given.get("-pi") == "tcp"

    def build_problem(self, log: str, world_size: int) -> str | None:
        if world_size > 1 and re.search(r"NCCL is not found|Multi-GPU \(NCCL\) is manually disabled", log):
            return (
                f"the build has no NCCL, so all {world_size} ranks would train as rank 0 and overwrite each other. "
                "Install libnccl2 and libnccl-dev (the Makefile asks dpkg), or use an nvidia/cuda devel image"
            )
        return None

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        return Flags(argv).given.get("-o")

    def candidates(self, setup: Setup) -> list[File]:
        return list(inside(setup.files, setup.folder, f"model_{'[0-9]' * 8}.bin").values()) if setup.folder else []

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        folder, name = os.path.split(file.path)
        if not (named := _CHECKPOINT_FILE.fullmatch(name)):
            return super().inspect(file, setup)
        if (step := named[1]) == unequal.COPY_NUMBER:
            return None
        files = inside(setup.files, folder, f"*_{step}*")
        done, model = files.get(f"DONE_{step}"), files.get(f"model_{step}.bin")
        ranks = _ranks(setup) or sum(name.startswith("state_") for name in files) or 1
        states = [state for rank in range(ranks) if (state := files.get(f"state_{step}_{rank:05}.bin"))]
        # One that was passed over may since have been half written again.
        if not done and model and (skipped := files.get(f"skipped.DONE_{step}")):
            done = skipped if all(part.modified <= skipped.modified for part in (model, *states)) else None
        if not (done and model and len(states) == ranks and all(part.size for part in (model, *states))):
            return None
        if self._is_torn(model, states, setup.files):
            return None
        paths = tuple(part.path for part in (model, *states, done))
        return Checkpoint(model.path, int(step), model.modified, paths, proven=True)

    def _is_torn(self, model: File, states: list[File], files: Files) -> bool:
        # A folder's checkpoints have few different sizes, so few are ever read.
        sizes = (os.path.dirname(model.path), model.size, frozenset(state.size for state in states))
        with suppress(OSError):  # what cannot be read is tried
            if sizes not in self._sound_sizes and llmc_resume.is_torn(model, states, files):
                return True
            self._sound_sizes.add(sizes)
        return False

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        named, ranks = _CHECKPOINT_FILE.fullmatch(os.path.basename(path)), _ranks(setup)
        folder = os.path.dirname(path) if named else path
        whole = filter(None, (self.inspect(file, setup) for file in self.candidates(setup._replace(folder=folder))))
        found = sorted(
            (checkpoint for checkpoint in whole if not named or checkpoint.step == int(named[1])), reverse=True
        )
        if not found:
            raise Error(
                f"{path} is not a complete llm.c checkpoint{f' for {ranks} ranks' if ranks else ''}. Name a "
                "model_*.bin or its folder, with its DONE file and a state file for each rank. "
                "To start from weights alone, use -e."
            )
        if ranks and setup.files.glob(f"{escape(folder)}/state_{found[0].step:08}_{ranks:05}.bin"):
            raise Error(f"{path} was written by more than {ranks} ranks, and llm.c resumes only with as many.")
        chosen = next((checkpoint for checkpoint in found if not self.refusal(checkpoint, setup)), found[0])
        flags = Flags(setup.argv)
        steps = flags.steps(sum(llmc_resume.train_shards(flags, setup).values()), len(chosen.files) - 2)
        if steps is not None and (chosen.step or 0) >= steps and "steps" not in setup.skip_checks:
            raise Error(
                f"{chosen.path} is at step {chosen.step} and the run ends at step {steps}, so llm.c would train "
                'nothing. Raise -x, or start from its weights with -e. To let this through: skip_checks = ["steps"]'
            )
        return chosen

    def refusal(self, checkpoint: Checkpoint, setup: Setup) -> str | None:
        if checkpoint.step is None or not _CHECKPOINT_FILE.fullmatch(os.path.basename(checkpoint.path)):
            return None
        with suppress(OSError):  # what cannot be read is tried
            for check, reason in llmc_resume.refusals(checkpoint, setup):
                if check not in setup.skip_checks:
                    return reason + ' To try it anyway: skip_checks = ["resume"]' * (check == "resume")
        return None

    def selection_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        if not (folder := setup.folder):
            return ""
        # `-y 1` takes the highest DONE file in -o, so later ones are renamed and the chosen one is brought there.
        done = f"DONE_{checkpoint.step:08}"
        lines = [f"set -e; mkdir -p {quote(folder)}; cd {quote(folder)}"]
        lines.append(f'for f in DONE_????????; do if [ -e "$f" ] && [ "${{f#DONE_}}" -gt {checkpoint.step} ]; then')
        lines.append('mv "$f" "skipped.$f"; fi; done')
        if os.path.dirname(checkpoint.path) != folder:
            # Copies, not links: the trainer rewrites and deletes its checkpoints in place.
            source = quote(os.path.dirname(checkpoint.path))
            lines += [f"[ {source} -ef . ] || cp -p {quote(file)} ." for file in checkpoint.files[:-1]]
        lines.append(f"rm -f skipped.{done}; [ -e {done} ] || : >{done}")
        resumes, shards = _unequal_resumes(checkpoint, setup), llmc_resume.train_shards(Flags(setup.argv), setup)
        lines += unequal.preparing_lines(resumes, list(shards), checkpoint.step or 0, checkpoint.modified)
        return "\n".join(lines)

    def selection_words(self, checkpoint: Checkpoint, setup: Setup) -> dict[int, list[str]]:
        resumes, folder = _unequal_resumes(checkpoint, setup), self.checkpoint_folder(setup.argv) or ""
        return {rank: unequal.pattern_words(resume, folder) for rank, resume in enumerate(resumes)}

    def after_checkpoint_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        copies = inside(setup.files, setup.folder, f"DONE_{unequal.COPY_NUMBER}.*") if setup.folder else {}
        is_past_them = any(int(name.split(".")[1]) < (checkpoint.step or 0) for name in copies)
        return f"cd {quote(setup.folder or '')} && {unequal.REMOVE_COPIES}" if is_past_them else ""


def _unequal_resumes(checkpoint: Checkpoint, setup: Setup) -> list[unequal.RankResume]:
    with suppress(OSError):  # what cannot be read is tried as it is
        return llmc_resume.unequal_resumes(checkpoint, setup) if setup.folder else []
    return []


def _ranks(setup: Setup) -> int | None:
    """Returns the number of ranks, or None where mpirun starts them and only the files can tell."""
    flags = Flags(setup.argv)
    return flags.number("-pn") or (setup.world_size if setup.world_size > 1 and not flags.uses_mpi else None)
