"""Collects a run's secrets, keeps them out of its plan, and finds them again in each later process.

They come by `pass_env`, `env_file` and `notify`, or are typed into a value. To lift a typed one is to replace it by a
reference, which secrets/references.py describes.
"""

import io
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream
from msgspec.structs import replace

from containerrun import limits
from containerrun.config import sent
from containerrun.config.file import read_config, read_text, to_toml
from containerrun.config.merge import Table, load_run, params_of, path_of, read_runs, typed
from containerrun.config.placeholders import as_text
from containerrun.config.schema import CLUSTERS, Run
from containerrun.config.spelling import from_json, to_json
from containerrun.errors import Error, Findings
from containerrun.plan.model import Plan, Request
from containerrun.secrets import hiding, shapes
from containerrun.secrets.references import Secrets, labels_in, lifted, variable
from containerrun.secrets.shapes import REFERENCE, SecretSpan, is_secret, looks_random

CARRIED = "CONTAINERRUN_CARRIED_"
_held: dict[str, Secrets] = {}
"""By uid: those of the run that this process drives, as they were when it was started."""
_SCRIPTS = ("shell", "prelude", "ready", "on_success", "on_failure")
_WORDS = ("command", "launcher_args", "resume_args", "options")
_REACH_A_PROCESS = {*_SCRIPTS, *_WORDS, "env", "params", "build", "docker", "apptainer", "stages"}
_LIFTED_KEYS = {*_REACH_A_PROCESS, *CLUSTERS, "image"}
_ENV_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?:(:?[-?])((?:[^{}]|\$\{\w+\})*))?\}", re.ASCII)


def _expanded(text: str, known: dict[str, str], where: str) -> str:
    """Expands `${NAME}`, with any `:-default` or `:?`, in an env_file. Any other `$` stays, as passwords have them."""

    def value_of(match: re.Match[str]) -> str:
        name, operator, default = match.groups()
        value = known.get(name)
        if operator and (value is None or (operator[0] == ":" and not value)):
            value = _expanded(default, known, where) if operator[-1] == "-" else None
        if value is None:
            raise Error(f"{where}: {name} is not set. Set it, or put the value in single quotes to keep it as typed.")
        return value

    return _ENV_VARIABLE.sub(value_of, text)


def _read_env_file(path: Path, passed: dict[str, str]) -> dict[str, str]:
    values: dict[str, str] = {}
    came = sent.env_file_text(str(path))
    for binding in parse_stream(io.StringIO(read_text(path) if came is None else came)):
        source = binding.original.string
        line = binding.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        # The line itself is never quoted back: it holds a secret.
        where = f"{path}, line {line}"
        if binding.key is None and not binding.error:
            continue
        if binding.value is None or not re.fullmatch(r"[A-Za-z_]\w*", binding.key or "", re.ASCII):
            raise Error(f"{where}: expected NAME=value, with any quotes closed.")
        if re.match(r"[^=]*=\s*[\u2018\u2019\u201c\u201d]", source):
            raise Error(f"{where}: the value is in curly quotes. Use straight ones.")
        # dotenv would make one backslash of two, and so change a password.
        as_typed = re.match(r"[^=]*=\s*'((?:\\'|[^'])*)'", source)
        text = as_typed[1].replace("\\'", "'") if as_typed else binding.value
        value = os.fsdecode(text.encode())  # programs get UTF-8, whatever our own locale is
        if not as_typed:
            value = _expanded(value, {**os.environ, **values, **passed}, where)
        if len(os.fsencode(value)) > limits.VALUE_BYTES:
            raise Error(f"{binding.key} is over {limits.VALUE_BYTES:,} bytes. Give the path of a file instead.")
        values[str(binding.key)] = value
    return values


def _hide_given(config: Run, secrets: Secrets) -> None:
    """Hides the secrets. An env_file's plain settings, such as DEBUG=1, stay readable in our own messages."""
    for name, value in secrets.items():
        if name.startswith(hiding.PREFIX) or name in (*config.pass_env, *config.notify) or is_secret(name, value):
            hiding.hide(value, only_in_quotes=value in config.workspace + config.run_root)
        elif len(value) > 3:
            hiding.hide(value, only_in_quotes=not looks_random(value) or value in repr(config))
        hiding.notice("", value)


def _passed_secrets(config: Run) -> Secrets:
    return Secrets({name: os.environ[name] for name in (*config.pass_env, *config.notify) if name in os.environ})


def read_secrets(config: Run) -> Secrets:
    """Reads the env_file, and lays the `pass_env` and `notify` variables that are set over it."""
    passed = _passed_secrets(config)
    try:
        return Secrets((_read_env_file(Path(config.env_file), passed) if config.env_file else {}) | passed)
    except Error as error:
        raise Error(f"env_file: {error}") from None


class Lifter:
    """Replaces typed secrets by references, and keeps them in `values`. `suffix` tells two in one place apart."""

    def __init__(self, values: dict[str, str] = lifted, suffix: Callable[[str], str] = lambda _: "") -> None:
        self._values, self._suffix = values, suffix
        self._own: dict[str, str] = {}
        self._stands_for: dict[str, set[str]] = {}

    def look_at(self, table: Table) -> None:
        """Learn which params and variables stand in a secret's place, as `k` does in `--api-key ${k}`."""
        scout = Lifter({})
        scout.table(table)
        self._stands_for = scout._stands_for

    def _reference(self, place: str, value: str) -> str:
        label = first = re.sub(r"[^\w.-]", "_", place, flags=re.ASCII) + self._suffix(value)
        number = 1
        while self._own.setdefault(variable(label), value) != value:
            label = f"{first}.{(number := number + 1)}"
        self._values[variable(label)] = value
        hiding.hide(value)
        return f"%secret.{label}%"

    def _lift(self, place: str, text: str, found: list[SecretSpan], *, filled: bool = True, split: bool = False) -> str:
        """Replaces the spans by references. `filled`: it has placeholders. `split`: no shell removes its quotes."""
        result, end = "", 0
        for one in found:
            value, name = text[one.start : one.end], one.name.lstrip("-")
            if filled and "${" in value.replace("$${", ""):
                if whole := re.fullmatch(r"\$\{\s*([\w.]+)(\s+or\s.*)?\s*\}", value):
                    self._stands_for.setdefault(whole[1], set()).add("key" if name == "url-user" else one.name)
                result += text[end : one.start] + self._lift(place, value, _literals(one.name, value))
                end = one.end
                continue
            value = value.replace("$${", "${") if filled else value
            with suppress(ValueError):
                hiding.hide(word := "".join(shlex.split(value)) if one.is_shell else value)
                value = word if split else value
            is_whole = place == name or place.endswith(f".{name}")
            result += text[end : one.start] + self._reference(place if is_whole else f"{place}.{name}", value)
            end = one.end
        return result + text[end:]

    def words(self, place: str, words: Sequence[str], *, filled: bool = False) -> list[str]:
        each = zip(words, shapes.in_words(words), strict=True)
        return [self._lift(place, word, found, filled=filled) for word, found in each]

    def _value(self, path: list[str], value: Any, place: str) -> Any:
        key, is_free = path[-1], not {"env", "params", "build_args"}.isdisjoint(path[:-1])
        if isinstance(value, dict):
            return {name: self._value([*path, name], item, f"{place}.{name}") for name, item in value.items()}
        if isinstance(value, list) and key == "stages" and not is_free:
            return [self.table(one, f"{place}.{n}.") if isinstance(one, dict) else one for n, one in enumerate(value)]
        if isinstance(value, list) and all(isinstance(item, str) for item in value) and not is_free:
            return self.words(place, value, filled=True)
        if isinstance(value, list):
            return [self._value(path, item, place) for item in value]
        if isinstance(value, str) and key in (*_SCRIPTS, *_WORDS) and not is_free:
            lines = re.sub(r"(?<!\\)\n", " ", value) if key in _WORDS else value
            return self._lift(place, value, shapes.in_script(lines), split=key in _WORDS)
        found = self._in_value(key, text := as_text(value), key if "params" in path else "")
        return self._lift(place, text, found) if found else value

    def _in_value(self, name: str, text: str, placeholder: str) -> list[SecretSpan]:
        """Finds the secrets in a param or a variable, which the run's keys refer to as `placeholder`."""
        if any(shapes.is_secret(place, text) for place in self._stands_for.get(placeholder, ())):
            return [] if labels_in(text) else [SecretSpan(0, len(text), name)]
        return shapes.in_value(name, text)

    def table(self, table: Table, place: str = "") -> Table:
        return {
            key: self._value([key], value, place + key) if key in _LIFTED_KEYS else value
            for key, value in table.items()
        }

    def override(self, override: str, params: Table) -> str:
        key, equals, text = override.partition("=")
        path = path_of(key.strip(), params)
        value = typed(text)
        value = value if isinstance(value, str | list | dict) else text
        if path[0] not in _LIFTED_KEYS or (new := self._value(path, value, f"set.{key.strip()}")) == value:
            return override
        return key + equals + (new if isinstance(new, str) and typed(new) == new else to_toml(new))

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Returns the environment as placeholders see it, with references in place of secrets."""
        return {
            name: self._lift(name, value, self._in_value(name, value, f"env.{name}"), filled=False)
            for name, value in sorted(variables.items())
            if not name.startswith(hiding.PREFIX)
        }


def _literals(name: str, template: str) -> list[SecretSpan]:
    """Finds a secret that is written out beside a placeholder, as in `${env.TOKEN or 'text'}` or `${TOKEN:-text}`."""
    default = re.search(r"""(?:\sor\s+["']|\w:?-)([^"'$}]+)["']?\s*\}$""", template)
    if default and not labels_in(default[1]) and shapes.is_secret(name, default[1]):
        return [SecretSpan(*default.span(1), "default")]
    return [one for one in shapes.in_value("", template)[:1] if "${" not in template[one.start : one.end]]


def check_places(config: Any) -> None:
    """Refuse a secret in a key that we use ourselves, such as a path: it would have to be stored."""
    for table in (config, *config.stages):
        for key in table.__struct_fields__:
            if key not in _REACH_A_PROCESS and (labels := labels_in(getattr(table, key))):
                raise Error(
                    f"{key}: it holds the secret {labels[0]}, and would be recorded. "
                    "Give secrets by `pass_env` or `env_file`, and log in to a registry with its own command."
                )


def lift(request: Request, findings: Findings) -> tuple[Request, Table, dict[str, str]]:
    """Returns the request, its run's table and the environment for placeholders, with references for secrets."""
    file, name, lifter = Path(request.identity.file), request.identity.name, Lifter()
    document = read_config(file) if request.document is None else request.document
    table = load_run(file, name, request.overrides, findings, document)
    defaults, runs = read_runs(file, Findings(), document)
    for other in (defaults, *runs.values()):  # all are hidden, which also keeps the file out of git.diff
        Lifter({}).table(other)
        hiding.notice("", other.get("sweep"))
    lifter.look_at(table)
    overrides = tuple(lifter.override(override, params_of(table)) for override in request.overrides)
    if overrides != request.overrides:
        table = load_run(file, name, overrides, Findings(), document)
    request = request._replace(overrides=overrides, args=tuple(lifter.words("ARGS", request.args)))
    for passed in table["pass_env"] if isinstance(table.get("pass_env"), list) else ():
        hiding.hide(os.environ.get(str(passed), ""))  # a placeholder may put it into a key that an error quotes
    return request, lifter.table(table), lifter.environment(os.environ)


def lifted_plan(plan: Plan) -> Plan:
    """Takes the secrets out of a plan that was stored with them, so that a rerun does not copy them."""
    lifter = Lifter()
    lifter.look_at(plan.table)
    return replace(
        plan,
        table=lifter.table(plan.table, "stored."),
        config=from_json(to_json(lifter.table(from_json(to_json(plan.config)), "stored.")), type(plan.config)),
        overrides=[lifter.override(override, plan.config.params) for override in plan.overrides],
        args=lifter.words("ARGS", plan.args),
        environment=lifter.environment(plan.environment),
    )


def _labels(plan: Plan) -> list[str]:
    config = repr(plan.config)
    named = set(re.findall(r"env\.(\w+)", config))  # a draft's plan still has the whole environment
    return labels_in((config, plan.args, [value for name, value in plan.environment.items() if name in named]))


def has_secrets(plan: Plan) -> bool:
    return bool(plan.config.pass_env or plan.config.env_file or _labels(plan))


def _read_again(plan: Plan) -> dict[str, str]:
    """Returns the typed secrets that runs.toml and the environment still hold."""
    values: dict[str, str] = {}
    lifter = Lifter(values)
    lifter.look_at(plan.table)
    with Findings().collect():
        lifter.table(load_run(Path(plan.file), plan.name, (), Findings()))
    lifter.environment(os.environ)
    return values


def _typed(plan: Plan) -> dict[str, str]:
    names = [variable(label) for label in _labels(plan)]
    found = {**os.environ, **lifted}
    found = found if all(name in found for name in names) else _read_again(plan) | found
    return {name: found[name] for name in names if name in found}


def load_secrets(plan: Plan, findings: Findings) -> Secrets:
    """Returns those of the run's secrets that can be found. From here on, this process hides them."""
    if plan.uid in _held:
        return _held[plan.uid]
    secrets = _passed_secrets(plan.config)
    with findings.collect():
        secrets = read_secrets(plan.config)
    secrets.update(_typed(plan))
    _hide_given(plan.config, secrets)
    for name in plan.config.pass_env:
        if name not in secrets and name not in plan.given_secrets:
            findings.warn(f"pass_env: {name} is not set, so the ranks will not get it.")
    return secrets


def _how_to_give(plan: Plan, label: str) -> str:
    place = label.partition(".")[0]
    if place in plan.environment:
        return f"Set {place}."
    is_swept = re.search(r"\.[0-9a-f]{8}$", label)
    again = {"set": "Run the sweep again" if is_swept else "Give its --set again", "ARGS": "Type it again after --"}
    return f"{again.get(place, 'Put it back in runs.toml')}, or set {variable(label)}."


def lacking(plan: Plan, secrets: Secrets) -> list[str]:
    """Returns a message for each secret that the run was given, and that is not among these."""
    config, given = plan.config, plan.given_secrets
    fixes = {label: _how_to_give(plan, label) for label in _labels(plan) if variable(label) not in secrets}
    for name in (name for name in given if name not in secrets):
        if name in config.pass_env:
            fixes[name] = f"Set {name}, or take it out of pass_env."
        elif given[name] == "env_file" and config.env_file:
            fixes[name] = f"Put it back in {config.env_file}, if only as {name}=."
    return [f"the run was given the secret {name}, which is not recorded. {fix}" for name, fix in fixes.items()]


def unknown_variables(plan: Plan, secrets: Secrets, findings: Findings) -> list[str]:
    """Warns of each typed secret that cannot be found, and returns their variables. For `shell` and `exec`."""
    unknown = [label for label in _labels(plan) if variable(label) not in secrets]
    for label in unknown:
        findings.warn(f"the secret {label} is not recorded, so it is empty here. To have it, set {variable(label)}.")
    return list(map(variable, unknown))


def require_secrets(plan: Plan) -> Secrets:
    """Returns the run's secrets to a process that is about to start ranks. Raises Error if one is missing."""
    secrets = load_secrets(plan, findings := Findings())
    for problem in lacking(plan, secrets):
        findings.add(problem)
    findings.refuse()
    return secrets


def check_secrets(plan: Plan, findings: Findings) -> Secrets:
    """Checks the secrets before a start, and exports the typed ones, for the driver and sbatch to inherit."""
    secrets = load_secrets(plan, findings)
    for problem in lacking(plan, secrets):
        findings.add(problem)
    for name in sorted(plan.environment.keys() & {*secrets, *plan.config.pass_env}):
        if not re.fullmatch(REFERENCE, plan.environment[name]):
            findings.add(f"${{env.{name}}} would record a secret. The ranks get {name} in their environment.")
    by_engine = any(stage.runtime_kind.has_engine or stage.runtime_kind.is_made_by_cluster for stage in plan.stages)
    for name, value in secrets.items() if by_engine else ():
        if os.fsencode(value).decode(errors="ignore").encode() != os.fsencode(value) and name not in plan.config.notify:
            findings.add(f"the secret {name} is not UTF-8 text, and Docker passes on nothing else. Give it as base64.")
    os.environ.update({name: value for name, value in secrets.items() if name.startswith(hiding.PREFIX)})
    return secrets


def with_given(plan: Plan, secrets: Secrets) -> Plan:
    """Returns the plan with the names of the secrets that it must never start without."""
    names = (name for name in secrets if not name.startswith(hiding.PREFIX))
    config = plan.config
    keys = {name: key for key in ("notify", "pass_env") for name in getattr(config, key)}
    return replace(plan, given_secrets={name: keys.get(name, "env_file") for name in names})


def hold(plan: Plan, secrets: Secrets) -> None:
    """Keeps a run's secrets in this process, whatever becomes of the files that they came from."""
    _hide_given(plan.config, secrets)
    _held[plan.uid] = secrets


def carrying(plan: Plan) -> dict[str, str]:
    """Returns the environment for a later process of the run, in which `take_carried` finds the secrets."""
    return {**os.environ, **{CARRIED + name: value for name, value in _held.get(plan.uid, {}).items()}}


def take_carried(plan: Plan) -> None:
    names = [name for name in os.environ if name.startswith(CARRIED)]
    if names:
        hold(plan, Secrets({name.removeprefix(CARRIED): os.environ.pop(name) for name in names}))


def refuse_typed(request: Request) -> None:
    """Refuses a request that has a secret in it, before it is written to a crontab."""
    request = lift(request, Findings())[0]
    if labels := labels_in((request.overrides, request.args)):
        raise Error(
            f"the secret {labels[0]} would be written in your crontab. Put it in an env_file, as NAME=value, and "
            'have the script read that variable, or pass it on with `shell`, as "$NAME".'
        )
