"""The command line itself: help and completion."""

import re
import shlex

import click
import pytest

from containerrun.cli.main import cli


def public(command, path=()):
    yield " ".join(path), command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        if not (inner := command.get_command(context, name)).hidden:
            yield from public(inner, (*path, name))


COMMANDS = dict(public(cli))
LEAVES = {name: command for name, command in COMMANDS.items() if not isinstance(command, click.Group)}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses(name):
    text = COMMANDS[name].get_help(click.Context(COMMANDS[name]))
    examples = [shlex.split(line) for line in re.findall(r"containerrun ([^&>\n]+)", text.partition("Example:")[2])]
    assert any(words[: len(name.split())] == name.split() for words in examples)
    for words in examples:
        leaf = next(leaf for leaf in LEAVES if words[: len(leaf.split())] == leaf.split())
        LEAVES[leaf].make_context(leaf, words[len(leaf.split()) :])


def test_the_installed_command_prints_its_help(project):
    assert "containerrun init demo" in project.ok("--help").stdout
    assert "containerrun exec codegpt -- " in project.ok("exec", "-h").stdout
    assert "Did you mean status?" in project.run("stauts").expect(2).stderr


def test_bash_completes_commands_and_run_names(project):
    project.add_run("train", command="true")
    project.add_run("trial", command="true")
    project.add_run("tr$(touch oops)", command="true")
    project.write("other.toml", "[runs.elsewhere]")
    project.write("broken.toml", "[runs")
    project.ok("up", "train", "--tag", "short")
    expected = {
        "s": "sweep status save shell stacks schedule",
        "init p": "pipeline",
        "up tr": "train trial",
        "-c other.toml shell e": "elsewhere",
        "plan -c other.toml e": "elsewhere",
        "up -c broken.toml t": "",
        "logs t": "train:short",
    }
    script = """
        eval "$(_CONTAINERRUN_COMPLETE=bash_source containerrun)"
        for line; do
            COMP_WORDS=(containerrun $line) COMPREPLY=()
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _containerrun_completion containerrun
            echo "${COMPREPLY[*]}"
        done
    """
    done = project.spawn("bash", "-c", script, "bash", *expected).wait()
    assert (dict(zip(expected, done.stdout.splitlines(), strict=True)), done.stderr) == (expected, "")
