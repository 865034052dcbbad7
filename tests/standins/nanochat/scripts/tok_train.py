from nanochat.common import FIRST_SHARDS, produce, shard, stage

with stage("tok-train", needs=[shard(FIRST_SHARDS - 1)]):
    produce("tokenizer.pkl")
