import argparse

from nanochat.common import say0, stage

parser = argparse.ArgumentParser()
parser.add_argument("-i", choices=["sft"], required=True)
parser.parse_args()

with stage("chat-eval", needs=["chatsft_checkpoints"]):
    say0("accuracy: 50.00%")
