"""The shard baseline: add up the token counts in the headers that a pattern matches, and check nothing."""

import glob
import struct
import sys


def tokens_in(path: str) -> int:
    with open(path, "rb") as shard:
        return struct.unpack("<256i", shard.read(1024))[2]


if __name__ == "__main__":
    print(sum(map(tokens_in, sorted(glob.glob(sys.argv[1])))))
