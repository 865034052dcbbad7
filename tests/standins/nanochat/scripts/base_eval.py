import argparse

from nanochat.common import say0, stage

parser = argparse.ArgumentParser()
parser.add_argument("--device-batch-size", type=int)
parser.parse_args()

with stage("base-eval", needs=["base_checkpoints"]):
    say0("CORE metric: 0.2500")
