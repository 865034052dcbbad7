"""A trainer with drawn habits, which tells the ledger what it does. It computes only with torch_model.py."""

import os
import signal
import sys
import time
from hashlib import sha256

import habits

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
RUN = f"{os.environ['CR_NAME']}/{os.environ['CR_RUN_ID']}"
TAG, STAGE, ATTEMPT = (os.environ.get(f"CR_{name}", "") for name in ("TAG", "STAGE", "ATTEMPT"))
FLAGS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
OUT = FLAGS.get("--out", habits.OUT)
SECRET = FLAGS.get("--api-key") or FLAGS.get("--upload-url") or os.environ.get("API_TOKEN", "")
HEADER, DATA = 256, 4096
ledger = os.open(f"{habits.LEDGER}/ledger.log", os.O_WRONLY | os.O_APPEND)
held_at, terms, peers, saves = set(), [], [], []
model = None


def note(kind, *fields):
    os.write(ledger, ("\t".join(map(str, [RUN, TAG, STAGE, ATTEMPT, RANK, kind, *fields])) + "\n").encode())


def read(path):
    with open(path, "rb") as file:
        return file.read()


def code():
    here = os.path.dirname(os.path.abspath(__file__))
    return sha256(read(f"{here}/train.py") + read(f"{here}/habits.py")).hexdigest()


def leave(status, why):
    note("exit", status, why, code())
    if model:
        os._exit(status)  # unloading torch takes half a second
    sys.exit(status)


def is_held(point):
    for line in read(f"{habits.LEDGER}/holds.log").decode().splitlines():
        name, attempt, tag = line.split("/")
        if name == point and attempt in ("*", ATTEMPT) and tag in ("*", TAG):
            if point not in held_at:
                held_at.add(point)
                note("held", point)
            time.sleep(0.1)
            return True
    return False


def say(line):
    if RANK == 0 and habits.TALK != "silent":
        print(line)


def connect():
    import socket

    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if RANK == 0:
        server = socket.create_server(("", address[1]))
        peers.extend(server.accept()[0] for _ in range(RANKS - 1))
    while not peers:
        try:
            peers.append(socket.create_connection(address))
        except OSError:
            heed_term(None)
            time.sleep(0.05)


def from_rank_0(number):
    """Waits for all ranks, as a collective does. With a peer gone it fails as gloo does, or hangs as NCCL does."""
    try:
        if model:
            return model.from_rank_0(number)
        if RANK:
            peers[0].sendall(b".")
            return peers[0].recv(1)[0]
        for peer in peers:
            peer.recv(1)[0]
        for peer in peers:
            peer.sendall(bytes([number]))
        return number
    except (OSError, IndexError, RuntimeError):
        while habits.HANGS_ALONE and not terms:
            time.sleep(0.1)
        if terms:
            return None
        print("RuntimeError: Connection closed by peer", file=sys.stderr)
        leave(1, "peer")


def path_of(step):
    if habits.SAVING == "folders":
        return f"{OUT}/checkpoint-{step}/model.{habits.FORM}"
    return f"{OUT}/{f'step_{step}' if habits.SAVING in ('series', 'rotating') else 'last'}.{habits.FORM}"


def content(step):
    tensor = f'"w":{{"dtype":"U8","shape":[{DATA}],"data_offsets":[0,{DATA}]}}'
    text = f'{{"__metadata__":{{"step":"{step}","by":"{RUN}","in":"{STAGE}{ATTEMPT}"}},{tensor}}}'
    start = (HEADER - 8).to_bytes(8, "little") if habits.FORM == "safetensors" else b"OPAQUE\0\0"
    return start + text.ljust(HEADER - 8).encode() + bytes(DATA)


def load(path):
    """Gives the step and the run that saved it, or None if it is torn."""
    if model:
        return model.load(path)
    words = (data := read(path)).split(b'"')
    return (int(words[5]), words[9].decode()) if len(data) == HEADER + DATA else None


def save(step, point="save"):
    if RANK or habits.SAVING == "never":
        return
    path = path_of(step)
    first = f"{path}.tmp" if habits.SAVING == "renamed" else path
    os.makedirs(os.path.dirname(path), exist_ok=True)
    note("saving", path, step)

    def slowly(write):
        note("opened", path, step)
        for _ in range(3 * habits.SLOW_SAVES):
            write()
            time.sleep(0.08)
        while is_held(point) or is_held(f"{point}-{step}"):
            write()

    def written(data):
        note("saved" if first == path else "written", path, step, sha256(data).hexdigest())
        return data

    if model:
        model.save(first, step, RUN, ATTEMPT, slowly)
        data = written(read(first))
    else:
        with open(first, "wb", buffering=0) as file:
            file.write((data := content(step))[: HEADER + 16])
            slowly(lambda: file.write(bytes(file.tell() < len(data) - 1)))
            while file.tell() < len(data):
                file.write(data[file.tell() :])
            written(data)
    if first != path:
        os.replace(first, path)
        note("saved", path, step, sha256(data).hexdigest())
    if habits.SAVING == "rotating":
        saves.extend([path] * (path not in saves))
        if len(saves) > 2:
            note("removed", saves[0], step)
            os.remove(saves.pop(0))


def first_step():
    path = FLAGS.get("--resume") if habits.RESUME == "flag" else None
    if habits.RESUME == "itself":
        there = [path for path in dict.fromkeys(map(path_of, range(habits.STEPS, -1, -1))) if os.path.exists(path)]
        path = next((path for path in there if (load(path) or (0, ""))[1] == RUN), None)
    if not path:
        return 0
    path = f"{path}/model.{habits.FORM}" if os.path.isdir(path) else path
    if not (found := load(path)):
        print(f"ValueError: {path} is damaged", file=sys.stderr)
        leave(4, "torn")
    note("resumed", path, *found)
    say(f"resuming from step {found[0]}")
    return found[0]


def heed_term(step):
    if not terms:
        return
    note("term")
    while is_held("term"):
        pass
    if habits.ON_TERM == "saves" and step:
        save(step, "last-save")
    leave(0 if habits.ON_TERM == "saves" else 143, "term")


def take_step(step):
    time.sleep(habits.PAUSE if step == 5 else habits.STEP_SECONDS)
    if (RANK, step, ATTEMPT) == (RANKS - 1, habits.CRASHES_AT, "1"):
        print(f"RuntimeError: the server refused {SECRET}", file=sys.stderr)
        leave(3, "crash")
    loss = model.step(step) if model else 3 - step / 10
    for line in range(40 * (habits.TALK == "chatty")):
        say(f"[loader] shard {line}/40: best_loss 0.01, 124M tokens, error rate 0, loss scale 65536")
    say(f"step {step}/{habits.STEPS} | loss {loss:.4f}")
    if RANK == 0:
        note("step", step)
    if step == habits.LAST_STEP:
        say(f"step {step}/{habits.STEPS} | val_loss {FLAGS['--val']}")
        if RANK == 0 and habits.TALK != "silent":
            note("val", FLAGS["--val"])
    if step % habits.SAVE_EVERY == 0 or step == habits.LAST_STEP:
        save(step)


def train():
    global model
    words = ["SECRET" if SECRET and word == SECRET else word for word in sys.argv[1:]]
    note("start", code(), sha256(SECRET.encode()).hexdigest(), os.environ.get("CR_GPU_UUIDS", ""), *words)
    if habits.ON_TERM != "dies":
        signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
    if habits.TORCH:
        from torch_model import Model

        model = Model(habits.TORCH, RANK, RANKS)
    elif RANKS > 1:
        connect()
    while is_held("start"):
        heed_term(None)
    step = from_rank_0(0 if RANK else first_step())
    heed_term(None)
    while True:
        is_over = step >= habits.LAST_STEP
        waits = from_rank_0(RANK == 0 and is_held("end" if is_over else f"step-{step + 1}"))
        heed_term(step)
        if waits and model:
            model.idle()
        elif is_over and not waits:
            leave(0, "done")
        elif not waits:
            take_step(step := step + 1)
        if habits.LISTENS and os.path.exists(request := os.environ.get("CR_SAVE_REQUEST", "")):
            save(step, "asked")
            os.remove(request)


try:
    train()
except OSError as error:
    note("exit", 1, "disk" if error.errno == 28 else repr(error), "")
    raise
