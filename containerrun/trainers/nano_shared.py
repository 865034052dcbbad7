"""What the nanoGPT and nanochat trainers share: finding the script's words, and writing templates."""

import re
import shlex
from contextlib import suppress

from containerrun.trainers.base import Command


def script_words(command: Command, script: re.Pattern[str]) -> list[str]:
    """The command's words. For a `shell` stage, those of its first simple command with a word that matches."""
    text = re.sub(r"\$(?:CR_RUN_DIR\b|\{CR_RUN_DIR\})", "${run_dir}", command.shell.replace("\\\n", " "))
    for part in re.split(r"[\n;|&]|\d?>", text):
        with suppress(ValueError):  # a quotation that spans several parts
            words = shlex.split(part, comments=True)
            if any(map(script.search, words)):
                return [word for word in words if word != "$@"] + command.words
    return command.words


def shell_notes(command: Command) -> list[str]:
    is_passed_on = not command.shell or re.search(r"\$\{?@", command.shell)
    return [] if is_passed_on else ['`shell` must give "$@" to the training script, or it cannot be told to resume.']


def as_template(path: str) -> str:
    """A template that gives this path back, with the run's directory filled in."""
    return re.sub(r"\$\{(?!run_dir\})", "$${", path)
