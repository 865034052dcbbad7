"""Tells a task's processes which cards are theirs, and gives the hooks what they need to hold them to those."""

from shlex import join, quote

from containerrun.gpu.cards import Gpu
from containerrun.nodes.runtimes.base import SEES_ALL_CARDS
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.plan import placing
from containerrun.plan.bind import Binding, known_values
from containerrun.trainers.in_rank import cards, launchers

_VISIBLE = "CUDA_VISIBLE_DEVICES"
NOTE_HELD = f'[ -z "${{{cards.HELD}+set}}" ] || {cards.HELD}=${_VISIBLE}'
"""A shell line that follows `card_lines` and `hook_variables`."""
# A program that has CUDA code or is linked to CUDA. One of the user's own may also load the driver by name.
_IS_CUDA = r"""cr_is_cuda() {
case $1 in /usr/*|/bin/*|*/bin/*) cr_driver= ;; */*) cr_driver='|libcuda\.so' ;; *) cr_driver= ;; esac
set -- "$(command -v "$1")"
[ -f "$1" ] && [ "$(head -c 4 "$1" | tail -c 3)" = ELF ] || return
grep -qE "\.nv_fatbin|libcudart\.so$cr_driver" "$1" || ldd "$1" | grep -qE 'libcu(da|dart|blas)\.so'
} 2>/dev/null"""


def card_lines(binding: Binding, gpus: list[Gpu]) -> list[str]:
    """Make shell lines that name the cards: a runtime may find only on the node that it cannot hide the others."""
    plan, stage = binding.plan, binding.stage
    uuids = of_machine = of_own = ",".join(gpu.uuid for gpu in gpus)
    default = "index" if plan.rules.detects_placement else plan.assumed_for(stage).gpu_id_format
    if (stage.gpu_id_format or default) == "index":
        of_own = ",".join(str(sorted(gpus).index(gpu)) for gpu in gpus)
        # A job's numbers may count only its own cards, and would name others in a container outside its cgroup.
        if stage.gpu_id_format or not (plan.is_batch_job and stage.runtime_kind.has_engine):
            of_machine = ",".join(str(gpu.number) for gpu in gpus)
    lines = [f"export CUDA_DEVICE_ORDER=PCI_BUS_ID CR_GPU_UUIDS={quote(uuids)} {_VISIBLE}={quote(of_machine)}"]
    if runtime_class(stage.runtime).shows_only_its_gpus(plan):
        lines.append(f'[ -n "${{{SEES_ALL_CARDS}-}}" ] || export {_VISIBLE}={quote(of_own)} {cards.CONFINED}=1')
    return lines


def hook_variables(binding: Binding, gpus: list[Gpu], *, has_cards: bool) -> dict[str, str]:
    plan, stage, facts = binding.plan, binding.stage, binding.facts
    env: dict[str, str] = {}
    if not plan.rules.detects_placement or stage.is_build:
        return env
    if gpus or has_cards:
        env[cards.HELD] = ""
        env |= {cards.GPUS_UNSAID: "1"} if stage in placing.may_want_gpus(plan) else {}
    launcher = stage.launcher
    if launcher in ("own", "per-node", "once") or placing.is_unsaid(plan, stage, "launcher"):
        launcher = "own" if launcher == "per-rank" and stage.ranks_per_node == 1 else launcher
        env[launchers.VARIABLE] = f"{launcher} {facts.master_addr} {facts.master_port} {stage.ranks_per_node}"
    return env


def cuda_program_check(binding: Binding) -> list[str]:
    """Make lines of job.sh that fail a rank whose program is compiled for CUDA. Only there can its files be seen."""
    config, scope = binding.plan.config, binding.scope(rank=0, local_rank=0, node_rank=0)
    values = known_values(scope) | binding.environment(scope, 0)
    programs = placing.programs_of(binding.stage, values, config.workspace, binding.view.workspace)
    names = [word for word in dict.fromkeys(words[0] for words in programs) if "$" not in word][:50]
    message = cards.unsaid_message("", binding.stage.ranks_per_node)
    refuse = f'{{ printf "%s%s%s\\n" {quote(cards.FAILS)} "$cr_program" {quote(message)} >&2; exit 2; }}'
    return [_IS_CUDA, f'for cr_program in {join(names)}; do ! cr_is_cuda "$cr_program" || {refuse}; done']
