"""Writes the batch script, which has sbatch's directives and starts the driver.

A value reaches sbatch as one value, exactly as it was written. Flags that would make the job something other than one
that can be followed, such as `--wrap` and `--array`, are refused.
"""

import os
import re
import sys
from shlex import join

from containerrun.backends.slurm import site
from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.plan.batch_jobs import runs_per_job
from containerrun.plan.model import Plan
from containerrun.record.after import awaited_job
from containerrun.record.layout import RunDir

# Only a long flag can be tied to its value, so that sbatch cannot read the value as another flag.
_SHORT = dict(
    re.findall(
        r"(\S+) (\S+)",
        """
        -a --array  -A --account  -b --begin  -B --extra-node-info  -c --cpus-per-task  -C --constraint
        -d --dependency  -D --chdir  -e --error  -F --nodefile  -G --gpus  -h --help  -H --hold  -i --input
        -J --job-name  -k --no-kill  -L --licenses  -m --distribution  -M --clusters  -n --ntasks  -N --nodes
        -o --output  -O --overcommit  -p --partition  -q --qos  -Q --quiet  -s --oversubscribe  -S --core-spec
        -t --time  -v --verbose  -V --version  -w --nodelist  -W --wait  -x --exclude
        """,
    )
)
_RIVALS = {
    "--gres": ("--gpus", "--gpus-per-node", "--gpus-per-task"),
    "--mem": ("--mem-per-cpu", "--mem-per-gpu"),
    "--cpus-per-task": ("--cpus-per-gpu",),
    "--requeue": ("--no-requeue",),
    "--no-requeue": ("--requeue",),
}
_NOT_ONE_JOB = ("--wrap", "--array", "--wait", "--test-only", "--clusters", "--quiet", "--help", "--usage", "--version")
_CHOOSES_A_NODE = re.compile(
    "--(partition|account|qos|time|constraint|reservation|exclude|exclusive|gres|gpus.*|cpus-per-.*|mem(-per-.*)?)"
)
_VARIABLE_NAMES = {"--time": "TIMELIMIT", "--mem": "MEM_PER_NODE", "--array": "ARRAY_INX"}
DRIVER = "containerrun.driver.batch"

Flags = dict[str, str | None]


def overriding_variables(script: str) -> set[str]:
    """The variables that sbatch would put above the script's directives, as SBATCH_PARTITION above `partition`."""
    flags = {*re.findall(r"(?m)^#SBATCH (--[a-z0-9-]+)", script)}
    flags |= {rival for ours, rivals in _RIVALS.items() if flags & {ours, *rivals} for rival in (ours, *rivals)}
    names = (_VARIABLE_NAMES.get(flag, flag[2:].replace("-", "_").upper()) for flag in (*flags, *_NOT_ONE_JOB))
    return {f"SBATCH_{name}" for name in names}


def _directive(flag: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {flag}"
    if "\n" in value:  # a plan.json may have been edited since it was checked
        raise Error(f"slurm: {flag} would hold a line break. Remove it.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {flag}={value}"


def _user_options(options: list[str]) -> dict[str, str | None]:
    """Each option as one flag and at most one value, however it was typed."""
    parsed: dict[str, str | None] = {}
    for option in options:
        found = re.fullmatch(r"(--[a-z][a-z0-9-]*)(?:(?:=|\s+)(.*))?|(-[A-Za-z])\s*(.+)?", option)
        if not found:
            last = next(reversed(parsed), None)
            if last is None or parsed[last] is not None or option.startswith("-"):
                raise Error(f'slurm.options: {option!r} is not an sbatch flag. Write each as "--flag=value".')
            parsed[last] = option
            continue
        if not (flag := found[1] or _SHORT.get(found[3])):
            raise Error(
                f'slurm.options: {found[3]} is not a known sbatch flag. Write its long form, as "--flag=value".'
            )
        # sbatch takes any unambiguous start of a flag.
        if any(flag == other or (len(flag) > 3 and other.startswith(flag)) for other in _NOT_ONE_JOB):
            raise Error(f"slurm.options: {flag} would not start one job that we can follow. Remove it.")
        parsed[flag] = found[2] if found[1] else found[4]
    return parsed


def check_request(plan: Plan, findings: Findings) -> None:
    """Check that `options`, which win over ours, ask Slurm for what the run will use."""
    config = plan.config
    assert config.slurm
    options = _user_options(config.slurm.options)
    for flag, pattern, key, needed in (
        ("--nodes", r"(?:\d+-)?(\d+)", "nodes", config.nodes),
        ("--gres", r"gpu(?::[^:,]+)?:(\d+)", "gpus", config.gpus),
        ("--gpus-per-node", r"(?:[^:,]+:)?(\d+)", "gpus", config.gpus),
    ):
        if (found := re.fullmatch(pattern, options.get(flag) or "")) and isinstance(needed, int):
            message = f"slurm.options: {flag}={found[0]} asks for {found[1]}, and `{key}` is {needed}"
            if int(found[1]) < needed:
                findings.add(f"{message}. Make them agree.")
            elif int(found[1]) > needed:
                findings.warn(f"{message}, so the rest will be idle.")


def _left_to_the_site(plan: Plan, theirs: Flags) -> set[str]:
    """Our flags that this cluster would refuse, or that would turn off a better default of its own."""
    config, slurm = plan.config, plan.config.slurm
    assert slurm
    if not config.gpus:
        return set()
    with passed_over(Error):  # `plan` also works with no Slurm; `up` has asked by now, and the answers are kept
        if not site.schedules_gpus():
            return {"--gres"}
        partition = theirs.get("--partition") or slurm.partition or os.environ.get("SBATCH_PARTITION", "")
        if not slurm.cpus_per_node and site.gives_cpus_per_gpu(partition):
            return {"--cpus-per-task"}
    return set()


def request_of(plan: Plan, log: str, name: str = "") -> Flags:
    """sbatch's flags, with their values."""
    config, slurm = plan.config, plan.config.slurm
    assert slurm
    # The values of [slurm] were read as single lines.
    for key, path in (("workspace", config.workspace), ("run_root", log)):
        if re.search(r"[\x00-\x1f\x7f]", path):
            raise Error(f"{key}: a batch script cannot name a path with a control character in it. Choose another.")
    if "\\" in config.run_root:
        raise Error("run_root: Slurm cannot write to a path with a backslash in it. Choose another.")
    runs = runs_per_job(plan)
    settings = {
        "--job-name": name or str(plan.identity),
        "--nodes": config.nodes,
        "--ntasks-per-node": 1,
        "--cpus-per-task": runs * (slurm.cpus_per_node or max(stage.ranks_per_node for stage in plan.stages)),
        "--gres": f"gpu:{config.gpus}" if config.gpus else "",
        "--partition": slurm.partition,
        "--account": slurm.account,
        "--qos": slurm.qos,
        "--time": slurm.time,
        "--mem": re.sub(r"^\d+", lambda found: str(runs * int(found[0])), slurm.memory),
        "--constraint": slurm.constraint,
        "--chdir": config.workspace,
        "--output": log.replace("%", "%%"),
        "--open-mode": "append",
        "--export": "ALL",
    }
    ours: Flags = {flag: str(value) for flag, value in settings.items() if value}
    if slurm.requeue is not None:
        ours["--requeue" if slurm.requeue else "--no-requeue"] = None
    theirs = _user_options(slurm.options)
    if job := awaited_job(plan):  # so that it holds no card while it waits
        # A shared job's exit code is no one run's. The driver looks at the other run itself in any case.
        when = "afterany" if runs_per_job(RunDir(plan.after).plan) > 1 else "afterok"
        theirs["--dependency"] = ",".join(filter(None, [theirs.get("--dependency"), f"{when}:{job}"]))
        theirs["--kill-on-invalid-dep"] = "yes"
    dropped = _left_to_the_site(plan, theirs) | {
        flag for flag in ours if theirs.keys() & {flag, *_RIVALS.get(flag, ())}
    }
    return {flag: value for flag, value in ours.items() if flag not in dropped} | theirs


def directives(request: Flags) -> list[str]:
    return [_directive(flag, value) for flag, value in request.items()]


def script_text(head: list[str], body: list[str]) -> str:
    return "\n".join(["#!/bin/sh", *head, "", "cd /", *body, ""])


def batch_script(plan: Plan, run_dir: str, log: str, driver: list[str] | None = None) -> str:
    """The script's text. `driver` starts the run's own copy of containerrun, once it has one."""
    argv = [*(driver or [sys.executable, "-m", DRIVER]), run_dir]
    return script_text(directives(request_of(plan, log)), [f"exec {join(argv)}"])


def interactive_flags(plan: Plan) -> list[str]:
    """The part of the request that says what kind of node is wanted, for srun."""
    request = request_of(plan, "").items()
    return [flag if value is None else f"{flag}={value}" for flag, value in request if _CHOOSES_A_NODE.fullmatch(flag)]
