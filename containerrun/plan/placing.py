"""Works out the launcher and the need for GPUs where a run's keys do not say."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from containerrun.config.merge import Table, stage_list
from containerrun.config.schema import CLUSTERS, Run, Stage
from containerrun.config.scripts import simple_commands
from containerrun.launchers.detection import Programs, launcher_for
from containerrun.plan.model import Plan, launcher_of


def is_unsaid(plan: Plan, stage: Stage, key: str) -> bool:
    """Whether neither the stage nor its run sets the key."""
    own = [table for table in stage_list(plan.table) if table.get("name") == stage.name]
    is_set = any(key in table for table in (plan.table, *own))
    return plan.rules.detects_placement and not (is_set or stage.is_build)


def may_want_gpus(plan: Plan) -> list[Stage]:
    return [stage for stage in plan.stages if is_unsaid(plan, stage, "gpus") and not stage.background]


def programs_of(stage: Stage, values: dict[str, Any], workspace: str, mounted_at: str) -> Iterator[list[str]]:
    """Yields the words of each program that a stage starts. `values` are the placeholders known so far."""
    programs = Programs(workspace, mounted_at, stage.env | values)
    list(programs.of_script(stage.prelude))  # for its variables and its folder
    yield from programs.of_script(stage.shell)
    yield from programs.of_words(stage.command)


def with_launchers(table: Table, stages: list[Stage], run: Run, workspace: str, nodes: int) -> Table:
    """Returns the run's table with a `launcher` added for each command that starts its own ranks and has none."""
    mpi_knows_nodes = any(kind.tells_mpi_the_nodes for name, kind in CLUSTERS.items() if name in table)

    def placed(own: Table, stage: Stage) -> Table:
        if "launcher" in own or "launcher" in table:
            return own
        # Other placeholders than params may depend on the launcher, as ${world_size} does.
        programs = programs_of(stage, run.params, workspace, run.workspace_mount)
        launcher = launcher_for(programs, nodes=nodes, mpi_knows_nodes=mpi_knows_nodes)
        return own | {"launcher": launcher} if launcher else own

    if own_tables := stage_list(table):
        return table | {"stages": list(map(placed, own_tables, stages))}
    return placed(table, stages[0])


def pasted_cards_problem(plan: Plan, stage: Stage) -> str | None:
    """Returns the refusal for a command that starts by setting CUDA_VISIBLE_DEVICES, with the keys to use."""
    words = next(simple_commands(stage.shell), stage.command)
    for word in words[words[:1] in (["env"], ["export"]) :] if not stage.gpus or not stage.shell else ():
        if not re.match(r"\w+=", word):
            break
        if named := re.fullmatch(r"CUDA_VISIBLE_DEVICES=(\d+(?:,\d+)*)", word):
            if (stage.shell or words[0] == "env") and (stage.gpus or not is_unsaid(plan, stage, "gpus")):
                break  # the rank checks it
            cards = named[1].split(",")
            gpus = len(cards) if plan.config.cluster else f"[{', '.join(cards)}]"
            alone = len(cards) > 1 and stage.launcher == "per-rank" and is_unsaid(plan, stage, "launcher")
            keys = f"gpus = {gpus}" + ' and launcher = "per-node"' * alone
            return f"{'shell' if stage.shell else 'command'}: a run holds its cards. In place of {word}, set {keys}."
    return None


def unclear_stages(plan: Plan, gpu_count: Callable[[Any], int]) -> Iterator[str]:
    """Refuses a pipeline that has several GPUs or ranks, but no stage that says it starts ranks."""
    stages = [stage for stage in plan.stages if not stage.is_beside]
    if not plan.pipeline or any(launcher_of(stage).trains for stage in stages):
        return
    unsaid = [stage for stage in stages if is_unsaid(plan, stage, "launcher") and stage.launcher == "per-node"]
    if names := [stage.name for stage in unsaid if max(stage.ranks_per_node, gpu_count(stage.gpus)) > 1]:
        yield (
            f"stages: the run has several GPUs or ranks, but no stage starts ranks, and {', '.join(names)} would be "
            'one process a node. On the stage that trains, set launcher = "per-rank", or launcher = "own" if one '
            "process uses all the cards."
        )
