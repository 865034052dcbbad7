"""Cuts train.py off at each step, and compares what a resume gives.

Usage: trials.py FOLDER RANKS CASE... The libraries are imported once, and each training is a fork. The hooks are
on the PYTHONPATH as in a run, but the request is made here, at a chosen step. CASE@2,5 tries only those steps.
"""

import json
import os
import shutil
import socket
import sys
import traceback
from pathlib import Path

import torch
from containerrun_hooks import asked, extra, replay, training
from train import main

FOLDER, RANKS, CASES = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]


def checkpoints():
    return [*Path("out").glob("*checkpoint-*"), *Path().glob("*/*.ckpt")]


def rank_main(case, ask_at, stops, crash_at):
    options = case.split("-")
    state = {"step": 0, "wanted": sorted(ask_at)}

    def at_step(step):
        state["step"] = step
        if step == crash_at:
            os._exit(0)

    def is_due():
        due = [step for step in state["wanted"] if step <= state["step"]]
        del state["wanted"][: len(due)]
        return bool(due)

    def answer(path, step):
        Path("answer").write_text(json.dumps([path, step]))
        extra.gathered(None, RANKS)
        if stops:
            os._exit(0)

    asked.is_due, asked.answer, asked.decline = is_due, answer, lambda why: Path("declined").write_text(why)
    extra._LIST, training._FOLDER = os.path.abspath("extra.jsonl"), os.getcwd()
    if "hurried" in options:
        replay._LONGEST_LOADING = 0
    if "full" in options:
        extra._LEAST_FREE = 1 << 60
    if "failing" in options and os.environ.get("RANK", "0") == "0":
        torch.serialization._save = None
    main(case, at_step)


def train(folder, case, ask_at=(), stops=False, crash_at=None, checkpoint=None):
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    children = []
    for rank in range(RANKS):
        if child := os.fork():
            children.append(child)
            continue
        try:
            log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1), os.dup2(log, 2)
            if RANKS > 1:
                shape = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
                os.environ.update({k: str(v) for k, v in shape.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            if checkpoint:
                os.environ.update({"CR_CHECKPOINT": str(checkpoint), training.GIVE_CHECKPOINT: "1"})
                training.IS_LATER_ATTEMPT, training._ATTEMPT = True, "2"
            rank_main(case, ask_at, stops, crash_at)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    for child in children:
        os.waitpid(child, 0)


def outcome(folder):
    names = ["weights", *(f"seen{rank}" for rank in range(RANKS))]
    return [(folder / name).exists() and (folder / name).read_text() for name in names]


def problems(case):
    base, _, chosen = case.partition("@")
    root = FOLDER / case
    shutil.rmtree(root, ignore_errors=True)
    train(root / "plain", base)
    wanted, own = outcome(root / "plain"), {path.name for path in checkpoints()}
    last = int(wanted[1].split()[-2]) + 1
    is_unseeded, is_declined = "unseeded" in base, "full" in base or "failing" in base
    train(root / "often", base, ask_at=range(1, last))
    left = {path.name for path in checkpoints()}
    if outcome(root / "often") != wanted and not is_unseeded:
        yield "saving changed the training"
    if not own <= left or len(left - own) != (0 if is_declined else 2) or Path("declined").exists() != is_declined:
        yield f"it left {sorted(left)}, and by itself {sorted(own)}"
    for step in () if is_declined else map(int, chosen.split(",")) if chosen else range(1, last + 1):
        folder = root / str(step)
        if "crash" in base:
            train(folder, base, crash_at=step)
            if not (found := max(checkpoints(), key=os.path.getmtime, default=None)):
                continue
            train(folder, base, checkpoint=found.resolve())
            is_same = outcome(folder)[0] == wanted[0]
        else:
            train(folder, base, ask_at=[step], stops=True)
            path, saved = json.loads(Path("answer").read_text())
            train(folder, base, checkpoint=path)
            is_same = outcome(folder) == wanted and saved == step
        log = Path("log").read_text()
        said = log.count("containerrun:")
        if "Traceback" in log or (not 0 < said <= RANKS if is_unseeded else said or not is_same):
            yield f"step {step}: same {is_same}, {said} messages"


failed = False
for each in CASES:
    try:
        found = list(problems(each))
    except Exception as error:
        found = [repr(error)]
    failed |= bool(found)
    print(each, "; ".join(found) or "ok", flush=True)
sys.exit(failed)
