"""Checks the nodes before a start: their runtimes and GPUs, and on other hosts their files too."""

import glob
import os
from shlex import join, quote

from containerrun.backends.direct.node_set import NodeSet
from containerrun.errors import Error, Findings, Unreachable
from containerrun.gpu.cards import Wanted
from containerrun.gpu.nvml import NoDriver
from containerrun.machines import gpu_health
from containerrun.nodes.node import Node
from containerrun.nodes.probes import check_run_root, check_tmp
from containerrun.parallel import in_parallel
from containerrun.plan.data.shards import Scan, is_pinned
from containerrun.plan.paths import parse_mount
from containerrun.text import some
from containerrun.trainers.token_files import MEGATRON, index_of


def _missing(node: Node, paths: list[str]) -> list[str]:
    listed = node.machine.sh("\n".join(f"[ -e {quote(path)} ] || echo {n}" for n, path in enumerate(paths)) or "true")
    return [paths[int(number)] for number in listed.split()]


def _missing_indexes(node: Node, scan: Scan) -> list[str]:
    paths = [index_of(shard.path) for shard in scan.shards if shard.kind.startswith(MEGATRON)]
    return _missing(node, [os.path.join(node.plan.config.workspace, path) for path in paths]) if paths else []


def check_shards(node: Node, scans: dict[str, Scan], findings: Findings) -> None:
    """A host must have the shards that were counted here, and where the ranks expand the pattern, no others."""
    config, machine = node.plan.config, node.machine
    where = f"on {machine.host}"
    for split, scan in scans.items():
        paths = join(["printf", "%s\\0", *(shard.path for shard in scan.shards)])
        script = f"cd {quote(config.workspace)}; {paths} | xargs -0 stat -L -c '%s %n' -- 2>/dev/null; true"
        found = set(machine.sh(script, 300).split("\n"))
        if wrong := [shard.path for shard in scan.shards if f"{shard.size} {shard.path}".split("\n")[0] not in found]:
            findings.add(f"{where}: data.{split}: {some(wrong)}: missing, or of another size. Copy the shards there.")
        elif indexes := _missing_indexes(node, scan):
            findings.add(f"{where}: data.{split}: {some(indexes)}: missing. Copy each .idx there with its .bin.")
        elif config.data and scan.sound and not is_pinned(config.data):
            pattern = os.path.join(glob.escape(config.workspace), getattr(config.data, split))
            if extra := [file.path for file in machine.glob(pattern) if not os.path.exists(file.path)]:
                findings.add(f"{where}: data.{split}: {some(extra)}: only there. Remove them, or set data.pin = true.")


def _check_files(node: Node, scans: dict[str, Scan], findings: Findings) -> None:
    plan, machine, where = node.plan, node.machine, f"on {node.machine.host}"
    config = plan.config
    if not config.snapshot and _missing(node, [config.workspace]):
        raise Error(f"workspace: {config.workspace} does not exist. It must be on every host, at the same path.")
    commit = machine.sh(f"git -C {quote(config.workspace)} rev-parse --verify -q HEAD 2>/dev/null || true").strip()
    if commit != plan.git_commit and not config.snapshot:
        findings.warn(
            f"{where}: the workspace is at commit {commit[:10] or 'none'}, not {plan.git_commit[:10] or 'none'}."
        )
    mounts = [parse_mount(config.workspace, text).source for text in config.mounts] if node.container_stages else []
    needed = {"requires": config.requires, "mounts": mounts, "--from-checkpoint": [plan.from_checkpoint]}
    needed["previous_checkpoint"] = [plan.previous_checkpoint] * plan.uses_previous_checkpoint
    for key, paths in needed.items():
        missing = _missing(node, [path for path in paths if path])
        if missing := [path for path in missing if key != "requires" or not machine.glob(path)]:
            findings.add(f"{where}: {key}: {some(missing)} is not there. Copy it to the same path.")
    check_shards(node, scans, findings)
    check_run_root(machine, plan)


def check_node(node: Node, gpus: Wanted, scans: dict[str, Scan]) -> Findings:
    findings = Findings()
    if node.machine.host:
        with findings.collect(), node.named():
            _check_files(node, scans, findings)
        if findings.is_cut_off:
            return findings
    for stage in node.container_stages:
        with findings.collect(), node.named():
            node.runtime(stage.runtime).check(stage, findings)
    if gpus or any(not stage.runtime_kind.has_engine and "TMPDIR" not in stage.env for stage in node.plan.stages):
        with findings.collect(), node.named():
            check_tmp(node.machine, takes_gpus=bool(gpus))
    if gpus:
        with findings.collect(), node.named():
            where = f"on {node.machine.host}: " * bool(node.machine.host)
            _, count = gpu_health.candidates(
                node.machine, node.plan.config, gpus, lambda text: findings.warn(where + text)
            )
            ranks = node.plan.main_stage.ranks_per_node
            if gpus == "all" and node.rank and count < ranks:
                raise Error(f'gpus: "all" is {count} here, but node 0 has {ranks} ranks. Give a count.')
    return findings


def check_nodes(nodes: NodeSet, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool) -> None:
    """Check every node. If `lenient`, what cannot be reached is marked as not checked, and is not a problem."""
    for found in in_parallel(lambda node: check_node(node, gpus, scans), nodes):
        findings.warnings += found.warnings
        for problem in found.problems:
            if lenient and isinstance(problem, Unreachable | NoDriver):
                findings.unchecked.append(str(problem))
            else:
                findings.add(problem)
