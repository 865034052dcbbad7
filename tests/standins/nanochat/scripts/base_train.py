import argparse

from nanochat.common import ALL_SHARDS, produce, shard, stage
from nanochat.training import train

parser = argparse.ArgumentParser()
parser.add_argument("--depth", type=int)
parser.add_argument("--target-param-data-ratio", type=float)
parser.add_argument("--device-batch-size", type=int)
parser.add_argument("--fp8", action="store_true")
parser.add_argument("--run")
parser.parse_args()

with stage("pretrain", needs=["tokenizer.pkl", shard(ALL_SHARDS - 1)]):
    train()
    produce("base.pt")
