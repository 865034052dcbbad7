"""A barrier in a file that has torch's name, so that its stack reads like a collective's, with no import of torch."""

import os
import time


def barrier(name, spins):
    marks = [f"{os.environ['CR_RUN_DIR']}/{os.environ['CR_ATTEMPT']}.{name}.{rank}" for rank in range(2)]
    open(marks[int(os.environ["RANK"])], "w").close()
    while not all(map(os.path.exists, marks)):
        until = time.process_time() + 0.02 * spins  # NCCL takes a whole core, and a tenth shows as well
        while time.process_time() < until:
            pass
        time.sleep(0.2)
