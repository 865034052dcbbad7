"""llm.c's order of shards, which decides whether it can resume.

Each rank shuffles the shards at every epoch, and a shard's batches when it opens it, from one Mersenne Twister.
On resuming it asserts that the shard it was saved in has as many batches as the one that it opens first.
"""

import random
from collections.abc import Iterator

_SEED = 42
_STATE_WORDS = 624


def batches_in(tokens: int, micro_batch: int) -> int:
    return (tokens - 1) // micro_batch


def _generator(rank: int) -> random.Random:
    """Python's generator is the same one, but is seeded in another way."""
    words = [_SEED + rank]
    for i in range(1, _STATE_WORDS):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + i) & 0xFFFFFFFF)
    generator = random.Random(0)
    generator.setstate((3, (*words, _STATE_WORDS), None))
    return generator


def shards_opened(batches: list[int], rank: int) -> Iterator[int]:
    """The indexes of the shards that a rank reads, epoch after epoch. `batches` has each shard's count."""
    generator, order = _generator(rank), list(range(len(batches)))
    while True:
        for i in range(len(order) - 1, 0, -1):
            j = generator.getrandbits(32) % (i + 1)
            order[i], order[j] = order[j], order[i]
        for shard in order:
            yield shard
            generator.getrandbits(32 * (batches[shard] - 1))  # what shuffling its batches uses up


def resumable_steps(steps: list[int], batches: list[int], ranks: int, batches_a_step: int) -> list[int]:
    """Those of the ascending `steps` whose checkpoints every rank will accept."""
    for rank in range(ranks):
        opened = shards_opened(batches, rank)
        first = current = read = batches[next(opened)]
        accepted = []
        for step in steps:
            while read < step * batches_a_step:  # the next shard is opened only when a batch of it is needed
                current = batches[next(opened)]
                read += current
            if current == first:
                accepted.append(step)
        steps = accepted
    return steps
