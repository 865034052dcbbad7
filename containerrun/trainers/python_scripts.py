"""Reads a Python script's text and arguments to learn how it trains. The script is parsed, never run."""

import re
import shlex

from containerrun.config.scripts import simple_commands
from containerrun.trainers.base import Command


def all_words(words: list[str]) -> list[str]:
    """Returns the words, with any that is itself a line of shell split into its own."""
    try:
        return [part for word in words for part in (shlex.split(word, True) if " --" in word else [word])]
    except ValueError:
        return words


def words_of(command: Command) -> list[str]:
    return all_words([*command.shell.split(), *command.words])


def option(words: list[str], name: str) -> str | None:
    """Returns the last value of `--NAME VALUE`, `--NAME=VALUE` or Hydra's `NAME=VALUE`. `name` is a regex."""
    value = None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        key, equals, rest = word.partition("=")
        if (equals or key.startswith("--")) and re.fullmatch(name, key.lstrip("-+").replace("-", "_")):
            value = rest.strip("'\"") if equals else following
    return value


def count_option(words: list[str], name: str) -> int | None:
    """Returns an option's value if that is a whole number above 0, and otherwise None."""
    value = option(words, name) or ""
    return int(value) or None if re.fullmatch(r"[0-9]{1,15}", value) else None


def written_folder(source: str, before: str) -> str:
    """A plain path that follows this regular expression in the script; empty if there is none."""
    match = re.search(rf"""\b(?:{before})\s*["']([\w./-]+)["']\s*[,)]""", source)
    return match[1] if match else ""


def folder_option(argv: list[str], name: str) -> str | None:
    """Returns the folder that an option names, or None if it is missing or a shell or Hydra has yet to fill it in."""
    folder = option(all_words(argv), name)
    return folder if folder and not re.search(r"\$(?!\{run_dir\})", folder) else None


def imports(source: str, packages: str) -> bool:
    return bool(re.search(rf"^[ \t]*(?:from +|import +(?:[\w. ]+, *)*)(?:{packages})\b", source, re.MULTILINE))


def script_words(command: Command, script: re.Pattern[str]) -> list[str]:
    """Returns the command's words. For a `shell` stage, those of its first command with a word that matches."""
    text = re.sub(r"\$(?:CR_RUN_DIR\b|\{CR_RUN_DIR\})", "${run_dir}", command.shell)
    for words in simple_commands(re.sub(r"\d?>", ";", text)):  # a redirection is no argument
        if any(map(script.search, words)):
            return [word for word in words if word != "$@"] + command.words
    return command.words


def shell_notes(command: Command) -> list[str]:
    is_passed_on = not command.shell or re.search(r"\$\{?@", command.shell)
    return [] if is_passed_on else ['`shell` must give "$@" to the training script, or it cannot be told to resume.']


def as_template(path: str) -> str:
    """Escapes a path for use as a template, in which only `${run_dir}` is filled in."""
    return re.sub(r"\$\{(?!run_dir\})", "$${", path)
