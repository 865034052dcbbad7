"""Trains, and pauses or hangs as its arguments say: `pause SECONDS NAME...`, or `hang SECONDS NAME...`.

It makes each of the pauses in turn, or the hang whose turn it is in this attempt. A name that ends in `+chatter` has
loggers beside it. With two ranks, rank 0 pauses or hangs and rank 1 waits. $GLOO makes that wait a real one.
"""

import functools
import multiprocessing
import os
import queue
import random
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

KIND, SECONDS, NAMES = sys.argv[1], float(sys.argv[2]), sys.argv[3:]
RANK, RUN_DIR = int(os.environ["RANK"]), os.environ["CR_RUN_DIR"]
GAP = min(0.5, SECONDS / 40)
forever = threading.Event().wait
seeded = random.Random(22)


def now_and_then():
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        yield
        time.sleep(GAP * seeded.uniform(0.5, 1.5))


def beside(function, *args, daemon=True):
    (thread := threading.Thread(target=function, args=args, daemon=daemon)).start()
    return thread


def served(program):
    """Connect to a server that is none of this run's processes as far as their CPU and files go."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours, (theirs, _) = socket.create_connection(server.getsockname()), server.accept()
    beside(program, theirs)
    return ours


def send_slowly(connection):
    with connection:
        for _ in now_and_then():
            connection.sendall(bytes(4096))


def receive(connection):
    while connection.recv(1 << 16):
        pass


def compute():
    for _ in now_and_then():
        until = time.process_time() + 0.12 * GAP
        while time.process_time() < until:
            pass


def write_model():
    with open(f"{RUN_DIR}/model.pt", "wb", buffering=0) as file:
        for _ in now_and_then():
            file.write(bytes(100))


def write_shards():
    for number, _ in enumerate(now_and_then()):
        with open(f"{RUN_DIR}/part{number % 50}.safetensors", "ab") as file:
            file.write(bytes(100))


def read_slowly():
    with open(sys.executable, "rb", buffering=0) as file:
        for _ in now_and_then():
            file.read(2)


def print_slowly():
    for _ in now_and_then():
        print("waiting for the judge")


def in_thread(function):
    return lambda: ThreadPoolExecutor().submit(function).result()


def in_process(function):
    return lambda: ((process := multiprocessing.get_context("fork").Process(target=function)).start(), process.join())


def download(timeout=None):
    (connection := served(send_slowly)).settimeout(timeout)
    receive(connection)


def caught_error():
    try:
        raise RuntimeError("the server is busy")
    except RuntimeError:
        sys.excepthook(*sys.exc_info())
    print_slowly()


def lost_logger():
    beside(lambda: 1 / 0).join()
    time.sleep(SECONDS / 8)


def in_shell(line):
    return lambda: subprocess.run(["sh", "-c", f"for n in $(seq {int(SECONDS / GAP)}); do {line}; sleep {GAP}; done"])


PAUSES = {
    "download": download,
    "download-with-timeout": functools.partial(download, 60),
    "download-in-thread": in_thread(download),
    "upload": lambda: send_slowly(served(receive)),
    "compile": in_process(compute),
    "evaluation": compute,
    "evaluation-in-thread": in_thread(compute),
    "slow-file-server": read_slowly,
    "slow-loader": in_process(in_thread(read_slowly)),
    "long-save": write_model,
    "save-in-thread": in_thread(write_model),
    "sharded-save": in_thread(write_shards),
    "printing": print_slowly,
    "printing-child": in_shell("echo copied one more"),
    "caught-error": caught_error,
    "back-off": lambda: time.sleep(SECONDS / 8),
    "lost-logger": lost_logger,
}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dead_worker():
    context = multiprocessing.get_context("fork")
    batches = context.Queue()
    context.Process(target=die).start()
    batches.get()


def dead_thread():
    beside(lambda: 1 / 0)
    queue.Queue().get()


def crash(error):
    beside(forever, daemon=False)
    error()


def exit_with_error():
    print("RuntimeError: the batch is empty")
    sys.exit(1)


HANGS = {
    "dead-worker": dead_worker,
    "dead-pool-worker": lambda: multiprocessing.get_context("fork").Pool(1).apply(die),
    "dead-thread": dead_thread,
    "crash": lambda: crash(lambda: 1 / 0),
    "failed-exit": lambda: crash(exit_with_error),
    "deadlock": forever,
    "silent-server": lambda: receive(served(lambda connection: forever())),
    "polling": lambda: [time.sleep(0.1) for _ in iter(lambda: os.path.exists("never"), True)],
    "hung-child": lambda: subprocess.run(["sleep", "9999"]),
    "skipped-collective": lambda: meet("another"),
    "idle-rank": lambda: time.sleep(9999),
    "exit": lambda: beside(forever, daemon=False),
}


def chatter():
    def talk(last_line):
        with open("monitor.log", "a", buffering=1) as log:
            while True:
                with open("/proc/meminfo") as memory:
                    memory.read()
                for file in (log, sys.stdout):
                    file.write(f"INFO monitor: still connected\n{last_line}")
                time.sleep(2 * GAP)

    subprocess.Popen(["sh", "-c", f"while sleep {2 * GAP}; do echo synced; done"])
    beside(talk, line + "\n")


def meet(name):
    if os.environ.get("GLOO") and os.environ["WORLD_SIZE"] == "2":
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=__import__("datetime").timedelta(hours=2))
        dist.recv(sys.modules["torch"].zeros(1), 1) if name == "another" else dist.barrier()
    elif os.environ["WORLD_SIZE"] == "2":
        runpy.run_path("like/torch/distributed/distributed_c10d.py")["barrier"](name, spins=name != "start")


def train(steps, total):
    global line
    for step in steps if RANK == 0 else ():
        print(line := f"step {step}/{total} loss {3 - step / 100:.2f}")
        time.sleep(0.05)
    if RANK == 0:
        with open(f"{RUN_DIR}/step_{steps[-1]}.ckpt", "w") as file:
            file.write("weights")


meet("start")
if KIND == "pause":
    for turn, name in enumerate(NAMES):
        train(range(3 * turn + 1, 3 * turn + 4), 3 * len(NAMES) + 1)
        if RANK == 0:
            print("pause:", name)
            PAUSES[name]()
        meet(name)
    train([3 * len(NAMES) + 1], 3 * len(NAMES) + 1)
else:
    name, _, chatty = NAMES[int(os.environ["CR_ATTEMPT"]) - 1].partition("+")
    train(range(1, 6), 5 if name == "exit" else 9)
    if RANK == 0:
        if chatty:
            chatter()
        HANGS[name]()
    meet(name)
