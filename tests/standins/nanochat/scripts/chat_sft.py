import argparse

from nanochat.common import BASE_DIR, stage
from nanochat.training import train

parser = argparse.ArgumentParser()
parser.add_argument("--run")
parser.parse_args()

with stage("sft", needs=["base_checkpoints"]):
    tag = max(folder.name for folder in (BASE_DIR / "base_checkpoints").iterdir())
    train(BASE_DIR / "chatsft_checkpoints" / tag, shows_total=False)
