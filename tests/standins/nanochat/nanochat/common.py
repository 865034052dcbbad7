"""What every stage does: record when and where it ran, and wait or fail on request."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

BASE_DIR = Path(os.environ["NANOCHAT_BASE_DIR"])
HOST = os.uname().nodename
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
FIRST_SHARDS, ALL_SHARDS = 8, 170


def say(text):
    print(f"{text}\n", end="")  # one write, so that ranks which share a pipe keep their lines whole


def say0(text):
    if RANK == 0:
        say(text)


def record(name, event):
    entry = {"stage": name, "event": event, "time": time.time(), "host": HOST}
    entry |= {"rank": RANK, "world_size": WORLD_SIZE, "args": sys.argv[1:]}
    with (BASE_DIR / "events.jsonl").open("a") as file:
        file.write(json.dumps(entry) + "\n")


def marked(knob, name):
    return any((BASE_DIR / f"{knob}.{target}").exists() for target in (name, f"{name}@{HOST}"))


@contextmanager
def stage(name, needs=()):
    BASE_DIR.mkdir(parents=True, exist_ok=True)
    record(name, "start")
    say(f"{name}: rank {RANK} of {WORLD_SIZE} on {HOST}")
    for path in needs:
        if not (BASE_DIR / path).exists():
            sys.exit(f"{name}: {BASE_DIR / path} is missing")
    while marked("hold", name) and not marked("fail", name):
        time.sleep(0.02)
    if marked("fail", name) or os.environ.get("NANOCHAT_FAIL") in (name, f"{name}@{HOST}"):
        record(name, "fail")
        say(f"{name}: failing on request")
        sys.exit(3)
    yield
    record(name, "end")


def shard(index):
    return f"base_data_climbmix/shard_{index:05}.parquet"


def produce(path):
    (BASE_DIR / path).parent.mkdir(exist_ok=True)
    (BASE_DIR / path).touch()
