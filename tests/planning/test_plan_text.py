"""`plan` prints alike commands once."""

import pytest

from containerrun.cli.views.plan_text import alike_once


@pytest.mark.parametrize(
    ("commands", "lines"),
    [
        (["t a", "t a"], ["t a"]),
        (["t -pr 0", "t -pr 1"], ["t -pr 1", "the same, with -pr 0"]),
        (["t -a -pr 0", "t -a -pr 1", "t -a -pr 2"], ["t -a -pr 2", "the same, with -pr {0..1}"]),
        (["t --n=9", "t --n=10", "t --n=11"], ["t --n=11", "the same, with --n={9..10}"]),
        (["t 0", "t 1", "t 0", "t 1"], ["t 1", "the same, with {0,1,0}"]),
        (["t a;0", "t a;1", "t a;2"], ["t 'a;2'", "the same, with 'a;'{0..1}"]),
        (["t $0.log", "t $1.log", "t $2.log"], ["t '$2.log'", "the same, with {'$0.log','$1.log'}"]),
        ([f"t {rank % 8}" for rank in range(64)], ["t 7", "the same, with {0,1,2,3,4,5,...,6}"]),
        (["t --lead", "t", "t"], ["t --lead", "t"]),
    ],
)
def test_only_the_words_that_differ_are_listed(commands, lines):
    assert [line for _, line in alike_once([command.split() for command in commands])] == lines


def test_plan_shows_one_command_for_all_ranks(project):
    project.add_run("job", ranks_per_node=64, command="echo --shard ${rank}")
    shown = project.ok("plan", "job").stdout
    assert shown.endswith("\n  rank 63: echo --shard 63\n  ranks 0-62: the same, with --shard {0..62}\n")
