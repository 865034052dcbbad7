"""Finds keys that contradict each other, or that need another key."""

import re
from collections.abc import Iterator

from containerrun import limits
from containerrun.config.schema import CLUSTERS, Stage
from containerrun.errors import Error, Findings, NodesNotPlaced, StartProblem
from containerrun.plan import beside, placing, promote_if
from containerrun.plan.beside import GpuCount
from containerrun.plan.bind import variable_name
from containerrun.plan.model import Plan, launcher_of, trainer_of
from containerrun.plan.paths import parse_mount
from containerrun.plan.usage import first_to_resume, has_known_checkpoints, stages_read
from containerrun.text import suggestion


def check(plan: Plan, findings: Findings, gpu_count: GpuCount) -> None:
    """Adds each problem to the findings, and raises at once only if no command could be built."""
    config, fatal = plan.config, Findings()
    for stage in plan.stages:
        where = f"stages.{stage.name}." if plan.pipeline else ""
        if bool(stage.command) == bool(stage.shell.strip()):
            fatal.add(f"{where}command: set exactly one of `command` and `shell`.")
        if plan.world_size(stage) > limits.RANKS:
            fatal.add(f"nodes: the run would have over {limits.RANKS:,} ranks. Lower nodes or ranks_per_node.")
        for problem in _stage_problems(plan, stage, gpu_count):
            findings.add(where + problem)
    for text in config.mounts:
        with fatal.collect():
            parse_mount(config.workspace, text)
    if plan.node_rank is not None and plan.node_rank not in range(config.nodes):
        fatal.add(f"--node-rank {plan.node_rank}: out of range. Give 0 to {config.nodes - 1}.")
    for found in (*_run_problems(plan), *_node_problems(plan), *_build_problems(plan)):
        findings.add(found)
    for found in placing.unclear_stages(plan, gpu_count):
        findings.add(found)
    if config.promote_if:
        with findings.collect("promote_if: "):
            promote_if.check(config.promote_if)
    if fatal.problems:
        findings.problems += fatal.problems
        findings.refuse()


def _stage_problems(plan: Plan, stage: Stage, gpu_count: GpuCount) -> Iterator[str]:
    if stage.runtime_kind.is_made_by_cluster and not stage.image:
        how = "Push the Dockerfile's image to a registry, and set" if stage.dockerfile else "Set"
        yield f'image: a pod needs one. {how} image = "NAME".'
    elif stage.runtime_kind.is_container and not (stage.image or stage.dockerfile):
        yield f'image: the {stage.runtime} runtime needs one. Set image or dockerfile, or runtime = "host".'
    if stage.image and stage.dockerfile:
        yield "image: set only one of `image` and `dockerfile`."
    if stage.runtime_kind.uses_image_files and stage.dockerfile:
        yield f"dockerfile: {stage.runtime.title()} cannot build one. Set image to an image file or a docker:// name."
    if problem := placing.pasted_cards_problem(plan, stage):
        yield problem
    elif stage.command and re.match(r"[A-Za-z_]\w*=", stage.command[0]):
        yield f"command: it starts by setting {stage.command[0].partition('=')[0]}. Move that to `env`, or use `shell`."
    if stage.shell and stage.launcher == "llmc":
        yield "shell: the llmc launcher reads the flags, so it needs `command`. Other lines go in `prelude`."
    if problem := launcher_of(stage).args_problem(stage.launcher_args, len(plan.span_of(stage))):
        yield f"launcher_args: {problem}"
    if stage.launcher_args and stage.launcher not in ("torchrun", "accelerate"):
        yield f"launcher_args: the {stage.launcher} launcher takes none. Move the words to `command`."
    if "CUDA_VISIBLE_DEVICES" in stage.env:
        yield "env.CUDA_VISIBLE_DEVICES: containerrun sets it. Choose the cards with `gpus`, as in gpus = [0, 1]."
    yield from beside.problems(plan, stage, gpu_count)
    if stage.background and stage.gpus and not stage.is_beside:
        yield "gpus: a background stage has no GPUs. Remove `gpus` or `background`."
    if gpu_count(stage.gpus) > gpu_count(plan.config.gpus):
        yield "gpus: a stage picks from the run's GPUs, and this is more than it has. Raise the run's `gpus`."
    elif isinstance(stage.gpus, list) and stage.gpus and not _among(stage.gpus, plan.config.gpus):
        yield "gpus: a stage can name only cards that the run names. Give a count, or list them in the run's `gpus`."
    earlier = [other.name for other in plan.stages[: plan.stages.index(stage)]]
    for name in stages_read(plan, stage):
        if name not in earlier:
            yield f"command: ${{stages.{name}.checkpoint}} is known only after stage {name}. Use it in a later one."
        elif not has_known_checkpoints(plan, plan.stage(name)):
            yield f"command: stage {name} has no checkpoints that we know of. Set `trainer` or checkpoint_glob on it."
    checks = trainer_of(stage).check_names
    for name in (name for name in stage.skip_checks if name not in checks):
        yield f"skip_checks: there is no check {name}. {suggestion(name, checks, 'A refusal prints its name.')}"
    for name in stage.wait_for:
        if name not in earlier:
            yield f"wait_for: no earlier stage is named {name}. {suggestion(name, earlier, 'Move that stage up.')}"


def _among(gpus: list[int | str], run_gpus: list[int | str] | int | str) -> bool:
    return run_gpus == "all" or (isinstance(run_gpus, list) and set(gpus) <= set(run_gpus))


def _run_problems(plan: Plan) -> Iterator[Error | str]:
    config, names = plan.config, [stage.name for stage in plan.stages]
    for name in {name for name in names if names.count(name) > 1}:
        yield f"stages: two are named {name}. Give each its own name."
    if not config.workspace_mount.startswith("/") or config.workspace_mount == "/":
        yield 'workspace_mount: give an absolute path below /, such as "/workspace".'
    if config.data and config.data.after and config.data.after not in names[:-1]:
        fix = suggestion(config.data.after, names[:-1], "Name the stage that writes the shards.")
        yield StartProblem(f"data.after: no stage before the last is named {config.data.after}. {fix}")
    if plan.from_checkpoint and not first_to_resume(plan):
        fix = "Set resume_args, as in --set 'resume_args=--resume ${checkpoint}'."  # `continue` reads no file
        yield f"--from-checkpoint: the command cannot be told of one. {fix}"
    variables: dict[str, str] = {}
    for name in config.params:
        if (other := variables.setdefault(variable_name(name), name)) != name:
            yield f"params: {other} and {name} would both be ${variable_name(name)}. Rename one."


def _node_problems(plan: Plan) -> Iterator[Error | str]:
    config, cluster = plan.config, plan.config.cluster
    for other in (name for name in CLUSTERS if name != cluster and getattr(config, name)):
        yield f"{other}: the run has [{cluster}] too. Set {other} = false or {cluster} = false."
    if config.hosts and cluster:
        yield f"hosts: {cluster.title()} chooses the nodes. Remove `hosts`, or set {cluster} = false."
    if config.hosts and config.nodes != len(config.hosts):
        yield StartProblem(
            f"nodes: it is {config.nodes}, but `hosts` has {len(config.hosts)}. Remove `nodes`, or make them agree."
        )
    if len(set(config.hosts)) < len(config.hosts):
        yield "hosts: a host is listed twice. List each once, and set ranks_per_node."
    if config.spare_hosts and not (config.hosts or cluster):
        yield "spare_hosts: they stand in for `hosts`, and the run has none. Set `hosts`, or remove spare_hosts."
    if both := [host for host in config.spare_hosts if host in config.hosts]:
        yield f"spare_hosts: {both[0]} is in `hosts` too. List it once."
    if plan.node_rank is not None:
        if cluster:
            yield f"--node-rank: {cluster.title()} starts every node. Leave it out, or add --set {cluster}=false."
        if config.nodes > 1 and not (config.master_addr or config.hosts):
            yield "master_addr: --node-rank needs node 0's address. Set it, or add --set master_addr=ADDRESS."
    elif config.nodes > 1 and not (config.hosts or cluster):
        tables = " or ".join(f"[{name}]" for name in CLUSTERS)
        yield NodesNotPlaced(
            f"nodes: it is {config.nodes}. Name them in `hosts`, add {tables}, or start each with --node-rank K."
        )
    if cluster and (not isinstance(config.gpus, int) or config.gpu_pool):
        yield f"gpus: {cluster.title()} chooses the cards. Give a count, as in gpus = 8, and no gpu_pool."


def _build_problems(plan: Plan) -> Iterator[str]:
    if not (build := plan.config.build):
        return
    if bool(build.command) == bool(build.shell.strip()):
        yield "build.command: set exactly one of `command` and `shell`."
    for output in build.outputs:
        if output.startswith(("/", "~")) or ".." in output.split("/") or not output.strip("./"):
            yield f"build.outputs: {output} must be a path inside the workspace, relative to it."
