"""Makes the files and the argv that start a task's supervisor."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote

from containerrun.config.schema import Run
from containerrun.config.words import shell_line, shell_words
from containerrun.gpu.cards import Gpu
from containerrun.machines.base import SHARING
from containerrun.nodes.activity_watch import watch_files
from containerrun.nodes.hook_path import hook_path
from containerrun.nodes.own_ranks import launcher_process
from containerrun.nodes.packages import asking_in_rank, is_asked_in_rank, listing_lines
from containerrun.nodes.python_choice import guard_files, python_lines
from containerrun.nodes.rank_cards import NOTE_HELD, card_lines, cuda_program_check, hook_variables
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.nodes.scripts import script_text
from containerrun.nodes.service_files import service_files
from containerrun.nodes.stack_requests import stack_files, stacks_folder
from containerrun.nodes.task import Task, bare_task
from containerrun.nodes.task_ending import ending_lines
from containerrun.nodes.task_limits import limit_values
from containerrun.plan.bind import BASH, Binding, Process
from containerrun.plan.model import gives_stacks, launcher_of
from containerrun.plan.paths import shared_paths
from containerrun.plan.usage import can_resume
from containerrun.record import events, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, TaskFolder, text_of, write_whole
from containerrun.record.privacy import state_folder
from containerrun.secrets.references import Secrets, shell_word
from containerrun.trainers.hooked import hook_files
from containerrun.trainers.in_rank import channel, plain_loop
from containerrun.trainers.in_rank.cards import GPUS_UNSAID
from containerrun.trainers.in_rank.model_files import NAMES_FOR_GREP
from containerrun.trainers.in_rank.rank import CAN_RESUME
from containerrun.trainers.in_rank.saves import SETTINGS
from containerrun.trainers.in_rank.stacks import FOLDER_VARIABLE

_FUNCTIONS = "CONTAINERRUN_BASH_FUNCTIONS"
_SLURM_TWINS = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
}
_SLURM_LISTS = ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE")


def carry_functions(environ: Mapping[str, str]) -> dict[str, str]:
    """Put exported bash functions, such as `module`, in a variable that sh passes on. It drops their own names."""
    functions = [f"{name}={body}" for name, body in environ.items() if name.startswith("BASH_FUNC_")]
    return {_FUNCTIONS: join(functions)} if functions else {}


def start_function(processes: list[Process]) -> list[str]:
    """Make the lines of job.sh that define cr_start, which checks and sets up a rank before cr_exec.

    Frameworks believe Slurm's task variables over RANK, and Slurm's task is a whole node. The user's `env` wins.
    """
    own = {name for process in processes for name in process.env}
    values = {name: f"${twin}" for name, twin in _SLURM_TWINS.items()}
    values |= dict.fromkeys(_SLURM_LISTS, "$LOCAL_WORLD_SIZE(x$NNODES)")
    agree = [f'[ -z "${{{name}-}}" ] || {name}="{value}"' for name, value in values.items() if name not in own]
    return [
        "cr_start() {",
        'if [ -n "${SLURM_PROCID-}${SLURM_NTASKS-}" ] && [ -n "${RANK-}" ] && [ -n "${LOCAL_WORLD_SIZE-}" ]; then',
        *agree,
        ":" if "SLURM_GTIDS" in own else "unset SLURM_GTIDS",
        "fi",
        f'[ "$1" != bash ] || [ -z "${{{_FUNCTIONS}-}}" ] || eval "set -- env ${_FUNCTIONS}" \'"$@"\'',
        'cr_exec "$@"',
        "}",
    ]


def guard_environment(run: RunDir, binding: Binding, folder: TaskFolder) -> dict[str, str]:
    plan, view, stage = binding.plan, binding.view, binding.stage

    def inside(path: Path) -> str:
        return view.inside(str(path))

    # What Docker does not mount is a copy that ends with the container.
    lasting = [mount.target for mount in view.mounts] if stage.runtime_kind.has_engine else ["/"]
    free = [inside(run.path), *(os.path.join(view.workspace, name) for name in shared_paths(plan.config))]
    history = read_history(run)
    first_attempt = history.of_kind(events.AttemptStarted)[:1]
    nodes_are_apart = plan.config.nodes > 1 and (plan.node_rank is not None or not binding.facts.sync_dir)
    settings = {
        "guarded": [] if plan.overwrite else lasting,
        "free": free + [view.workspace] * binding.is_frozen,
        "run_id": f"/{run.id}/",  # a folder of that name is this run's, whatever program fills it
        "instead": inside(run.diverted),
        "replaced": inside(run.set_aside / "replaced"),
        "runs": f"{glob.escape(str(state_folder()))}/runs/*/*/*",
        "list": inside(folder.saves),
        "lists": f"{glob.escape(inside(run.private))}/*/*/*/{folder.saves.name}",
        "may_be_fenced": bool(plan.config.spare_hosts),
        "refusal": inside(run.refusal(stage.name)),
        "log": inside(run.rank_log(stage.name, 0)),
        "since": first_attempt[0].seconds - 1 if first_attempt else 0,
        # Such hosts may be unable to read each other's lists, so what is newer than the run counts as theirs.
        "lists_are_apart": nodes_are_apart or bool(history.last(events.HostReplaced)),
    }
    return {SETTINGS: json.dumps(settings)}


# Read when the driver starts, so that an upgrade cannot change a run that is under way.
SCRIPTS = {name: script_text(name) for name in ("spare.sh", "supervise.sh", "build.sh")}


def _exports(env: dict[str, str]) -> str:
    return "export " + " ".join(f"{name}={shell_word(value)}" for name, value in env.items()) if env else ":"


def _script(
    values: dict[str, str],
    env: dict[str, str],
    defaults: list[str],
    after: list[str],
    processes: list[Process],
    checks: list[str],
) -> str:
    """Make job.sh. Every value is quoted here, and the supervisor evaluates none. `after` follows the user's `env`."""
    ranks = [process for process in processes if process.rank >= 0]
    common = dict(set.intersection(*(set(process.env.items()) for process in processes)))
    lines = [f"cr_{name}={quote(value)}" for name, value in values.items()]
    lines += ["cr_environment() {", *defaults, _exports(env), _exports(dict(sorted(common.items()))), *after, "}"]
    lines += [*start_function(processes), "cr_launch() {", *checks, "case $1 in"]
    for process in processes:
        own = {name: value for name, value in process.env.items() if name not in common}
        label = "launcher" if process.rank < 0 else process.rank
        lines.append(f"{label}) {_exports(own)}; cr_start {shell_words(process.argv)} ;;")
    if len(ranks) < len(processes):
        # launcher_args may have changed the number of ranks, or which node has which.
        lines.append(f'*) export CR_RANK="$RANK" CR_LOCAL_RANK="$LOCAL_RANK"; cr_start {shell_words(ranks[0].argv)} ;;')
    return "\n".join([*lines, "esac", "}", ""])


def build_process(run: RunDir, binding: Binding, node: int, gpus: list[Gpu]) -> Process:
    build, inside = run.plan.config.build, binding.view.inside
    assert build
    scope = binding.scope(rank=0, local_rank=0, node_rank=node)
    capability = min((gpu.capability for gpu in gpus if gpu.capability), key=int, default="")
    wrapper = ["sh", inside(str(run.build_script)), inside(str(run.build)), capability, str(len(build.outputs))]
    argv = [*wrapper, *(output.rstrip("/") for output in build.outputs), *build_argv(binding)]
    return Process(0, binding.with_prelude(argv), binding.environment(scope, node))


def build_argv(binding: Binding) -> list[str]:
    build, scope = binding.plan.config.build, binding.scope()
    assert build
    return [*BASH, build.shell, "build"] if build.shell else scope.words(build.command, "build.command")


def _only_for_notify(config: Run) -> list[str]:
    return [name for name in config.notify if name not in config.pass_env]


def ranks_secrets(config: Run, secrets: Secrets) -> Secrets:
    """Leave out the URLs of `notify`, which are the driver's own, and go to no node or container."""
    return Secrets({name: value for name, value in secrets.items() if name not in _only_for_notify(config)})


def rank_environment(binding: Binding, gpus: list[Gpu]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that we set for every process, and shell lines for those that depend on the image."""
    env = {"PYTHONUNBUFFERED": "1"}
    defaults = [*runtime_class(binding.stage.runtime).shell_defaults, *card_lines(binding, gpus)]
    if binding.stage.launcher == "per-rank" and binding.stage.ranks_per_node > 1:
        defaults.append('export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"')
    if withheld := _only_for_notify(binding.plan.config):  # on the host they would be inherited
        defaults.append(join(["unset", *withheld]))
    return env, defaults


def make_task(
    run: RunDir,
    binding: Binding,
    node: int,
    gpus: list[Gpu],
    image: str,
    meta: str,
    lease: int,
    saves: dict[str, str],
    *,
    has_cards: bool = False,
) -> Task:
    """Make a task. With `meta` it writes run_meta.txt. With a `lease` it stops if that goes so long unrenewed.

    `saves` has the host's pattern and folder of the stage's checkpoints, where they are known.
    """
    stage = binding.stage.name
    attempt = int(binding.facts.attempt)
    task = bare_task(run, binding.stage, attempt, node)
    folder = task.folder

    def inside(path: Path) -> str:
        return binding.view.inside(str(path))

    supervise, own_ranks = ["sh", inside(run.supervisor)], ""
    values = {"name": task.name, "workspace": binding.view.workspace, "logs": inside(run.stage_folder(stage))}
    values |= {"grace": f"{task.grace:f}".rstrip("0").rstrip(".")}
    values |= {"meta": inside(run.run_meta)} if meta else {}
    values |= {"lease": str(lease)} if lease else {}
    values |= NAMES_FOR_GREP | limit_values(run, task)
    values |= {name: binding.view.inside(place) for name, place in saves.items() if place}
    if binding.stage.is_build:
        processes = [build_process(run, binding, node, gpus)]
        values |= {"ranks": "0", "log": inside(run.build_log)}
        task.folders = [str(run.build)]
    else:
        processes = binding.processes(node)
        task.files = {str(run.command_file(stage, one.rank)): shell_line(one.argv) + "\n" for one in processes}
        values["ranks"] = " ".join(str(process.rank) for process in processes)
        if launcher := binding.launcher(node):
            own_python = processes[0].argv[:2] == ["python", "-u"]
            launcher, own_ranks = launcher_process(binding, node, launcher, supervise, inside(folder.path))
            processes.append(launcher)
            values |= {"ranks": "", "launcher": "1", "log": inside(run.launcher_log(stage, node))}
            values |= {"own_python": "1"} if own_python else {}
        if node == binding.plan.nodes_of(binding.stage)[0] and is_asked_in_rank(binding):
            first = -1 if launcher else 0
            processes[first], files = asking_in_rank(binding, folder, processes[first])
            task.files |= files
        if launcher_of(binding.stage).starts_ranks and binding.facts.sync_dir:
            task.folders = [binding.facts.sync_dir]

    env, defaults = rank_environment(binding, gpus)
    after = [NOTE_HELD]
    if binding.is_frozen:
        env |= {"CONTAINERRUN_WORKSPACE": run.plan.config.workspace, "CONTAINERRUN_CODE": binding.view.workspace}
    env |= binding.pinning_variables()
    env |= hook_variables(binding, gpus, has_cards=has_cards)
    checks = cuda_program_check(binding) if GPUS_UNSAID in env else []
    python_files = hook_files()
    if not binding.stage.is_build:
        env |= guard_environment(run, binding, folder)
        env |= {channel.FOLDER_VARIABLE: inside(folder.path.parent), channel.LOGS_VARIABLE: values["logs"]}
        env |= {CAN_RESUME: "1"} if can_resume(binding.plan, binding.stage) else {}
        env |= {plain_loop.VARIABLE: inside(folder.path / "save-request")}
        task.files |= {str(folder.saves): "", str(run.refusal(stage)): ""}
        task.files |= {str(folder.path.parent / plain_loop.REQUESTS): ""}
    task.files |= stack_files(folder, looks_before_stopping=gives_stacks(binding.stage))
    if gives_stacks(binding.stage):
        python_files = python_files | hook_files("stacks")
        after.append(f"export {FOLDER_VARIABLE}={quote(inside(stacks_folder(folder)))}")
    keeping, path_lines = hook_path(binding, str(run.python / stage))
    task.files |= {str(run.python / stage / name): text for name, text in (python_files | keeping).items()}
    after += path_lines
    wrappers, ending = ending_lines(run, binding, task, has_lease=bool(lease))
    after = [*python_lines(binding), *wrappers, *listing_lines(binding, task), *after]
    task.files |= guard_files(binding)
    watching, watch_lines = watch_files(run, binding.stage, folder, node, gpus)
    serving, service_lines = service_files(run, binding, folder)
    task.files |= watching | serving
    ending += service_lines
    task.files[str(folder.script)] = _script(values, env, defaults, after, processes, checks) + ending + watch_lines
    task.files[str(folder.script)] += own_ranks
    task.files |= {str(folder.meta): meta} if meta else {}
    task.folders = [*task.folders, str(run.stage_folder(stage))]
    task.argv = [*supervise, "run", inside(folder.path), task.name, "gpus=" + ",".join(gpu.uuid for gpu in gpus)]
    task.argv += [SHARING] * (run.plan.config.runs_per_gpu > 1)
    task.image, task.gpus, task.mounts = image, gpus, binding.view.mounts
    return task


def write_scripts(run: RunDir) -> None:
    for name, text in SCRIPTS.items():
        write_whole(run.private / name, text)


def write_task(task: Task) -> None:
    for folder in (*task.folders, str(task.folder.path)):
        Path(folder).mkdir(parents=True, exist_ok=True)
    hooks = f"{RunDir(task.run_dir).python}/"
    for path, text in task.files.items():
        if path.startswith(hooks) and text and text_of(Path(path)) == text:
            continue  # or each rank of a retry would compile it again
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, errors="surrogateescape", encoding="utf-8")
    # An NFS client that has looked for a file in vain may not see it for a minute after another host makes it.
    for awaited in (task.folder.journal, *(Path(log) for log in task.logs if Path(log).match("rank*.*"))):
        awaited.open("ab").close()
    requests.expect(task.folder.stop)
