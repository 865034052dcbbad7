"""Chooses a stage's cards among those that its run holds on a node."""

from containerrun.config.schema import Stage
from containerrun.gpu import cards
from containerrun.gpu.cards import Gpu
from containerrun.plan.beside import companions
from containerrun.plan.model import Plan


def cards_of(plan: Plan, stage: Stage, held: list[Gpu]) -> list[Gpu]:
    """Choose the stage's cards. Services and evaluations take the last, so that the trainer's start at the first."""
    others = [] if stage.own_node else [other for other in companions(plan.stages, stage) if not other.own_node]
    taken = {gpu for other in others for gpu in cards_of(plan, other, held)}
    free = [gpu for gpu in held if gpu not in taken]
    if not (stage.is_beside and stage.gpus and isinstance(stage.gpus, int)):
        return cards.for_stage(stage.gpus, free)
    named = {cards.find(held, name) for other in plan.stages if isinstance(other.gpus, list) for name in other.gpus}
    return sorted(sorted(free, key=lambda gpu: gpu not in named)[-stage.gpus :], key=held.index)
