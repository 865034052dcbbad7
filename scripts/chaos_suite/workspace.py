"""Writes a drawn setup out as a user's project: the trainer, its runs.toml, and the secret."""

import hashlib
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from support.files import toml_table
from support.paths import provide

from chaos_suite.drawing import SAVE_EVERY, STEPS, Habits

if TYPE_CHECKING:
    from chaos_suite.trial import Trial

NAME = "job"
UNMOUNTED = "/scratch/models"
MODEL_SIZE = 256 + 4096
_PROGRAMS = {path.name: path.read_bytes() for path in Path(__file__).with_name("programs").glob("*.*")}


def _suffix(trial: "Trial") -> str:
    return "sh" if trial.case.program == "sh" else "py"


def environments(trial: "Trial") -> list[Path]:
    return [provide("torch")] if trial.case.program == "torch" else []


def out_folder(trial: "Trial") -> str:
    folders = {"run_dir": "${run_dir}/models", "absolute": f"{trial.store}/models", "unmounted": UNMOUNTED}
    return folders.get(trial.setup.habits.out, "out")


def model_name(habits: Habits, step: int | str) -> str:
    stems = {"folders": f"checkpoint-{step}/model", "series": f"step_{step}", "rotating": f"step_{step}"}
    return f"{stems.get(habits.saving, 'last')}.{habits.form}"


def source_hash(trial: "Trial", folder: Path) -> str:
    """As the trainer works it out."""
    text = b"".join((folder / f"{name}.{_suffix(trial)}").read_bytes() for name in ("train", "habits"))
    return hashlib.sha256(text).hexdigest()


def write_source(trial: "Trial", habits: Habits) -> None:
    values = {name.upper(): value for name, value in asdict(habits).items()}
    values |= {"OUT": out_folder(trial) if habits.out_in_source else "", "LEDGER": str(trial.ledger_for_ranks)}
    values |= {"STEPS": STEPS, "SAVE_EVERY": SAVE_EVERY}
    if (suffix := _suffix(trial)) == "sh":
        lines = [
            f"{name}={shlex.quote(str(+value if isinstance(value, bool) else value))}" for name, value in values.items()
        ]
    else:
        lines = [f"{name} = {value!r}" for name, value in values.items()]
    trial.project.write(f"habits.{suffix}", "\n".join([*lines, ""]))
    for name in [f"train.{suffix}", *["torch_model.py"] * bool(habits.torch)]:
        trial.project.write(name, _PROGRAMS[name])


def edit(trial: "Trial") -> None:
    """In place, as `>>` and some editors do, so that a hard link would not be a frozen copy."""
    with (trial.project.dir / f"{trial.dice.choice(['train', 'habits'])}.{_suffix(trial)}").open("a") as file:
        file.write("# an afterthought\n")


def _give_secret(trial: "Trial", keys: dict[str, Any], params: dict[str, str]) -> str:
    """Returns the words that the command needs for it."""
    setup, project = trial.setup, trial.project
    way, value = setup.secret.way, setup.secret.given
    if way == "pass_env":
        project.env["API_TOKEN"], keys["pass_env"] = value, ["API_TOKEN"]
    elif way == "env_file":
        keys["env_file"] = project.write("keys.env", f"API_TOKEN={value}\n").name
    elif way == "env":
        keys["env"] = keys.get("env", {}) | {"API_TOKEN": value}
    elif way == "set-env":
        setup.words += ["--set", f"env.API_TOKEN={value}"]
    elif way in ("args", "url"):
        setup.words += ["--", "--api-key" if way == "args" else "--upload-url", value]
        return ' "$@"' * setup.uses_shell
    elif way != "none":
        params["api_key"] = f"'{value}'" if way == "param" else "''"
        setup.words += ["--set", f"api_key={value}"] * (way == "set-param")
        return ' --api-key "${api_key}"'
    return ""


def _resume_keys(trial: "Trial") -> dict[str, Any]:
    habits = trial.setup.habits
    if not trial.setup.says_how_to_resume:
        return {}
    if habits.resume == "itself":
        return {"resumes_itself": True}
    glob = f"{out_folder(trial)}/{model_name(habits, '*').partition('/')[0]}"
    return {"checkpoint_glob": glob, "resume_args": "--resume ${checkpoint}"}


def write(trial: "Trial") -> None:
    setup, keys = trial.setup, trial.place_keys() | _resume_keys(trial)
    trial.store.mkdir(exist_ok=True)
    write_source(trial, setup.habits)
    if setup.habits.torch:
        keys["env"] = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0" if len(trial.nodes) > 1 else "lo"}
    if setup.builds:
        keys["build"] = {"shell": "sleep 0.2; echo built >kernel.so", "inputs": ["train.*"], "outputs": ["kernel.so"]}
    if trial.run_root.parent != trial.project.dir:
        keys["run_root"] = trial.run_root
    params = {name: typed.toml for name, typed in setup.params.items()}
    python = next((f"{venv}/bin/python" for venv in environments(trial)), "python3")
    line = "bash train.sh" if trial.case.program == "sh" else f"{python} train.py"
    quote = '"' * setup.uses_shell
    line += "".join(f" --{name} {quote}${{{name}}}{quote}" for name in params)
    line += f" --out {quote}{out_folder(trial)}{quote}" * (not setup.habits.out_in_source)
    setup.command = line + _give_secret(trial, keys, params)
    if setup.uses_shell and "resume_args" in keys and '"$@"' not in setup.command:
        setup.command += ' "$@"'
    keys = {"shell" if setup.uses_shell else "command": setup.command} | keys | setup.keys
    if "command" in setup.keys:
        keys["shell"] = setup.keys.get("shell")
    setup.keys = {key: value for key, value in keys.items() if value is not None}
    typed = ", ".join(f"{name} = {text}" for name, text in params.items())
    trial.project.write("runs.toml", f"{toml_table(f'runs.{NAME}', setup.keys)}params = {{ {typed} }}\n".encode())
    if setup.in_the_way == "own-model" and setup.habits.out in ("relative", "absolute"):
        name = f"{out_folder(trial)}/{model_name(setup.habits, trial.dice.choice([SAVE_EVERY, 2 * SAVE_EVERY]))}"
        trial.guard(trial.project.write(name, _own_model()))


def _own_model() -> bytes:
    text = b'{"__metadata__":{"step":"6","by":"hand"},"w":{"dtype":"U8","shape":[4096],"data_offsets":[0,4096]}}'
    return (248).to_bytes(8, "little") + text.ljust(248) + bytes(4096)
