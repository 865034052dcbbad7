"""Plans a run as cron would, and compares that with what it means in the user's shell.

What would make it another run is refused: a placeholder's value, the Docker engine, the program that `command` finds,
or a secret that only the shell has. What only may do so is a warning: the programs of a hook or a `shell` script,
PYTHONPATH and LD_LIBRARY_PATH.
"""

import json
import os
import re
import shutil
import subprocess
from typing import Any, NamedTuple

from containerrun.backends.registry import scheduler_class
from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings
from containerrun.nodes.task_files import build_argv
from containerrun.operations.start.preflight import Preflight
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan, Request
from containerrun.secrets.shapes import in_value

_LIKELY_CAUSES = re.compile(r"DOCKER_\w+|SSH_AUTH_SOCK|SLURM_CONF|LD_LIBRARY_PATH|PYTHONPATH|PATH")
_FIX = "Run `crontab -e` and add, above any containerrun line:"


class Resolution(NamedTuple):
    """What a run means in one environment. It crosses a pipe as JSON, so it holds no secret's value."""

    problem: str = ""
    code: int = 0
    settings: dict[str, Any] = {}  # noqa: RUF012
    """What must be the same under cron."""
    doubts: dict[str, Any] = {}  # noqa: RUF012
    """What had better be, though a script may set it up for itself."""
    variables: list[str] = []  # noqa: RUF012
    """The variables that placeholders read."""
    missing_secrets: list[str] = []  # noqa: RUF012
    schedule: str = ""
    has_failure_hook: bool = False
    may_hang: bool = False


def _programs(names: list[str]) -> dict[str, str]:
    """Finds programs on PATH. Only the folder is resolved, as a virtual environment's python is a link."""
    found = {name: shutil.which(name) for name in names if re.fullmatch(r"[\w.+-]+", name)}
    return {
        f"the program {name}": os.path.join(os.path.realpath(os.path.dirname(path)), name) if path else "not found"
        for name, path in found.items()
    }


def _first_words(script: str) -> list[str]:
    return re.findall(r"(?:^|[\n;|&(])\s*(?:exec\s+)?([\w.+-]+)(?=\s|$)", script)


def _host_programs(plan: Plan, stage: Stage) -> tuple[list[str], list[str]]:
    """Lists the programs that the stage surely finds through our PATH, and those that it may."""
    if stage.runtime_kind.is_container or plan.is_remote or "PATH" in stage.env or stage.prelude.strip():
        return [], []
    binding, node, build = Binding(plan, stage, Facts()), plan.nodes[0], plan.config.build
    processes = [*binding.processes(node)[:1], binding.launcher(node)] if stage.command else []
    sure, scripts = [process.argv[0] for process in processes if process], [stage.shell]
    if build and stage == plan.main_stage:
        sure += build_argv(binding)[:1] if build.command else []
        scripts.append(build.shell)
    return sure, _first_words("\n".join(scripts))


def _surroundings(plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    config = plan.config
    scope = Binding(plan, None, Facts()).scope()
    hooks = {key: scope.fill(getattr(config, key), key) for key in ("on_success", "on_failure")}
    settings = hooks | {key: getattr(config, key) for key in ("gpus", "gpu_pool", "env_file", "keep")}
    settings |= scheduler_class(plan.config).setup.cron_settings(plan)
    doubts: dict[str, Any] = {}
    for stage in plan.stages:
        sure, maybe = _host_programs(plan, stage)
        settings |= _programs(sure)
        doubts |= _programs(maybe)
    for hook in hooks.values():
        doubts |= _programs(hook[:1] if isinstance(hook, list) else _first_words(hook))
    if not (plan.is_remote or all(stage.runtime_kind.is_container for stage in plan.stages)):
        inherited = (name for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name not in plan.main_stage.env)
        doubts |= {name: os.environ.get(name) for name in inherited}
    return settings, doubts


def resolve(request: Request) -> Resolution:
    """Runs all of pre-flight in this process's environment, and returns what the run means there."""
    findings, missing = Findings(), []
    preflight = Preflight(request, findings, lambda _: None)
    try:
        planned = preflight.check().planned
        missing = [name for name in planned.plan.config.pass_env if name not in planned.secrets]
        findings.refuse()
    except Error as error:
        variables = list(preflight.draft.scope.used_environment) if preflight.draft else []
        return Resolution(str(error), error.code, variables=variables, missing_secrets=missing)
    assert preflight.draft
    plan, config = planned.plan, planned.plan.config
    settings, doubts = _surroundings(plan)
    return Resolution(
        settings={key: value for key, value in plan.settings.items() if not key.startswith("$")} | settings,
        doubts=doubts,
        variables=[*preflight.draft.scope.used_environment, *plan.environment],
        missing_secrets=missing,
        schedule=config.schedule,
        has_failure_hook=bool(config.on_failure),
        may_hang=not (config.timeout or scheduler_class(config).has_time_limit)
        and any(stage.stall_timeout == 0 and not stage.timeout for stage in plan.stages),
    )


def _resolve_in(argv: list[str], env: dict[str, str]) -> Resolution:
    home = env["HOME"] if os.access(env["HOME"], os.X_OK) else "/"
    try:
        # With no terminal, as under cron: ssh must not be able to ask for a passphrase.
        done = subprocess.run(
            argv, env=env, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
        )
    except OSError as error:
        return Resolution(f"{argv[0]} cannot be started: {error.strerror}")
    try:
        return Resolution(*json.loads(done.stdout))
    except (ValueError, TypeError):
        last_line = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        return Resolution(f"{argv[0]} does not work there: {last_line}")


def _differing(here: dict[str, Any], there: dict[str, Any]) -> list[str]:
    return [key for key in {**here, **there} if here.get(key) != there.get(key)]


def _shown(key: str, here: dict[str, Any], there: dict[str, Any]) -> str:
    mine, crons = ("unset" if side.get(key) is None else str(side[key])[:200] for side in (here, there))
    return f"{key}: {mine} here, but {crons} under cron"


def _causes(keys: list[str]) -> list[str]:
    """Lists the variables, other than those in placeholders, that can be behind these differences."""
    docker = ["DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"]
    named = [key for key in keys if key.isupper()]
    return named + docker * ("the Docker engine" in keys) + ["PATH"] * any("the program" in key for key in keys)


def _fix(names: list[str], env: dict[str, str]) -> str:
    differing = [name for name in dict.fromkeys(names) if os.environ.get(name) != env.get(name)] or ["HOME"]
    secret = [name for name in differing if in_value(name, os.environ.get(name, ""))]
    lines = [f"\n  {name}={os.environ[name]}" for name in differing if name in os.environ and name not in secret]
    extra = [name for name in differing if name not in os.environ]
    fixes = [f"Your crontab sets {', '.join(extra)}: set it in this shell too, or remove it there."] if extra else []
    for name in secret:
        fixes.append(f"{name} holds a secret. Put it in an env_file, which the ranks get, in place of ${{env.{name}}}.")
    return "\n".join(fixes + ([_FIX + "".join(lines)] if lines else []))


def compare_with_cron(here: Resolution, argv: list[str], env: dict[str, str], findings: Findings) -> None:
    """Raises Error if the run would differ in cron's environment `env`. `argv` prints the run's Resolution."""
    there = _resolve_in(argv, env)
    variables = here.variables + there.variables
    if lost := [name for name in there.missing_secrets if name not in here.missing_secrets]:
        raise Error(
            f"pass_env: cron will not have {', '.join(lost)}. Put it in a file as {lost[0]}=VALUE, and name that file "
            "in `env_file`. To go without, take it out of pass_env."
        )
    if there.problem:
        named = [name for name in variables if os.environ.get(name) != env.get(name)]
        likely = named or [name for name in sorted(os.environ) if _LIKELY_CAUSES.fullmatch(name)]
        raise Error(f"it plans in this shell, but not in cron's bare environment: {there.problem}\n{_fix(likely, env)}")
    if keys := _differing(here.settings, there.settings):
        listed = "".join(f"\n  {_shown(key, here.settings, there.settings)}" for key in keys)
        raise Error(f"under cron it would not be the same run:{listed}\n{_fix(variables + _causes(keys), env)}")
    if keys := _differing(here.doubts, there.doubts):
        listed = "; ".join(_shown(key, here.doubts, there.doubts) for key in keys)
        findings.warn(f"{listed}. If that matters: {_fix(_causes(keys), env)}")
    if there.missing_secrets:
        findings.warn(f"pass_env: cron will not have {', '.join(there.missing_secrets)}. Put secrets in an env_file.")
