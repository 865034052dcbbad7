"""Secrets: read when a run starts or resumes, and never stored."""

import io
import os
import re
from pathlib import Path

from containerrun import limits
from containerrun.config.file import read_text
from containerrun.config.schema import Run
from containerrun.errors import Error, Findings

_REFERENCE = re.compile(r"\$\{[A-Za-z_]\w*(:?-[^}]*)?\}|\$[A-Z_][A-Z0-9_]+(/|:|$)")


def _read_env_file(path: Path, findings: Findings) -> dict[str, str]:
    from dotenv.parser import parse_stream

    secrets = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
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
        # Expanding would corrupt a password that has a $ in it. Single quotes say that the text is meant.
        if _REFERENCE.search(binding.value) and not re.match(r"[^=]*=\s*'", source):
            findings.warn(
                f"env_file: {where}: {binding.key} seems to refer to another variable, and is passed on as typed. "
                "Write the value out, or put it in single quotes if it is meant as it is."
            )
        secrets[str(binding.key)] = binding.value
    return secrets


def read_secrets(config: Run, findings: Findings | None = None) -> dict[str, str]:
    """The env_file's values, under those of the `pass_env` and `notify` names that are set."""
    try:
        from_file = _read_env_file(Path(config.env_file), findings or Findings()) if config.env_file else {}
    except Error as error:
        raise Error(f"env_file: {error}") from None
    secrets = from_file | {name: os.environ[name] for name in (*config.pass_env, *config.notify) if name in os.environ}
    for name, value in from_file.items():
        if len(value.encode()) > limits.VALUE_BYTES:
            raise Error(f"env_file: {name} is over {limits.VALUE_BYTES:,} bytes. Give the path of a file instead.")
    return secrets


def without_passed(error: Error, names: list[str]) -> Error:
    """The error, less the values of these variables, which a placeholder may have put into a key that it quotes."""
    values = sorted((value for name in names if len(value := os.environ.get(name, "")) >= 4), key=len, reverse=True)
    # A quoted value is cut short, so its start is enough.
    pattern = "|".join(re.escape(value[:40]) + f"(?:{re.escape(value[40:])}|[^\\s']*)" for value in values)
    return error.reworded(re.sub(pattern, "[secret]", str(error))) if values else error
