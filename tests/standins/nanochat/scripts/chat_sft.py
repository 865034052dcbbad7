import argparse

from nanochat.common import produce, stage
from nanochat.training import train

parser = argparse.ArgumentParser()
parser.add_argument("--device-batch-size", type=int)
parser.add_argument("--run")
parser.parse_args()

with stage("sft", needs=["base.pt", "identity_conversations.jsonl"]):
    train()
    produce("sft.pt")
