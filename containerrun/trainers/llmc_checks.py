"""The ways in which train_gpt2cu fails late or silently, read from the final argv."""

import os
import re

from containerrun.config.placeholders import Late
from containerrun.launchers.llmc import flag_words, flags_of
from containerrun.text import counted, some
from containerrun.trainers.base import Inputs
from containerrun.trainers.token_files import GPT2, HEADER_BYTES, MODEL_MAGIC, Shard, first_three

_INTEGERS = ("-b", "-t", "-d", "-x", "-v", "-m", "-s", "-n", "-nk", "-nm", "-u", "-y", "-g", "-pn", "-pr", "-pg")
_DEFAULTS = {"-b": 4, "-t": 1024, "-d": -1, "-x": -1, "-v": 20, "-u": 0, "-n": 0}
_MODEL_VERSIONS = {3: "FP32", 5: "BF16"}
_LARGEST_SHARD = 2**31 - 1


def check(argv: list[str], inputs: Inputs) -> None:
    words = flag_words(argv)
    for flag, value in zip(words[::2], [*words[1::2], None], strict=False):
        if not re.fullmatch(r"-[a-z]{1,2}", flag) or value is None or re.fullmatch(r"-[a-z]{1,2}", value):
            inputs.findings.add(f"command: llm.c takes only `-x VALUE` pairs, and {flag!r} does not start one.")
            return
    flags = flags_of(argv)
    numbers = _integers(flags, inputs)
    _check_ranks(flags, numbers, inputs)
    _check_paths(flags, numbers, inputs)
    _check_model(flags, numbers, inputs)
    if numbers.get("-v") == 0:
        inputs.findings.add("command: -v 0 makes llm.c divide by zero. Give at least 1, as in ${max(1, ...)}.")
    micro_batch = 0
    if {"-b", "-t", "-pn"} <= numbers.keys():
        micro_batch = numbers["-b"] * numbers["-t"] * numbers["-pn"]
        if numbers.get("-d", -1) != -1 and (numbers["-d"] < micro_batch or numbers["-d"] % micro_batch):
            below = max(1, numbers["-d"] // micro_batch) * micro_batch
            inputs.findings.add(
                f"command: -d {numbers['-d']} is not a multiple of -b {numbers['-b']} x -t {numbers['-t']} x "
                f"{counted(numbers['-pn'], 'rank')} = {micro_batch}. "
                f"Set total_batch_size to {below} or {below + micro_batch}, or change -b."
            )
    train = _checked_shards(flags, "-i", micro_batch, inputs)
    _checked_shards(flags, "-j", micro_batch, inputs)
    _check_steps(numbers, train, micro_batch, inputs)


def _integers(flags: dict[str, str], inputs: Inputs) -> dict[str, int]:
    """The integer flags whose values are known and sound."""
    numbers = {flag: value for flag, value in _DEFAULTS.items() if flag not in flags}
    for flag in _INTEGERS:
        if flag not in flags or isinstance(value := flags[flag], Late):
            continue
        least = 1 if flag in ("-b", "-t", "-pn", "-pg") else -1 if flag in ("-d", "-x", "-m") else 0
        if not re.fullmatch(r"-?\d{1,18}", value):
            misread = re.match(r"-?\d*", value)
            read = misread[0] if misread and misread[0].strip("-") else "0"
            inputs.findings.add(f"command: llm.c would read {flag} {value!r} as {read}. Write a plain whole number.")
        elif not least <= int(value) < 2**31:
            inputs.findings.add(f"command: {flag} {value} is out of range. Give {least} to {2**31 - 1}.")
        else:
            numbers[flag] = int(value)
    return numbers


def _check_ranks(flags: dict[str, str], numbers: dict[str, int], inputs: Inputs) -> None:
    if 0 < inputs.gpus_per_node < numbers.get("-pg", 0):
        inputs.findings.add(
            f"ranks_per_node: {numbers['-pg']} ranks on {counted(inputs.gpus_per_node, 'GPU')}, but llm.c needs a GPU "
            "for each rank. Lower ranks_per_node, or add to gpus."
        )
    if flags["-pi"] not in ("fs", "tcp"):
        inputs.findings.add(f"command: -pi {flags['-pi']} cannot work without mpirun. Remove it, and we add -pi fs.")
    for wrong, right in (("-pm", "-pi"), ("-pp", "-pf")):
        if wrong in flags:
            inputs.findings.add(f"command: {wrong} is in llm.c's usage text, but the flag is {right}. Remove it.")


def _check_paths(flags: dict[str, str], numbers: dict[str, int], inputs: Inputs) -> None:
    for flag, most in (("-pf", 255), ("-o", 399)):
        if (length := inputs.length_when_filled(flags.get(flag, ""))) > most:
            inputs.findings.add(
                f"run_root: the path for {flag} would be {length} bytes long, and llm.c takes at most {most}. "
                "Choose a shorter one."
            )
    if flags.get("-pf") and not isinstance(flags["-pf"], Late):
        inputs.findings.warn("command: ranks may read a stale NCCL id from your own -pf. Remove it to get a fresh one.")
    if "-o" in flags and not isinstance(flags["-o"], Late):
        inputs.host_path(flags["-o"], "command: -o")
    if "-o" not in flags and numbers.get("-n"):
        inputs.findings.warn("command: without -o, llm.c writes no checkpoints. Add -o ${run_dir}.")
    if flags.get("-h") == "1":
        path = inputs.host_path("dev/data/hellaswag/hellaswag_val.bin", "command: -h")
        if path and not os.path.exists(path):
            inputs.findings.warn(f"command: -h 1, but {path} is missing, so llm.c will skip HellaSwag.")


def _check_model(flags: dict[str, str], numbers: dict[str, int], inputs: Inputs) -> None:
    model = flags.get("-e")
    if model is None or isinstance(model, Late) or not inputs.files_are_ready:
        return
    if not model.endswith(".bin"):
        if not re.fullmatch(r"(gpt2:)?d\d+|gpt3:c\d+", model):
            inputs.findings.add(f"command: -e {model!r} is neither a .bin file nor a descriptor such as d12.")
        elif numbers.get("-t", 0) > (longest := 2048 if model.startswith("gpt3") else 1024):
            inputs.findings.add(
                f"command: -t {numbers['-t']} is over {model}'s sequence length. Give at most {longest}."
            )
        return
    if not (path := inputs.host_path(model, "command: -e")):
        return
    try:
        with open(path, "rb") as file:
            header = file.read(HEADER_BYTES)
    except OSError as error:
        inputs.findings.add(f"command: -e: cannot read the model {path}: {error.strerror}. Put it there, or change -e.")
        return
    magic, version, longest = first_three(header.ljust(12, b"\0"))
    if magic != MODEL_MAGIC or version not in _MODEL_VERSIONS or len(header) < HEADER_BYTES:
        inputs.findings.add(f"command: -e: {path} is not an llm.c GPT-2 model (bad magic or version). Export it again.")
        return
    if numbers.get("-t", 0) > longest:
        inputs.findings.add(
            f"command: -t {numbers['-t']} is over the sequence length of {path}. Give at most {longest}."
        )
    built, stored = _precision(inputs.build_words), _MODEL_VERSIONS[version]
    if built and built != stored:
        inputs.findings.add(
            f"command: -e: {path} has precision {stored}, but the build's is {built}. "
            f"Build with PRECISION={stored}, or use a {built} model."
        )


def _precision(build_words: list[str] | None) -> str | None:
    """What the build's PRECISION is, where that can be told."""
    if not build_words:
        return None
    if named := re.findall(r"\bPRECISION=[\"']?(FP32|FP16|BF16)\b", " ".join(build_words)):
        return str(named[-1])
    return "BF16" if "make" in build_words and "train_gpt2cu" in build_words else None


def _checked_shards(flags: dict[str, str], flag: str, micro_batch: int, inputs: Inputs) -> list[Shard]:
    if flag not in flags:
        return []
    what = f"command: {flag}"
    if not isinstance(flags[flag], Late) and re.search(r"\*\*|\{.*,.*\}|^~", flags[flag]):
        inputs.findings.add(f"{what} {flags[flag]}: llm.c's glob knows no **, {{a,b}} or ~. Use * and plain folders.")
    shards = inputs.shards(flags[flag], what)
    least = micro_batch + 1
    if wrong := [f"{shard.path} ({shard.kind})" for shard in shards if shard.kind != GPT2]:
        inputs.findings.add(f"{what}: {some(wrong)}: train_gpt2cu reads only llm.c GPT-2 shards. Tokenize them for it.")
    if short := [f"{shard.path} ({shard.tokens:,} tokens)" for shard in shards if shard.tokens < least]:
        inputs.findings.add(
            f"{what}: {some(short)}: too short, as each shard needs ranks x -b x -t + 1 = {least:,} tokens. "
            "Merge or remove it, or lower -b."
        )
    if large := [shard.path for shard in shards if shard.size > _LARGEST_SHARD]:
        inputs.findings.add(f"{what}: {some(large)}: over 2 GiB, which llm.c fails on in mid-run. Split it.")
    return shards


def _check_steps(numbers: dict[str, int], train: list[Shard], micro_batch: int, inputs: Inputs) -> None:
    steps = numbers.get("-x")
    if steps == -1:
        batch = micro_batch if numbers.get("-d") == -1 else numbers.get("-d")
        steps = sum(shard.tokens for shard in train) // batch if train and batch else None
    if steps == 0:
        inputs.findings.add("command: the run has zero steps (-x). Add data, or lower total_batch_size.")
    elif steps and numbers.get("-u", 0) > steps:
        inputs.findings.warn(
            f"command: the warm-up (-u {numbers['-u']}) is longer than the run ({counted(steps, 'step')}), "
            "so the learning rate never reaches its peak."
        )
