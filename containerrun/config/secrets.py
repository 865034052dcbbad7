"""Secrets: read when a run starts or resumes, and never stored."""

import io
import os
import re
from pathlib import Path

from containerrun.config.file import read_text
from containerrun.config.schema import Run
from containerrun.errors import Error


def _read_env_file(path: Path) -> dict[str, str]:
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
        secrets[str(binding.key)] = binding.value
    return secrets


def read_secrets(config: Run) -> dict[str, str]:
    """The env_file's values, under those of the `pass_env` names that are set."""
    try:
        from_file = _read_env_file(Path(config.env_file)) if config.env_file else {}
    except Error as error:
        raise Error(f"env_file: {error}") from None
    return from_file | {name: os.environ[name] for name in config.pass_env if name in os.environ}
