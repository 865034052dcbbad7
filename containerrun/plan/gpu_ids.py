"""The form of CUDA_VISIBLE_DEVICES that a stage's program needs, and what would overwrite it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from containerrun.config.schema import Stage
from containerrun.trainers.base import Command

_PYTORCH_TRAINERS = ("hf", "lightning", "nanogpt", "nanochat")
# A program, module or flag of that name; not a folder, a file or an environment that is named after one.
_IN_WORDS = re.compile(
    r"(?im)(?:^|[\s/=;&|(]|--(?:use[-_])?)(?:deepspeed|vllm)(?=$|[\s=]|\.(?:launcher|entry)|_stage_)"
)
_IN_PYTHON = re.compile(r"(?m)^\s*(?:import|from)\s+(?:deepspeed|vllm)\b")
_OVERWRITES = re.compile(
    r"(?:^|[\s/])deepspeed(?:\s+-\S+(?:\s+[^-\s]\S*)?)*?\s+(--num_gpus|--num_nodes|--include|--exclude|-i|-e)\b"
)


def _shell_text(command: Command) -> str:
    is_python = re.search(r"(?m)^(#!.*python|import |from )", command.source)
    text = "\n".join([" ".join(command.words), command.shell, "" if is_python else command.source])
    return re.sub(r"(?m)(^|\s)#.*|\bpip3? install\b[^;&\n]*", "", text.replace("\\\n", " "))


def _accelerate_config(stage: Stage, workspace: str) -> str:
    with suppress(OSError):  # it may be in the image
        if named := re.search(r"--config[-_]file[ =](\S+)", " ".join(stage.launcher_args)):
            return Path(os.path.join(workspace, named[1])).read_text(errors="replace")
    return ""


def needs_indexes(stage: Stage, command: Command) -> bool:
    """DeepSpeed and vLLM call int() on each entry, and a PyTorch trainer may start either."""
    return bool(
        stage.trainer in _PYTORCH_TRAINERS
        or _IN_WORDS.search(f"{' '.join(stage.launcher_args)}\n{_shell_text(command)}")
        or _IN_PYTHON.search(command.source)
        or re.search(r"distributed_type:\W*DEEPSPEED", _accelerate_config(stage, command.workspace))
    )


def overwrite_warnings(stage: Stage, command: Command) -> Iterator[str]:
    if not stage.gpus:
        return
    if found := _OVERWRITES.search(_shell_text(command)):
        yield (
            f"command: with {found[1]}, deepspeed ignores CUDA_VISIBLE_DEVICES, and may take cards that the run has "
            "not claimed. Remove it: deepspeed then starts one rank on each of the run's cards."
        )
    if stage.launcher == "accelerate" and re.search(r"--gpu[-_]ids[ =](?!all\b)", " ".join(stage.launcher_args)):
        yield "launcher_args: --gpu_ids is ignored, as it would move the ranks off the run's cards. Set `gpus` instead."
