"""Checks train_gpt2cu's flags and input files before it starts, for whatever would make it fail late or silently."""

import os
import re
import struct
from array import array
from contextlib import suppress

from containerrun.config.placeholders import Late
from containerrun.text import counted, some
from containerrun.trainers.base import Inputs
from containerrun.trainers.files import LocalFiles
from containerrun.trainers.llmc.files import read_model
from containerrun.trainers.llmc.flags import Flags, flag_words, is_shell, unpaired
from containerrun.trainers.token_files import GPT2, HEADER_BYTES, Shard

NAMES = (
    *("flags", "values", "ranks", "batch", "sequence", "steps", "paths"),
    *("model", "precision", "shards", "vocabulary", "sampling", "unequal-shards", "resume"),
)
# Each with its least value.
_INTEGERS = dict.fromkeys(("-v", "-s", "-n", "-nk", "-nm", "-u", "-y", "-g", "-pr"), 0)
_INTEGERS |= dict.fromkeys(("-b", "-t", "-pn", "-pg"), 1) | dict.fromkeys(("-d", "-x", "-m"), -1)
_INTEGERS |= dict.fromkeys(("-a", "-f", "-w", "-z", "-r", "-h", "-ge", "-lg"), -(2**31))
_REALS = ("-l", "-q", "-c", "-sl", "-sg")
_TEXTS = ("-i", "-j", "-e", "-o", "-k", "-pi", "-pf", "-ps")
_KNOWN = {*_INTEGERS, *_REALS, *_TEXTS}
_MEANT = {"-pm": "-pi", "-pp": "-pf", "-lr": "-l", "-wd": "-c"}
_SCHEDULES = ("cosine", "linear", "constant", "wsd")
_GPT2_VOCABULARY = 50257
_TOKENIZER, _TOKENIZER_MAGIC = "gpt2_tokenizer.bin", 20240328
_DEPTHS = (6, 12, 24, 36, 48, 60, 72, 84)
_GPT3_CHANNELS = (384, 768, 1024, 1536, 2048, 2560, 4096, 12288)
_LARGEST_SHARD = 2**31 - 1
_SAMPLED_TOKENS = 1 << 15


def check(argv: list[str], inputs: Inputs) -> None:
    if is_shell(argv):
        return
    flags, words = Flags(argv), flag_words(argv)
    if (stray := unpaired(words)) is not None:
        if flags.are_all_seen or "-pr" in words:
            inputs.refuse("flags", f"command: llm.c takes only `-x VALUE` pairs, and {stray!r} does not start one.")
        return
    if "-bs" in words[::2]:
        inputs.findings.warn("command: llm.c has no -bs, and reads it as -b. Write -b.")
    _check_names(flags, inputs)
    _check_values(flags, inputs)
    _check_ranks(argv, flags, inputs)
    _check_batch(flags, inputs)
    _check_paths(flags, inputs)
    _check_build(inputs)
    _check_steps(flags, _check_files(flags, inputs), inputs)


def _check_names(flags: Flags, inputs: Inputs) -> None:
    for flag in (flag for flag in flags.given if flag not in _KNOWN):
        fix = f"You may mean {_MEANT[flag]}." if flag in _MEANT else "Remove it."
        if flag in ("-pm", "-pp"):
            what = f"{flag} is in llm.c's usage text, but the flag is {_MEANT[flag]}. Remove it."
        elif flag[:2] in _KNOWN and flag[1] not in "nls":
            what = f"llm.c reads only the first letter of {flag}, and so takes it for {flag[:2]}. {fix}"
        else:
            what = f"llm.c has no flag {flag}, and exits on it. {fix}"
        inputs.refuse("flags", f"command: {what}")


def _check_values(flags: Flags, inputs: Inputs) -> None:
    known = {flag: value for flag, value in flags.given.items() if not isinstance(value, Late)}
    for flag, value in known.items():
        if flag in _INTEGERS and (number := flags.number(flag)) is None:
            read = found[0] if (found := re.match(r"-?\d+", value)) else "0"
            inputs.refuse(
                "values", f"command: llm.c would read {flag} {value!r} as {read}. Write a plain whole number."
            )
        elif flag in _INTEGERS and number is not None and not _INTEGERS[flag] <= number < 2**31:
            inputs.refuse("values", f"command: {flag} {value} is out of range. Give {_INTEGERS[flag]} to {2**31 - 1}.")
        elif flag in _REALS:
            found = re.match(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf)", value, re.IGNORECASE)
            if not found or value not in (found[0], found[0] + "f"):
                read = found[0] if found else "0"
                inputs.refuse("values", f"command: llm.c would read {flag} {value!r} as {read}. Write a plain number.")
    if known.get("-k", "cosine") not in _SCHEDULES:
        inputs.refuse("values", f"command: llm.c has no schedule -k {known['-k']!r}. Give {' or '.join(_SCHEDULES)}.")
    if flags.number("-v") == 0:
        inputs.refuse("values", "command: -v 0 makes llm.c divide by zero. Give at least 1, as in ${max(1, ...)}.")
    if flags.number("-m") == 0:
        inputs.findings.warn("command: with -m 0 llm.c prints a NaN validation loss, which is ignored. -m -1 is all.")


def _check_ranks(argv: list[str], flags: Flags, inputs: Inputs) -> None:
    if 0 < inputs.gpus_per_node < (ranks := flags.number("-pg") or 0) and ranks <= (flags.number("-pn") or 0):
        inputs.refuse(
            "ranks",
            f"ranks_per_node: {ranks} ranks on {counted(inputs.gpus_per_node, 'GPU')}, but llm.c needs a GPU "
            "for each rank. Lower ranks_per_node, or add to gpus.",
        )
    method = flags.given.get("-pi", "fs")
    has_mpi = any(os.path.basename(word) in ("mpirun", "mpiexec", "srun") for word in argv)
    if method not in ("fs", "tcp") and not isinstance(method, Late) and not (method == "mpi" and has_mpi):
        inputs.refuse("ranks", f"command: -pi {method} cannot work without mpirun. Remove it, and we add -pi fs.")
    address = flags.given.get("-ps", "")
    is_ours = isinstance(address, Late) or address == inputs.master_addr
    if method == "tcp" and not (is_ours or re.fullmatch(r"\d{1,3}(\.\d{1,3}){3}", address)):
        inputs.refuse("ranks", f"command: -ps {address!r} is no IPv4 address. Remove it, and set master_addr.")


def _check_batch(flags: Flags, inputs: Inputs) -> None:
    micro_batch, total, length = flags.micro_batch(), flags.number("-d"), flags.number("-t")
    if micro_batch and total not in (None, -1) and (flags.batch() < micro_batch or flags.batch() % micro_batch):
        below = max(1, flags.batch() // micro_batch) * micro_batch
        inputs.refuse(
            "batch",
            f"command: -d {total} is not a multiple of -b {flags.number('-b')} x -t {length} x "
            f"{counted(flags.number('-pn') or 1, 'rank')} = {micro_batch}. "
            f"Set total_batch_size to {below} or {below + micro_batch}, or change -b.",
        )
    if length and length % 4:
        message = f"command: -t {length} is not a multiple of 4, which llm.c's own attention needs. Round it."
        if "USE_CUDNN=1" in (inputs.build_words or ()):
            inputs.findings.warn(message)
        else:
            inputs.refuse("sequence", message)


def _check_paths(flags: Flags, inputs: Inputs) -> None:
    given = flags.given
    for flag, most in (("-pf", 255), ("-o", 399)):
        if (length := inputs.length_when_filled(given.get(flag, ""))) > most:
            inputs.refuse(
                "paths",
                f"run_root: the path for {flag} would be {length} bytes long, and llm.c takes at most {most}. "
                "Choose a shorter one.",
            )
    if given.get("-pf") and not isinstance(given["-pf"], Late):
        inputs.findings.warn("command: ranks may read a stale NCCL id from your own -pf. Remove it to get a fresh one.")
    if isinstance(out := given.get("-o"), Late):
        lacks_parent = bool(re.fullmatch(r"\$\{run_dir\}/[^/$]+/[^/].*", out))
    else:
        path = out and inputs.host_path(out, "command: -o")
        lacks_parent = bool(path and not os.path.isdir(os.path.dirname(path)))
    if lacks_parent and inputs.folders_are_ready:
        inputs.refuse("paths", f"command: llm.c makes only the last folder of -o {out}. Use -o ${{run_dir}}.")
    if out is None and flags.number("-n"):
        inputs.findings.warn("command: without -o, llm.c writes no checkpoints. Add -o ${run_dir}.")
    if given.get("-h") == "1":
        path = inputs.host_path("dev/data/hellaswag/hellaswag_val.bin", "command: -h")
        if path and not os.path.exists(path):
            inputs.findings.warn(f"command: -h 1, but {path} is missing, so llm.c will skip HellaSwag.")


def _check_build(inputs: Inputs) -> None:
    words = inputs.build_words or []
    if words and re.search(r"\bnvidia/cuda:(1[3-9]|[2-9]\d)\.", inputs.image):
        inputs.findings.warn("image: llm.c does not compile with CUDA 13 unless it is patched. Take a CUDA 12 image.")
    is_remade = {"clean", "-B", "--always-make", "rm"} & set(words)
    may_be_stale = "USE_CUDNN=1" in words and any("PRECISION=" in word for word in words) and not is_remade
    if may_be_stale and os.path.exists(_in_workspace("build/cudnn_att.o", inputs)):
        inputs.findings.warn("build: make keeps build/cudnn_att.o even if PRECISION has changed. Use make -B.")


def _check_steps(flags: Flags, train_tokens: int, inputs: Inputs) -> None:
    steps, warm_up = flags.steps(train_tokens), flags.number("-u") or 0
    if steps == 0 and flags.number("-x") == -1:
        inputs.refuse("steps", "command: the run has zero steps (-x). Add data, or lower total_batch_size.")
    elif steps == 0:
        inputs.findings.warn("command: with -x 0 llm.c only evaluates and samples.")
    elif steps and warm_up > steps:
        inputs.findings.warn(
            f"command: the warm-up (-u {warm_up}) is longer than the run ({counted(steps, 'step')}), "
            "so the learning rate never reaches its peak."
        )


def _in_workspace(name: str, inputs: Inputs) -> str:
    return os.path.join(inputs.host_path(".", "workspace") or "", name)


def _check_files(flags: Flags, inputs: Inputs) -> int:
    """Checks the model, the tokenizer and the shards. Returns the number of training tokens, or 0 if unknown."""
    vocabulary = _check_model(flags, inputs)
    _check_sampling(flags, vocabulary, inputs)
    train = _checked_shards(flags, "-i", vocabulary, inputs)
    _checked_shards(flags, "-j", vocabulary, inputs)
    return sum(shard.tokens for shard in train)


def _check_length(flags: Flags, longest: int, what: str, inputs: Inputs) -> None:
    if (length := flags.number("-t") or 0) > longest:
        inputs.refuse("sequence", f"command: -t {length} is over {what}. Give at most {longest}.")


def _check_descriptor(name: str, flags: Flags, inputs: Inputs) -> int:
    if not (found := re.fullmatch(r"(?:(?:gpt2:)?d|(gpt3:c))(\d{1,9})", name)):
        inputs.refuse("model", f"command: -e {name!r} is neither a .bin file nor a descriptor such as d12.")
        return 0
    sizes = _GPT3_CHANNELS if found[1] else _DEPTHS
    if int(found[2]) not in sizes:
        inputs.refuse("model", f"command: llm.c has no model -e {name}. Its sizes are {', '.join(map(str, sizes))}.")
    _check_length(flags, 2048 if found[1] else 1024, f"{name}'s sequence length", inputs)
    return _GPT2_VOCABULARY


def _check_model(flags: Flags, inputs: Inputs) -> int:
    """Checks the model of -e. Returns the size of its vocabulary, or 0 if that is not known."""
    name = flags.given.get("-e")
    if name is None or isinstance(name, Late):
        return 0
    if not name.endswith(".bin"):
        return _check_descriptor(name, flags, inputs)
    if not (inputs.files_are_ready and (path := inputs.host_path(name, "command: -e"))):
        return 0
    try:
        model, size = read_model(path, LocalFiles()), os.path.getsize(path)
    except OSError as error:
        inputs.refuse(
            "model", f"command: -e: cannot read the model {path}: {error.strerror}. Put it there, or change -e."
        )
        return 0
    if not model:
        inputs.refuse(
            "model", f"command: -e: {path} is not an llm.c GPT-2 model (bad magic or version). Export it again."
        )
        return 0
    if size < model.size:
        inputs.refuse(
            "model", f"command: -e: {path} is truncated ({size:,} bytes, expected {model.size:,}). Copy it again."
        )
    _check_length(flags, model.longest_sequence, f"the sequence length of {path}", inputs)
    if (built := _precision(inputs.build_words)) and built != model.precision:
        inputs.refuse(
            "precision",
            f"command: -e: {path} has precision {model.precision}, but the build's is {built}. "
            f"Build with PRECISION={model.precision}, or use a {built} model.",
        )
    return model.vocabulary


def _precision(build_words: list[str] | None) -> str | None:
    """Returns the build's PRECISION, where that can be told."""
    if not build_words:
        return None
    if named := re.findall(r"\bPRECISION=[\"']?(FP32|FP16|BF16)\b", " ".join(build_words)):
        return str(named[-1])
    return "BF16" if "make" in build_words and "train_gpt2cu" in build_words else None


def _check_sampling(flags: Flags, vocabulary: int, inputs: Inputs) -> None:
    """Checks that sampling will work. llm.c samples before it saves, so a failure there loses training."""
    if (flags.number("-s") or 0) <= 0:
        return
    # The demo trainer needs no tokenizer, and copies of it that ask for long samples are in use.
    is_demo = not inputs.gpus_per_node and os.path.exists(_in_workspace("llmc/knobs.c", inputs))
    length, wanted = flags.number("-t") or 0, flags.number("-g") or 0
    # It runs the model on whole blocks of up to 256 tokens.
    if length > 0 and wanted - 1 > (most := length - length % min(length, 256)):
        message = f"command: -g {wanted} is too long for -t {length}, so llm.c exits at its first sample."
        if is_demo:
            inputs.findings.warn(f"{message} The demo trainer does not.")
        else:
            inputs.refuse("sampling", f"{message} Give -g {most} or less, or -s 0.")
    if is_demo or not inputs.folders_are_ready:
        return
    try:
        with open(_in_workspace(_TOKENIZER, inputs), "rb") as file:
            magic, version, _, end_token = struct.unpack("<4i", file.read(16).ljust(16, b"\0"))
    except OSError:
        inputs.findings.warn(
            f"command: without {_TOKENIZER} in the workspace, llm.c may exit at its first sample. Add it, or give -s 0."
        )
        return
    end_token = _GPT2_VOCABULARY - 1 if version == 1 else end_token
    if magic == _TOKENIZER_MAGIC and 0 < vocabulary <= end_token:
        inputs.refuse(
            "sampling",
            f"command: the end token of {_TOKENIZER}, {end_token}, is beyond the model's vocabulary of {vocabulary}, "
            "so llm.c exits at its first sample. Use the model's own tokenizer, or give -s 0.",
        )


def _checked_shards(flags: Flags, flag: str, vocabulary: int, inputs: Inputs) -> list[Shard]:
    if (pattern := flags.given.get(flag)) is None:
        return []
    what = f"command: {flag}"
    if not isinstance(pattern, Late) and re.search(r"\*\*|\{.*,.*\}|^~", pattern):
        inputs.refuse("shards", f"{what} {pattern}: llm.c's glob knows no **, {{a,b}} or ~. Use * and plain folders.")
    shards = inputs.shards(pattern, what)
    least = flags.micro_batch() + 1
    if wrong := [f"{shard.path} ({shard.kind})" for shard in shards if shard.kind != GPT2]:
        inputs.refuse(
            "shards", f"{what}: {some(wrong)}: train_gpt2cu reads only llm.c GPT-2 shards. Tokenize them for it."
        )
    if short := [f"{shard.path} ({shard.tokens:,} tokens)" for shard in shards if shard.tokens < least]:
        inputs.refuse(
            "shards",
            f"{what}: {some(short)}: too short, as each shard needs ranks x -b x -t + 1 = {least:,} tokens. "
            "Merge or remove it, or lower -b.",
        )
    if large := [shard.path for shard in shards if shard.size > _LARGEST_SHARD]:
        inputs.refuse("shards", f"{what}: {some(large)}: over 2 GiB, which llm.c fails on in mid-run. Split it.")
    for shard in dict.fromkeys(shards[:1] + shards[-1:]) if vocabulary and not wrong else ():
        if (token := _largest_early_token(_in_workspace(shard.path, inputs))) >= vocabulary:
            inputs.refuse(
                "vocabulary",
                f"{what}: {shard.path} has the token {token}, and the model's vocabulary is {vocabulary}. "
                "Tokenize it with the model's own tokenizer.",
            )
    return shards


def _largest_early_token(path: str) -> int:
    with suppress(OSError, ValueError), open(path, "rb") as file:  # the scan reports a shard that is unsound
        file.seek(HEADER_BYTES)
        return max(array("H", file.read(2 * _SAMPLED_TOKENS)))
    return 0
