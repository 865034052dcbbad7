"""Pre-flight on the nodes: runtimes, GPUs, images, and on other hosts the files too."""

import glob
import os
from shlex import join, quote

from containerrun.backends.base import in_parallel
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.errors import Error, Findings, Unreachable
from containerrun.gpu.cards import Wanted
from containerrun.gpu.nvml import NoDriver
from containerrun.nodes.node import Node, gpu_candidates
from containerrun.nodes.runtimes.base import Image, image_name
from containerrun.plan.paths import parse_mount
from containerrun.plan.shards import Progress, Scan, is_pinned
from containerrun.record.processes import this_host
from containerrun.text import size, some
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
    if _missing(node, [config.workspace]):
        raise Error(f"workspace: {config.workspace} does not exist. It must be on every host, at the same path.")
    commit = machine.sh(f"git -C {quote(config.workspace)} rev-parse --verify -q HEAD 2>/dev/null || true").strip()
    if commit != plan.git_commit:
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
    nearest = f'd={quote(config.run_root)}; until [ -e "$d" ]; do d=$(dirname "$d"); done'
    free = machine.sh(f'{nearest}; [ ! -w "$d" ] || stat -f -c "%a %S" "$d"').split()
    if not free:
        findings.add(f"{where}: run_root: cannot write in {config.run_root}. Choose another, or mend its permissions.")
    elif (room := int(free[0]) * int(free[1])) < config.min_free_disk:
        findings.add(
            f"{where}: min_free_disk: it is {size(config.min_free_disk)}, but {size(room)} is free. Make room."
        )


def _check_node(node: Node, gpus: Wanted, scans: dict[str, Scan]) -> Findings:
    findings = Findings()
    if node.machine.host:
        with findings.collect(), node.named():
            _check_files(node, scans, findings)
        if any(isinstance(problem, Unreachable) for problem in findings.problems):
            return findings
    for stage in node.container_stages:
        with findings.collect(), node.named():
            node.runtime(stage.runtime).check(stage, findings)
    if gpus:
        with findings.collect(), node.named():
            count = gpu_candidates(node.machine, node.plan.config, gpus)[1]
            ranks = node.plan.main_stage.ranks_per_node
            if gpus == "all" and node.rank and count < ranks:
                raise Error(f'gpus: "all" is {count} here, but node 0 has {ranks} ranks. Give a count.')
    return findings


def check_nodes(
    executor: DirectExecutor, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool
) -> None:
    """If `lenient`, what cannot be reached is marked as not checked, and is not a problem."""
    for found in in_parallel(lambda node: _check_node(node, gpus, scans), executor.nodes.values()):
        findings.warnings += found.warnings
        for problem in found.problems:
            if lenient and isinstance(problem, Unreachable | NoDriver):
                findings.unchecked.append(str(problem))
            else:
                findings.add(problem)


def get_images(executor: DirectExecutor, pinned: dict[str, dict[str, str]], progress: Progress) -> dict[str, Image]:
    """Have the same images on every node. `pinned` holds an earlier attempt's ids, by image and host."""
    first = executor.nodes[executor.plan.nodes[0]]

    def get(node: Node) -> None:
        for stage in node.container_stages:
            name, runtime = image_name(stage), node.runtime(stage.runtime)
            wanted = pinned.get(name, {}).get(node.machine.host or this_host(), "")
            if stage.dockerfile and node is not first:
                here = runtime.find_image(stage, wanted)
                if not here or here.content != first.images[name].content:
                    progress(f"copying the image to {node.machine.host}")
                    runtime.copy_image(stage, first.runtime(stage.runtime))
            if node.get_image(stage, progress, wanted).id != (wanted or node.images[name].id):
                raise Error(
                    f"--resume: the run's image {name} ({wanted[:19]}) is gone. Start a new run from its checkpoint."
                )

    if any(stage.dockerfile for stage in first.container_stages):
        with first.named():
            get(first)
    executor.on_each(get)
    for node in executor.nodes.values():
        for name, image in node.images.items():
            if image.content != first.images[name].content:
                hosts = f"{first.machine.host} and {node.machine.host}"
                raise Error(f"image: {name} differs between {hosts}. Pull it again on both.")
    return first.images
