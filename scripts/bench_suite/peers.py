"""The commands with which the peers start the ranks. Each gets the GPUs, the workspace and the host's IPC."""

import json

from support.host import Word
from support.paths import provide

from bench_suite.workspace import IMAGE, RANKS, Workspace

_RANK = "/workspace/peer-rank"


def _docker_run(space: Workspace, *words: Word) -> list[Word]:
    common = ["--rm", "--gpus", "all", "--ipc", "host", "-w", "/workspace", "-e", "BENCH_DIR=meeting"]
    return ["docker", "run", *common, "-v", f"{space.dir}:/workspace", *words]


def bare(space: Workspace) -> list[Word]:
    """One container with one rank: the floor for anything that uses Docker."""
    return _docker_run(space, "-e", "RANK=0", IMAGE, _RANK)


def shell(space: Workspace) -> list[Word]:
    return _docker_run(space, IMAGE, "bash", "launcher.sh", RANKS, _RANK)


def torchrun(space: Workspace) -> list[Word]:
    torch = provide("torch")
    launcher = [torch / "bin/torchrun", "--nproc-per-node", RANKS, "--master-addr", "127.0.0.1", "--master-port", 29500]
    return _docker_run(space, "-v", f"{torch}:{torch}", "testbed/python", *launcher, "--no-python", _RANK)


def compose(space: Workspace) -> list[Word]:
    """One service a rank. Each launch makes new containers, as the other contenders' do."""

    def service(rank: int) -> dict[str, object]:
        gpu = {"device_ids": [str(rank)], "capabilities": ["gpu"]}
        return {
            "image": IMAGE,
            "command": [_RANK],
            "environment": {"RANK": rank, "BENCH_DIR": "meeting"},
            "volumes": [f"{space.dir}:/workspace"],
            "working_dir": "/workspace",
            "ipc": "host",
            "network_mode": "none",
            "deploy": {"resources": {"reservations": {"devices": [gpu]}}},
        }

    file = space.write("compose.json", json.dumps({"services": {f"rank{n}": service(n) for n in range(RANKS)}}))
    program = [provide("compose") / "bin/docker-compose", "-p", "bench", "-f", file]
    space.spawn(*program, "down").wait().expect(0)
    return [*program, "up", "--abort-on-container-failure"]
