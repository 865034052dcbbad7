"""Shares out a run's cards and nodes between a stage and the services and evaluations that run beside it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from containerrun.config.merge import Table
from containerrun.config.schema import Stage
from containerrun.plan.model import Plan, launcher_of, main_stage
from containerrun.plan.usage import names_used
from containerrun.text import counted

Gpus = list[int | str] | int | str
GpuCount = Callable[[Any], int]


class Share(NamedTuple):
    gpus: Gpus
    own_node: bool


def trainer_for(stages: list[Stage], evaluation: Stage) -> Stage:
    """Finds the stage whose checkpoints an `on_checkpoint` stage reads: the last before it that saves, or the first."""
    foreground = [stage for stage in stages if not stage.background]
    trains = [stage for stage in foreground if launcher_of(stage).trains] or [main_stage(stages)]
    saving = [stage for stage in foreground if stage.checkpoint_glob or stage.trainer] or trains
    earlier = [stage for stage in saving if stages.index(stage) < stages.index(evaluation)]
    return earlier[-1] if earlier else saving[0]


def evaluations_of(stages: list[Stage], stage: Stage) -> list[Stage]:
    return [other for other in stages if other.on_checkpoint and trainer_for(stages, other).name == stage.name]


def services_for(stages: list[Stage], stage: Stage) -> list[Stage]:
    """Lists the services that are up when the stage starts."""
    names = [other.name for other in stages]
    first = trainer_for(stages, stage).name if stage.on_checkpoint else stage.name
    return [other for other in stages[: names.index(first) if first in names else 0] if other.service]


def companions(stages: list[Stage], stage: Stage) -> list[Stage]:
    """Lists the services and evaluations that have taken their cards before the stage takes its own."""
    if not stage.on_checkpoint:
        return services_for(stages, stage) + evaluations_of(stages, stage)
    others = evaluations_of(stages, trainer_for(stages, stage))
    return services_for(stages, stage) + others[: [other.name for other in others].index(stage.name)]


def share_out(stages: list[Stage], typed: list[Table], gpus: Gpus, nodes: int, count: GpuCount) -> dict[str, Share]:
    """Gives a node to a service that asks for all of a node's cards, and what is left to a stage that names none."""
    if not any(stage.service or stage.on_checkpoint for stage in stages):
        return {}
    total = count(gpus or next(("all" for stage in stages if stage.gpus == "all"), 0))
    apart = {
        stage.name
        for stage in stages
        if stage.own_node or (stage.service and nodes > 1 and 0 < total == count(stage.gpus))
    }
    shares = {}
    for stage, table in zip(stages, typed, strict=True):
        taken = sum(count(other.gpus) for other in companions(stages, stage) if other.name not in apart)
        takes_rest = not stage.background and stage.gpus and ("gpus" not in table or stage.gpus == "all")
        shares[stage.name] = Share(
            total - taken if takes_rest and 0 < taken < total else stage.gpus, stage.name in apart
        )
    return shares


def _together(stages: list[Stage], stage: Stage) -> list[Stage]:
    """Lists the stages that need cards on one node when this one starts."""
    others = [] if stage.own_node else [other for other in companions(stages, stage) if not other.own_node]
    return [each for each in (*others, stage) if each.gpus]


def gpus_needed(stages: list[Stage], count: GpuCount) -> Gpus:
    """Works out the `gpus` of a run that sets them only on its stages."""
    widest = max(stages, key=lambda stage: count(stage.gpus)).gpus
    if widest == "all" or not any(stage.is_beside and stage.gpus for stage in stages):
        return widest
    most = max(sum(count(each.gpus) for each in _together(stages, stage)) for stage in stages)
    named = [card for stage in stages if isinstance(stage.gpus, list) for card in stage.gpus]
    return list(dict.fromkeys(named)) or most


def _card_problems(plan: Plan, stage: Stage, count: GpuCount) -> Iterator[str]:
    together, have = _together(plan.stages, stage), count(plan.config.gpus)
    if len(together) < 2 or not stage.gpus:
        return
    *others, _ = together
    taken, who = sum(count(other.gpus) for other in others), " and ".join(other.name for other in others)
    named = [card for each in together if isinstance(each.gpus, list) for card in each.gpus]
    if twice := [card for card in named if named.count(card) > 1]:
        yield f"gpus: it runs beside {who}, and GPU {twice[0]} is named for two of them. Give each its own."
    elif taken <= have < taken + count(stage.gpus):
        yield (
            f"gpus: the run has {counted(have, 'GPU')}, and {who} beside this stage would take {taken}, which leaves "
            f"it {have - taken}. Raise the run's `gpus`, lower a stage's, or set gpus = 0 on one that needs none."
        )


def problems(plan: Plan, stage: Stage, count: GpuCount) -> Iterator[str]:
    """Yields what is wrong with a stage's keys, each without the stage's prefix."""
    stages, config = plan.stages, plan.config
    if stage.service and stage.on_checkpoint:
        yield "service: a stage is a service or runs at each checkpoint. Remove `service` or `on_checkpoint`."
        return
    if stage.on_checkpoint and all(other.background for other in stages):
        yield "on_checkpoint: no other stage trains. Put the training in a stage of its own, before this one."
        return
    for key in ("ready", "own_node"):
        if getattr(stage, key) and not stage.service:
            yield f"{key}: it is for a service. Add service = true, or remove it."
    if stage.service and all(later.is_beside for later in stages[stages.index(stage) :]):
        yield "service: it runs beside the later stages, and there are none. Move it up, or remove `service`."
    if stage.own_node and plan.node_rank is not None:
        yield "own_node: nodes that are started with --node-rank cannot wait for one another. Name them in `hosts`."
    if stage.own_node and (apart := sum(other.own_node for other in stages)) >= config.nodes:
        yield f"own_node: no node would be left for the later stages. Give the run {apart + 1} `nodes` or `hosts`."
    known, used = [stage, *services_for(stages, stage)], names_used(plan, stage)
    for other in (other for other in stages if other.service and other not in known):
        for name in sorted(used & {f"stages.{other.name}.host", f"stages.{other.name}.port"}):
            yield f"command: ${{{name}}} is known only once service {other.name} has started. Move that stage up."
    yield from _card_problems(plan, stage, count)
