"""One weight, trained with nanoGPT's settings (see configurator.py), progress lines and way of saving."""

import filecmp
import os
import pickle
import signal
import sys
import time
import zipfile
from pathlib import Path

from configurator import override

out_dir = "out"
init_from = "scratch"
max_iters = 600000
eval_interval = 2000
gradient_accumulation_steps = 5 * 8
dropout = 0.0
always_save_checkpoint = True
device = "cuda"
config_keys = list(globals())
override(globals())

if int(os.environ.get("RANK", -1)) != -1:
    sys.exit("RuntimeError: Distributed package doesn't have NCCL built in")
saved, backup = Path(out_dir, "ckpt.pt"), Path(out_dir, "backup_ckpt.pt")
saved.parent.mkdir(parents=True, exist_ok=True)
state = {"iter_num": 0, "weight": 0.0}
if init_from == "resume":
    with zipfile.ZipFile(saved) as archive:
        state = pickle.loads(archive.read("ckpt/data.pkl"))
    print(f"Resuming training from {out_dir} at {state['iter_num']}")


def die(knob):
    knob.unlink()
    sys.stdout.flush()
    os.kill(os.getpid(), signal.SIGKILL)


for step in range(state["iter_num"], max_iters + 1):
    loss = (state["weight"] - 2) ** 2
    if step % eval_interval == 0:
        print(f"step {step}: train loss {loss:.4f}, val loss {loss + 1:.4f}")
        if (knob := Path(f"kill.save.{step}")).exists():
            while saved.exists() and not (backup.exists() and filecmp.cmp(saved, backup, shallow=False)):
                filecmp.clear_cache()
                time.sleep(0.02)
            saved.write_bytes(b"PK\3\4" + bytes(60))
            die(knob)
        if step:
            with zipfile.ZipFile(saved, "w") as archive:
                archive.writestr("ckpt/data.pkl", pickle.dumps(state | {"iter_num": step}, 2))
    if (knob := Path(f"kill.step.{step}")).exists():
        die(knob)
    state["weight"] += 0.05 * (2 - state["weight"])
    print(f"iter {step}: loss {loss:.4f}, time 1.00ms, mfu -100.00%")
print(f"done, weight {state['weight']}")
