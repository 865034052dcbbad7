"""Resumes llm.c on shards of unequal size, with the same batches in the same order and no change to llm.c.

Each rank shuffles the shards at every epoch, and a shard's batches when it opens it, from one Mersenne Twister.

It asserts that the shard in which a rank was saved has as many batches as the one that the rank opens first, and sizes
a buffer by that count. So a resuming rank is given its shards as links, listed with a longest one in the place that it
opens first, and a copy of its state file with that count, and with its order of shards in terms of that list.

`-y 1` loads the files with the highest number, and takes the step from inside them. So the copies lie beside the
checkpoint under COPY_NUMBER, until there is a newer one.
"""

import glob
import os
import random
import struct
from collections.abc import Iterator
from shlex import quote
from typing import NamedTuple

from containerrun.trainers.files import File
from containerrun.trainers.llmc.files import GENERATOR_BYTES, Loader

_SEED = 42
_STATE_WORDS = 624


def batches_in(tokens: int, micro_batch: int) -> int:
    return (tokens - 1) // micro_batch


def _generator(rank: int) -> random.Random:
    """Returns a rank's Mersenne Twister. Python has the same generator as llm.c, but seeds it in another way."""
    words = [_SEED + rank]
    for i in range(1, _STATE_WORDS):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + i) & 0xFFFFFFFF)
    generator = random.Random(0)
    generator.setstate((3, (*words, _STATE_WORDS), None))
    return generator


def epoch_order(batches: list[int], rank: int, read: int = 0) -> list[int]:
    """Returns the order of the shards in a rank's epoch after `read` batches. `batches` has each shard's count."""
    generator, order = _generator(rank), list(range(len(batches)))
    for epoch in range(max(0, read - 1) // sum(batches) + 1):
        for count in batches if epoch else ():
            generator.getrandbits(32 * (count - 1))  # what shuffling a shard's batches has used up
        for i in range(len(order) - 1, 0, -1):
            j = generator.getrandbits(32) % (i + 1)
            order[i], order[j] = order[j], order[i]
    return order


COPY_NUMBER = "99999999"
REMOVE_COPIES = f"rm -f DONE_{COPY_NUMBER}.* model_{COPY_NUMBER}.bin state_{COPY_NUMBER}_*.bin"
_LINKS = ".shards"


class RankResume(NamedTuple):
    state: File
    saved: Loader
    listing: list[int]
    """The shards in the order in which the rank is to find them."""
    order: list[int]
    """The epoch's order, as places in that listing."""
    first_batches: int

    @property
    def needs_copy(self) -> bool:
        return (tuple(self.order), self.first_batches) != (self.saved.order, self.saved.batches)

    @property
    def links(self) -> str:
        """The folder, within -o, that has its listing. Empty if the shards' own order will do."""
        moved = [f"{place}is{shard}" for place, shard in enumerate(self.listing) if place != shard]
        return f"{_LINKS}/{'_'.join(moved[:16])}" if moved else ""

    @property
    def shard(self) -> int:
        """The one in which it was saved."""
        return self.listing[self.order[self.saved.position]]


def _listing(batches: list[int], ranks: range) -> list[int]:
    """Lists the shards, with the longest ones moved to the places that these ranks open first."""
    listing, free = list(range(len(batches))), set(range(len(batches)))
    for first in dict.fromkeys(epoch_order(batches, rank)[0] for rank in ranks):
        longest = max(free, key=lambda place: (batches[listing[place]], place == first, -place))
        listing[first], listing[longest] = listing[longest], listing[first]
        free.remove(first)
    return listing


def rank_resumes(
    saved: list[tuple[File, Loader]], batches: list[int], batches_read: int, *, one_listing: bool
) -> Iterator[RankResume]:
    """Yields what each rank needs to resume. `one_listing` is for ranks that share a command line (mpirun)."""
    common = _listing(batches, range(len(saved))) if one_listing else []
    for rank, (state, loader) in enumerate(saved):
        listing = common or _listing(batches, range(rank, rank + 1))
        places = {shard: place for place, shard in enumerate(listing)}
        # An attempt that was itself resumed has saved places in the listing already, and a first one the shards.
        is_listed = [listing[place] for place in loader.order] == epoch_order(batches, rank, batches_read)
        order = list(loader.order) if is_listed else [places[shard] for shard in loader.order]
        yield RankResume(state, loader, listing, order, batches[listing[epoch_order(batches, rank)[0]]])


def pattern_words(resume: RankResume, output_folder: str) -> list[str]:
    return ["-i", f"{glob.escape(output_folder)}/{resume.links}/*"] if resume.links else []


def _copy_line(resume: RankResume) -> str:
    state, saved = quote(os.path.basename(resume.state.path)), resume.saved
    indexes = 4 * saved.batches
    start = resume.state.size - GENERATOR_BYTES - indexes - 8 - 4 * len(saved.order)
    counts = struct.pack(f"<{len(resume.order)}IQ", *resume.order, resume.first_batches)
    escaped = "".join(f"\\{byte:03o}" for byte in counts)
    parts = [
        f"head -c {start} {state}",
        f"printf '{escaped}'",
        f"tail -c {indexes + GENERATOR_BYTES} {state} | head -c {indexes}",
        f"head -c {4 * resume.first_batches - indexes} /dev/zero",
        f"tail -c {GENERATOR_BYTES} {state}",
    ]
    return "; ".join(parts)


def preparing_lines(resumes: list[RankResume], shards: list[str], step: int, modified: float) -> list[str]:
    """Returns shell lines for the folder -o. `shards` are paths as the ranks see them."""
    lines = []
    for links, listing in {resume.links: resume.listing for resume in resumes if resume.links}.items():
        lines.append(f"rm -rf {links}; mkdir -p {links}")
        # A relative path starts at the working directory of whichever rank follows the link.
        targets = (os.path.join("/proc/self/cwd", shards[shard]) for shard in listing)
        lines += [f"ln -s {quote(target)} {links}/{place:07}" for place, target in enumerate(targets)]
    if not any(resume.needs_copy for resume in resumes):
        return [*lines, REMOVE_COPIES]
    # Nodes that share the folder make the copies once.
    done = f"DONE_{COPY_NUMBER}.{step}.{modified:.6f}"
    lines += [f"[ ! -e {done} ] || exit 0", REMOVE_COPIES, f"ln -s model_{step:08}.bin model_{COPY_NUMBER}.bin"]
    for rank, resume in enumerate(resumes):
        state, copy = quote(os.path.basename(resume.state.path)), f"state_{COPY_NUMBER}_{rank:05}.bin"
        make = f"{{ {_copy_line(resume)}; }} >{copy}" if resume.needs_copy else f"ln -s {state} {copy}"
        lines.append(f"if [ -e {state} ]; then {make}; fi")
    return [*lines, f": >{done}"]
