"""Starting llm.c's train_gpt2cu, which takes its rank from flags."""

from containerrun.launchers.base import Launcher, Topology


def flag_words(argv: list[str]) -> list[str]:
    """The argv from its first flag on: a wrapper or an interpreter may come before."""
    return argv[next((i for i, word in enumerate(argv) if i and word.startswith("-")), len(argv)) :]


def flags_of(argv: list[str]) -> dict[str, str]:
    words = flag_words(argv)
    return dict(zip(words[::2], words[1::2], strict=False))


class Llmc(Launcher):
    def rank_argv(self, words: list[str], launcher_args: list[str], topology: Topology, rank: str) -> list[str]:
        given = flags_of(words)
        method = given.get("-pi", "fs" if topology.sync_dir else "tcp")
        ours = {"-y": "1" if topology.resuming else "0", "-pi": method}
        if method == "fs":
            ours["-pf"] = topology.sync_dir
        elif method == "tcp":
            ours["-ps"] = topology.master_addr
        ours |= {"-pn": str(topology.world_size), "-pg": str(topology.ranks_per_node), "-pr": rank}
        if topology.resuming and given.get("-y") != "1":
            given.pop("-y", None)  # the last repeat wins, and `-y 0` would silently start afresh
        return words + [word for flag, value in ours.items() if flag not in given for word in (flag, value)]
