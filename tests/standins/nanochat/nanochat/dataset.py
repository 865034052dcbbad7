import argparse

from .common import FIRST_SHARDS, produce, say, shard, stage

parser = argparse.ArgumentParser()
parser.add_argument("-n", type=int, required=True)
count = parser.parse_args().n

with stage("first-shards" if count <= FIRST_SHARDS else "download"):
    for index in range(count):
        produce(shard(index))
    say(f"Downloaded {count} shards")
