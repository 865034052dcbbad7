"""Rules of the source that import-linter cannot state."""

import re
from collections import Counter

import pytest
from support import CHECKOUT

PACKAGE = CHECKOUT / "containerrun"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_no_class_name_is_used_twice():
    names = Counter(name for text in SOURCES.values() for name in re.findall(r"(?m)^class (\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"config\.(slurm|hosts)\b", ("backends/", "config/", "plan/")),
        (r"""\.runtime (==|!=|in|not in) \(?["']|\.runtime\(["']""", ()),
        (
            r"isinstance\([^,]+, \w*(Executor|Scheduler|Runtime)\)",
            ("backends/slurm/scheduler", "backends/kubernetes/scheduler", "nodes/runtimes/docker/"),
        ),
        (r"""\[["']event["']\]|\.events\.read_""", ("record/",)),
    ],
    ids=["where a run is placed", "a runtime's name", "a backend's or runtime's type", "raw events"],
)
def test_only_their_owners_ask(pattern, allowed):
    assert [name for name, text in SOURCES.items() if re.search(pattern, text) and not name.startswith(allowed)] == []
