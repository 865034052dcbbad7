"""`plan` prints alike commands once."""

import pytest

from containerrun.cli.views.plan_text import alike_once


@pytest.mark.parametrize(
    ("commands", "lines"),
    [
        (["t a", "t a"], ["t a"]),
        (["t -pr 0", "t -pr 1", "t -pr 2"], ["t -pr {0..2}"]),
        (["t --rank=9", "t --rank=10"], ["t --rank={9..10}"]),
        (["t 10", "t 11"], ["t {10..11}"]),
        (["t 0", "t 1", "t 0", "t 1"], ["t {0,1,0,1}"]),
        (["t a;0", "t a;1"], ["t 'a;'{0..1}"]),
        (["t $0.log", "t $1.log"], ["t {'$0.log','$1.log'}"]),
        ([f"t {rank % 8}" for rank in range(64)], ["t {0,1,2,3,4,5,...,7}"]),
        (["t --lead", "t", "t"], ["t --lead", "t"]),
    ],
)
def test_only_the_words_that_differ_are_listed(commands, lines):
    assert [line for _, line in alike_once([command.split() for command in commands])] == lines


def test_plan_shows_one_command_for_all_ranks(project):
    project.add_run("job", ranks_per_node=64, command="echo --shard ${rank}")
    assert project.ok("plan", "job").stdout.endswith("\n  ranks 0-63: echo --shard {0..63}\n")
