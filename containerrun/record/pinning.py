"""Records a run's shards, and makes the links that pin them."""

import os

import msgspec

from containerrun.plan.bind import Binding
from containerrun.plan.data.selection import Selection
from containerrun.plan.data.shards import Scan, is_pinned
from containerrun.plan.paths import is_within
from containerrun.record.layout import RunDir, write_whole
from containerrun.trainers.token_files import MEGATRON, index_of


def write_seen(run: RunDir, selection: Selection) -> None:
    """Store the shards that the run's model will have seen. They count only once the run is promoted."""
    if selection.seen is not None:
        write_whole(run.seen_shards, msgspec.json.Encoder().encode_lines(selection.seen))


def write_shards(run: RunDir, scans: dict[str, Scan], table: str) -> None:
    """Write shards.tsv, and the links that pin the data."""
    plan = run.plan
    write_whole(run.shards, table)
    if not (plan.config.data and is_pinned(plan.config.data)):
        return
    workspace, view = run.data_folder, Binding(plan, plan.main_stage, run.facts(1, "")).view
    for split, scan in scans.items():
        folder = run.pinned / split
        folder.mkdir(parents=True, exist_ok=True)
        for name in os.listdir(folder):
            (folder / name).unlink()
        # Within the workspace a relative link holds on the host and in a container alike.
        real_folder, real_workspace = os.path.realpath(folder), os.path.realpath(workspace)
        up = os.path.relpath(real_workspace, real_folder) if is_within(real_folder, real_workspace) else None
        names = [os.path.basename(shard.path) for shard in scan.shards]
        numbered = len(set(names)) < len(names) or any(name.startswith(".") for name in names)
        for number, (shard, name) in enumerate(zip(scan.shards, names, strict=True)):
            path = os.path.normpath(os.path.join(workspace, shard.path))
            target = up + path[len(workspace) :] if up and is_within(path, workspace) else view.inside(path)
            os.symlink(target, link := os.path.join(folder, f"{number:07}_{name}" if numbered else name))
            if shard.kind.startswith(MEGATRON):
                os.symlink(index_of(target), index_of(link))
