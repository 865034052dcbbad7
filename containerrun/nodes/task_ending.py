"""Sets what a supervisor does after its ranks: rescue models from its container, or stop the ranks' containers."""

import math
from pathlib import Path
from shlex import join, quote

from containerrun.config.schema import Stage
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.nodes.scripts import script_text
from containerrun.nodes.task import Task
from containerrun.plan.bind import Binding
from containerrun.record.layout import RunDir
from containerrun.record.rescued import rescue_folder

_RESCUE, _DOCKER = (script_text(name) for name in ("rescue.sh", "docker.sh"))
_ENGINES = ("docker", "podman")


def _wrappers(run: RunDir) -> Path:
    return run.private / "engines"


def _for_labelled(run: RunDir, action: str, label: str, word: str) -> str:
    line = f'sh {quote(str(_wrappers(run)))}/"$cr_engine/$cr_engine" {action} {quote(label)} {word}'
    return f"for cr_engine in {join(_ENGINES)}; do {line}; done </dev/null 2>/dev/null"


def stop_own_containers(machine: Machine, run: RunDir, task: str = "") -> None:
    """Stop the containers that the run's ranks, or one task's, have started and that no supervisor has stopped."""
    if machine.host or any(_wrappers(run).glob("used.*")):
        label = f"containerrun.task={task}" if task else f"containerrun.started_by={run.plan.uid}"
        with passed_over(Error):
            machine.sh(_for_labelled(run, "--stop-labelled", label, "0") + "; true")


def _stages_after(run: RunDir, name: str) -> list[Stage]:
    names = [stage.name for stage in run.plan.stages]
    return run.plan.stages[names.index(name) + 1 if name in names else 0 :]


def _on_the_host(run: RunDir, binding: Binding, task: Task, *, has_lease: bool) -> tuple[list[str], list[str]]:
    starts = []
    for name in _ENGINES:
        wrapper = _wrappers(run) / name / name
        if not wrapper.exists() or run.plan.is_remote:  # a background stage may be running it
            task.files[str(wrapper)] = _DOCKER
        use = f'chmod +x {quote(str(wrapper))}; PATH={quote(str(wrapper.parent))}":$PATH"'
        starts.append(f"if command -v {name} >/dev/null; then {use}; fi")
    ends = [f'set -- {quote(str(_wrappers(run)))}/used.*; [ -e "$1" ] || return 0']
    ends += [f"cr_seconds={math.ceil(task.grace)}", '! grep -q ^killing "$cr_job/journal" || cr_seconds=0']
    is_last = binding.stage.is_beside or all(later.is_beside for later in _stages_after(run, binding.stage.name))
    if not (is_last or has_lease):
        # A later stage may use them. Under Slurm, nobody would come back to this node for them.
        ends.append('grep -q ^stopping "$cr_job/journal" || return 0')
    is_own = binding.stage.background
    has_company = is_own or any(stage.is_beside for stage in run.plan.stages)
    label = f"containerrun.task={task.name}" if has_company else f"containerrun.started_by={run.plan.uid}"
    if not is_own:
        at_work = _for_labelled(run, "--at-work", label, '"$cr_is_quiet"')
        ends += [
            'if ! grep -qE "^(stopping|signalled)" "$cr_job/journal"; then',
            # Ranks that ran for under a minute, and showed no step, have only launched it.
            'cr_is_quiet=$(find "$cr_job/job.sh" -mmin -1)',
            '[ -z "$(cr_last_progress "$cr_logs"/rank*.log)" ] || cr_is_quiet=',
            f"for cr_one in $({at_work}); do",
            'cr_note left launcher "container $cr_one"; cr_note stopping failure; break',
            "done; fi",
        ]
    stop = _for_labelled(run, "--stop-labelled", label, '"$cr_seconds"')
    return starts, [*ends, f'for cr_one in $({stop}); do cr_note container "$cr_one"; done']


def ending_lines(run: RunDir, binding: Binding, task: Task, *, has_lease: bool) -> tuple[list[str], str]:
    """Return lines for the ranks' environment and the text that defines cr_finish, and add to the task's files."""
    stage, runtime = binding.stage, runtime_class(binding.stage.runtime)
    if not stage.runtime_kind.is_container:
        starts, ends = _on_the_host(run, binding, task, has_lease=has_lease)
        return starts, "\n".join(["cr_finish() {", *ends, "}", ""])
    if stage.is_build or not runtime.discards_writes(run.plan):
        return [], ""
    folder = binding.view.inside(str(rescue_folder(run, task.attempt, stage.name, task.node)))
    values = {"rescued": folder, "is_docker": "1" * stage.runtime_kind.builds_dockerfiles}
    lines = [f"cr_{name}={quote(value)}" for name, value in values.items()]
    rescue = join(["cr_rescue", *(mount.target for mount in binding.view.mounts)])
    return [], "\n".join([_RESCUE, *lines, f"cr_finish() {{ {rescue}; }}", ""])
