"""The batch script: sbatch's directives, and one line that starts the driver."""

import re
import sys
from shlex import join

from containerrun.errors import Error
from containerrun.plan.model import Plan

_SHORT = {"-p": "--partition", "-A": "--account", "-q": "--qos", "-t": "--time", "-c": "--cpus-per-task"}
_SHORT |= {"-C": "--constraint", "-J": "--job-name", "-N": "--nodes", "-n": "--ntasks", "-G": "--gpus"}
_SHORT |= {"-o": "--output", "-D": "--chdir", "-a": "--array", "-W": "--wait"}
_RIVALS = {
    "--gres": ("--gpus", "--gpus-per-node", "--gpus-per-task"),
    "--mem": ("--mem-per-cpu", "--mem-per-gpu"),
    "--cpus-per-task": ("--cpus-per-gpu",),
    "--requeue": ("--no-requeue",),
    "--no-requeue": ("--requeue",),
}
_NOT_ONE_JOB = ("--wrap", "--array", "--wait", "--test-only", "--clusters", "--help", "--usage", "--version")


def python_argv(module: str, *words: str) -> list[str]:
    """Run a module of ours on a compute node, where the working directory must not shadow anything."""
    start = "import runpy, sys; sys.path.remove(''); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-c", start, module, *words]


def _directive(flag: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {flag}"
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise Error(f"slurm: {flag} would hold a control character, which a batch script cannot. Remove it.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {flag}{'=' if flag.startswith('--') else ' '}{value}"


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
        flag = found[1] or _SHORT.get(found[3], found[3])
        # sbatch takes any unambiguous start of a flag.
        if any(flag == other or (len(flag) > 3 and other.startswith(flag)) for other in _NOT_ONE_JOB):
            raise Error(f"slurm.options: {flag} would not start one job that we can follow. Remove it.")
        parsed[flag] = found[2] if found[1] else found[4]
    return parsed


def batch_script(plan: Plan, run_dir: str, log: str) -> str:
    config, slurm = plan.config, plan.config.slurm
    assert slurm
    if "\\" in config.run_root:
        raise Error("run_root: Slurm cannot write to a path with a backslash in it. Choose another.")
    settings = {
        "--job-name": str(plan.identity),
        "--nodes": config.nodes,
        "--ntasks-per-node": 1,
        "--cpus-per-task": slurm.cpus_per_node or max(stage.ranks_per_node for stage in plan.stages),
        "--gres": f"gpu:{config.gpus}" if config.gpus else "",
        "--partition": slurm.partition,
        "--account": slurm.account,
        "--qos": slurm.qos,
        "--time": slurm.time,
        "--mem": slurm.memory,
        "--constraint": slurm.constraint,
        "--chdir": config.workspace,
        "--output": log.replace("%", "%%"),
        "--open-mode": "append",
        "--export": "ALL",
    }
    ours: dict[str, str | None] = {flag: str(value) for flag, value in settings.items() if value}
    if slurm.requeue is not None:
        ours["--requeue" if slurm.requeue else "--no-requeue"] = None
    theirs = _user_options(slurm.options)
    kept = {flag: value for flag, value in ours.items() if not theirs.keys() & {flag, *_RIVALS.get(flag, ())}}
    lines = [_directive(flag, value) for flag, value in (kept | theirs).items()]
    return "\n".join(["#!/bin/sh", *lines, "", f"exec {join(python_argv('containerrun.driver.batch', run_dir))}", ""])
