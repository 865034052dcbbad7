"""Tells from a file's path whether it holds a model. The driver, the ranks and the sh scripts all ask here."""

from __future__ import annotations

import re

UNFINISHED_FOLDER = ".saving-"
"""Starts the name of a folder in which a save waits until it may replace the file beside that folder."""
_MODEL_ENDING = (
    r"\.(pt|pth|ckpt|safetensors|keras|gguf|onnx|joblib|msgpack|distcp|nemo|pdparams|tflite|model|weights|checkpoint"
    r"|data-\d+-of-\d+)"
)
_DATA_ENDING = r"\.(bin|pkl|pickle|npz|npy|h5|hdf5|dat|pb|params|state|tar|zip|gz|\d+)$"
_MODEL_NOUN = "model|ckpt|checkpoint|weights"
_MODEL_SUFFIX = re.compile(rf"{_MODEL_ENDING}(\.(tar|gz|zip|\d+))?$")
_ANY_DATA_SUFFIX = re.compile(rf"^[^.]+$|{_DATA_ENDING}")
_MODEL_WORD = re.compile(
    rf"{_MODEL_NOUN}|chkpt|snapshot|optim|adapter|policy|(?<![a-z])(best|last|final|state|step|epoch|iter)(?![a-z])"
)
_CACHE_WORD = re.compile(r"cache|^tokenizer\b|^spiece\b")
_DATA_WORD = re.compile(
    r"tokeniz|tokens|features|embeddings|dataset|processed|(?<![a-z])(stats|vocab)"
    r"|^(train|training|val|valid|test)([_-]?(data|set|\d+))?\."
)
_RESULT_WORD = re.compile(
    r"result|predict|logits|history|metrics|(?<![a-z])(preds?|scores|losses|labels|ids|data|corpus|info|times?)(?![a-z])"
    r"|^[a-z_-]*(best|last|final|state|step|epoch|iter)[a-z_-]*$"
)
_TEXT = re.compile(r"\.(json|txt|ya?ml|toml|html|xml|pdf|gif|mp4|wav|db|sqlite3?|parquet|arrow|idx|tmp|s?o)$|^[^.]+$")
_LOG_OR_SOURCE = re.compile(r"tfevents|\.(log|out|err|csv|tsv|jsonl|lock|pid|py|pyc|sh|md|png|jpg|svg|wandb)(\.\d+)?$")
_LIBRARY_FOLDER = re.compile(
    r"/(\.?cache/(huggingface|torch|pip|uv|vllm|clip|whisper|wandb)|(models|datasets)--[^/]+|hub/checkpoints"
    r"|torchinductor_[^/]*|torch_extensions|\.triton|\.keras|(site|dist)-packages|node_modules|\.git)/"
)
_FOR_GREP = {
    # What is worth rescuing from a container, and what is not.
    "model_names": rf"{_MODEL_SUFFIX.pattern}|({_MODEL_WORD.pattern})([^/.]*$|[^/]*(/[^/]*)?{_DATA_ENDING})"
    r"|\.(pkl|pickle|dill|npz|h5|hdf5)$",
    "downloads": rf"{_LIBRARY_FOLDER.pattern}|^/\.dockerenv$",
    # What a stop waits for, also under a temporary name, and what it never waits for.
    "save_names": rf"{_MODEL_ENDING}([.-][^/]*)?$|(ckpt|checkpoint)[^/]*/[^/]*$"
    rf"|({_MODEL_NOUN}|/state_|/optim|/\.tmp)[^/]*$|/\{UNFINISHED_FOLDER}",
    "log_names": rf"{_LOG_OR_SOURCE.pattern}|\.(txt|yaml|db)$|\.(json|sqlite|log\.|db-)|[/_-]logs?$"
    r"|/(heartbeat|progress)$|^/(dev/|proc/|memfd:)| \(deleted\)$|/(\.containerrun|wandb|__pycache__)/",
}
NAMES_FOR_GREP = {
    name: pattern.replace(r"\d", "[0-9]").replace("(?<![a-z])", r"(\b|_)").replace("(?![a-z])", r"(\b|[_0-9])")
    for name, pattern in _FOR_GREP.items()
}
"""Patterns of whole paths for `grep -E`, since an image may have no Python. job.sh sets each as cr_NAME."""


def is_cache(path: str) -> bool:
    """Tells whether it is a download or prepared data. The file's name decides, and failing that its folder's."""
    path = path.lower()
    if _LIBRARY_FOLDER.search("/" + path):
        return True
    for name in path.split("/")[:-3:-1]:
        if _CACHE_WORD.search(name) or (_DATA_WORD.search(name) and not _MODEL_WORD.search(name)):
            return True
        if _MODEL_WORD.search(name):
            return False
    return False


def _signs(path: str) -> tuple[bool, bool]:
    """Tells whether it has a suffix that models have, and whether it or its folder has a model's word."""
    folder, name = ["", *path.lower().split("/")][-2:]
    if _LOG_OR_SOURCE.search(name):
        return False, False
    if _MODEL_SUFFIX.search(name):
        return True, True
    is_data = _ANY_DATA_SUFFIX.search(name) and ("." in name or _MODEL_WORD.search(name))
    return bool(is_data), bool(_MODEL_WORD.search(f"{folder}/{name}"))


def looks_like_model(path: str) -> bool:
    return all(_signs(path)) and not is_cache(path)


def may_be_result(path: str) -> bool:
    """Tells whether the name is that of results or data, whatever its suffix: `final_preds.npy`, `train_ids.pt`."""
    name = path.lower().rpartition("/")[2]
    return bool(_RESULT_WORD.search(name)) and not re.search(f"{_MODEL_NOUN}|safetensors", name)


def has_sign_of_model(path: str) -> bool:
    """Tells whether the file's own name has a model's suffix or noun, whatever else it says."""
    name = path.lower().rpartition("/")[2]
    return bool(_MODEL_SUFFIX.search(name) or re.search(f"{_MODEL_NOUN}|state", name))


def has_model_word(path: str) -> bool:
    """Tells whether the file or its folder has a word such as `model` or `epoch` in its name."""
    return bool(_MODEL_WORD.search("/".join(path.lower().split("/")[-2:])))


def is_surely_model(path: str) -> bool:
    return looks_like_model(path) and not may_be_result(path)


def could_be_model(path: str) -> bool:
    """Tells whether a file might be a model, even with an unknown suffix. For where a wrong yes costs only a copy."""
    name = path.lower().rpartition("/")[2]
    is_text = _TEXT.search(name) and not any(_signs(path))
    return not (is_text or _LOG_OR_SOURCE.search(name) or is_cache(path))
