import argparse

from nanochat.common import ALL_SHARDS, BASE_DIR, shard, stage
from nanochat.training import train

parser = argparse.ArgumentParser()
parser.add_argument("--depth", type=int, default=20)
parser.add_argument("--target-param-data-ratio", type=float)
parser.add_argument("--device-batch-size", type=int)
parser.add_argument("--fp8", action="store_true")
parser.add_argument("--run")
parser.add_argument("--model-tag")
parser.add_argument("--num-iterations", type=int, default=5)
parser.add_argument("--save-every", type=int, default=-1)
parser.add_argument("--resume-from-step", type=int, default=-1)
args = parser.parse_args()

with stage("pretrain", needs=["tokenizer.pkl", shard(ALL_SHARDS - 1)]):
    folder = BASE_DIR / "base_checkpoints" / (args.model_tag or f"d{args.depth}")
    train(folder, args.num_iterations, args.save_every, args.resume_from_step)
