"""Runs `on_success` and `on_failure`, which are host commands that get the status on stdin.

Text is run by sh, and an array as it is, in the workspace. If runs.toml cannot be read, the last run's `on_failure` is
used.
"""

import json
import os
import signal
import subprocess
from typing import IO, Any

from containerrun.backends.registry import scheduler_class
from containerrun.config.placeholders import Expression, NoWord, Scope, as_text, pieces
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.plan.bind import Binding, Facts, known_values, variable_name
from containerrun.plan.model import Plan
from containerrun.secrets.references import Secrets, labels_in, revealed
from containerrun.text import duration


def _shell_line(template: str, scope: Scope, env: dict[str, str]) -> str:
    """Turns each placeholder into a suitably quoted variable, so that its value is never read as shell."""
    line, quote = "", ""  # a comment counts as a quote: an apostrophe in one opens nothing
    for piece in pieces(template):
        if isinstance(piece, Expression) and piece != "'${'":
            name = f"CONTAINERRUN_WORD_{len(env)}"
            if isinstance(value := scope.evaluate(piece), NoWord):
                continue
            env[name] = as_text(value)
            line += {"": '"${%s}"', "#": "%s", '"': "${%s}", "'": "'\"${%s}\"'"}[quote] % name
            continue
        text, escaped = "${" if isinstance(piece, Expression) else piece, False
        for character in text:
            if quote == "#":
                quote = "" if character == "\n" else quote
            elif not escaped and character in "'\"" and quote in ("", character):
                quote = "" if quote else character
            elif not quote and character == "#" and line[-1:] in " \t\n;":
                quote = "#"
            escaped = not escaped and character == "\\" and quote not in ("'", "#")
            line += character
    return line


def _command(plan: Plan, key: str, facts: Facts, status: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    hook, scope = getattr(plan.config, key), Binding(plan, None, facts).scope()
    env = {"CR_NAME": plan.name, "CR_STATE": status["state"]}
    with passed_over(Error):  # a refused run's params may be what is wrong with it
        env |= {variable_name(name): as_text(value) for name, value in known_values(scope).items()}
    if isinstance(hook, list):
        return scope.words(hook, key), env
    return ["sh", "-c", _shell_line(hook, scope, env)], env


def run_hook(
    plan: Plan, key: str, facts: Facts, status: dict[str, Any], secrets: Secrets, output: IO[bytes] | int
) -> str | None:
    """Runs the hook, and returns what went wrong with it, if anything did."""
    config = plan.config
    # A hook that starts the next run must not take it to be inside this job, which is ending.
    passing = scheduler_class(config).passing_variables
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(passing)}
    try:
        argv, env = _command(plan, key, facts, status)
        argv, env = revealed([argv, env], secrets)
        if unknown := labels_in([argv, [value for name, value in env.items() if not name.startswith("CR_")]]):
            raise Error(f"it needs the secret {unknown[0]}, which is not recorded. Only the run's driver had it")
        hook = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=config.workspace if os.path.isdir(config.workspace) else os.path.dirname(plan.file),
            env=inherited | secrets | env,
            start_new_session=True,
        )
    except (Error, OSError) as error:
        return f"{key} could not be started: {error}"
    try:
        hook.communicate(json.dumps(status).encode() + b"\n", timeout=config.hook_timeout)
    except subprocess.TimeoutExpired:
        os.killpg(hook.pid, signal.SIGKILL)
        hook.wait()
        return f"{key} was killed after {duration(config.hook_timeout)} (hook_timeout)"
    if hook.returncode < 0:
        return f"{key} was killed by signal {-hook.returncode}"
    return f"{key} exited with code {hook.returncode}" if hook.returncode else None
