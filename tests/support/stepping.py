"""A loop without torch that saves only on request, for tests of stops that a scheduler makes."""

import re

from support.waiting import wait_until

LOOP = """
import os, pickle, time
folder, resumed = os.environ["CR_RUN_DIR"], os.environ["CR_CHECKPOINT"]
step = pickle.load(open(resumed, "rb")) if resumed else 0
while True:
    time.sleep(0.1)
    step += 1
    print("step", step, "loss 1.0 in attempt", os.environ["CR_ATTEMPT"])
    if os.path.exists(os.environ.get("CR_SAVE_REQUEST", "")):
        time.sleep(float(os.environ.get("SAVE_SECONDS", 0)))
        with open(f"{folder}/rank{os.environ['CR_RANK']}_{step}.pkl", "wb") as file:
            pickle.dump(step, file)
        os.remove(os.environ["CR_SAVE_REQUEST"])
"""
KEYS = {"checkpoint_glob": "${run_dir}/rank0_*.pkl", "resumes_itself": True}


def await_steps(read_log, attempt, timeout_s=200):
    """Wait for ten steps of that attempt, and check that none has been done twice or left out."""
    wait_until(lambda: read_log().count(f"in attempt {attempt}\n") >= 10, read_log, timeout_s)
    steps = [int(step) for step in re.findall(r"step (\d+) loss", read_log())]
    assert steps == list(range(1, len(steps) + 1))
