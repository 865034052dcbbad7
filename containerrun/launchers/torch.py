"""torchrun and accelerate. Each starts our rank wrapper as its worker, which then starts the user's script.

Where torchrun's options allow it, nodes/scripts/ranks.sh takes its place.

The script's arguments never pass through the launcher. The first worker that fails ends the attempt, whatever
`--max-restarts` says. `--rdzv-backend=static` in `launcher_args` asks for torchrun's own process.
"""

import re

from containerrun.config.scripts import PYTHON
from containerrun.launchers.base import Launcher, Topology

_MODULE = ("-m", "--module")
_NO_PYTHON = ("--no-python", "--no_python")
_COUNT, _ANY = "[1-9][0-9]*", "[^-].*"
_WITHOUT_AGENT = {
    **dict.fromkeys(["standalone", "no-python"], ""),
    **dict.fromkeys(["nnodes", "nproc-per-node"], _COUNT),
    **dict.fromkeys(["node-rank", "max-restarts"], f"0|{_COUNT}"),
    **dict.fromkeys(["master-addr", "master-port", "role", "rdzv-id"], _ANY),
    "monitor-interval": "[0-9.]+",
}
"""The options that need no process of torchrun's, and the values with which they do not."""


def _named(launcher_args: list[str]) -> set[str]:
    return {word.partition("=")[0].lstrip("-").replace("_", "-") for word in launcher_args if word.startswith("--")}


def _combined(ours: dict[str, object], launcher_args: list[str]) -> list[str]:
    """Returns our flags, without those that the user overrides, followed by the user's."""
    named = _named(launcher_args)
    kept = [(flag, value) for flag, value in ours.items() if flag.replace("_", "-") not in named]
    words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in kept]
    return words + [word for word in launcher_args if word not in _MODULE + _NO_PYTHON]


def _plain_options(words: list[str]) -> dict[str, str] | None:
    """Reads torchrun's options. None if one needs torchrun, or is a mistake that it should report."""
    options, rest = {}, iter(words)
    for word in rest:
        flag, has_value, value = word.partition("=")
        name = flag.removeprefix("--").replace("_", "-")
        if not flag.startswith("--") or name not in _WITHOUT_AGENT:
            return None
        options[name] = next(rest, "") if _WITHOUT_AGENT[name] and not has_value else value
        if not re.fullmatch(_WITHOUT_AGENT[name], options[name]):
            return None
    return options


class Torchrun(Launcher):
    def rank_argv(self, words: list[str], launcher_args: list[str], topology: Topology, rank: str) -> list[str]:
        if any(flag in launcher_args for flag in _NO_PYTHON):
            return words
        if re.fullmatch(PYTHON, words[0]):
            words = words[1:]
        if any(flag in launcher_args for flag in _MODULE):
            words = ["-m", *words]
        # torchrun's own command line needs a `--` after the script, and the script never sees it.
        end = 2 if words[:1] == ["-m"] else 1
        return ["python", "-u", *words[:end], *words[end + (words[end : end + 1] == ["--"]) :]]

    def node_argv(self, launcher_args: list[str], topology: Topology) -> list[str]:
        ours: dict[str, object] = {"nnodes": topology.nodes, "nproc_per_node": topology.ranks_per_node}
        if "standalone" not in _named(launcher_args):
            ours |= {"node_rank": topology.node_rank}
            ours |= {"master_addr": topology.master_addr, "master_port": topology.master_port}
        if "rdzv-backend" in _named(launcher_args):
            ours["rdzv_endpoint"] = f"{topology.master_addr}:{topology.master_port}"
        return ["torchrun", *_combined(ours, launcher_args), "--no_python"]

    def torchrun_variables(self, launcher_args: list[str], topology: Topology) -> dict[str, str]:
        program, *words = self.node_argv(launcher_args, topology)
        if program != "torchrun" or not (options := _plain_options(words)):
            return {}
        nodes, each = options["nnodes"], options["nproc-per-node"]
        return {
            "MASTER_ADDR": options.get("master-addr", topology.master_addr),
            "MASTER_PORT": options.get("master-port", topology.master_port),
            **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(int(nodes) * int(each))),
            "LOCAL_WORLD_SIZE": each,
            "GROUP_RANK": options.get("node-rank", "0"),
            "GROUP_WORLD_SIZE": nodes,
            "ROLE_NAME": options.get("role", "default"),
            # With --standalone it is unique, which ranks.sh sees to.
            "TORCHELASTIC_RUN_ID": "" if "standalone" in options else options.get("rdzv-id", "none"),
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": options.get("max-restarts", "0"),
            "TORCHELASTIC_USE_AGENT_STORE": "False",  # so rank 0 serves the store
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        }

    def args_problem(self, launcher_args: list[str], nodes: int) -> str | None:
        if nodes > 1 and "standalone" in _named(launcher_args):
            return "--standalone is for one node, and several would wait for each other for ever. Remove it."
        return None

    def script(self, argv: list[str]) -> str | None:
        return [*argv, ""][2] if argv[:2] == ["python", "-u"] else None


class Accelerate(Torchrun):
    def node_argv(self, launcher_args: list[str], topology: Topology) -> list[str]:
        ours: dict[str, object] = {
            "num_machines": topology.nodes,
            "num_processes": topology.world_size,
            "machine_rank": topology.node_rank,
            "main_process_ip": topology.master_addr,
            "main_process_port": topology.master_port,
            "rdzv_backend": "static",
        }
        if topology.nodes > 1:
            # Otherwise DeepSpeed reaches the other nodes itself, by pdsh, and writes the environment to a file.
            ours["deepspeed_multinode_launcher"] = "standard"
        modes = {"config-file", "cpu", "tpu", "use-deepspeed", "use-fsdp", "use-megatron-lm"}
        if topology.world_size > 1 and not modes & _named(launcher_args):
            ours["multi_gpu"] = True
        # Any other gpu_ids, in a config file or in the user's words, would overwrite CUDA_VISIBLE_DEVICES.
        return ["accelerate", "launch", *_combined(ours, launcher_args), "--gpu_ids=all", "--no_python"]
