"""Whether a listing is still true once its files have been copied."""

import pytest

from containerrun.code.listing import is_current, list_source
from containerrun.config.schema import Run
from containerrun.plan.model import Plan


@pytest.mark.parametrize(
    ("name", "is_change"), [("src/a.py", True), ("src/b.py", True), ("new/c.py", True), ("src/notes.txt", False)]
)
def test_code_that_is_edited_or_added_meanwhile_is_noticed(tmp_path, name, is_change):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_text("old")
    plan = Plan(uid="", file="", name="job", config=Run(workspace=str(tmp_path), run_root=str(tmp_path / "runs")))
    source = list_source(plan)
    assert is_current(source, plan)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("newer")
    assert is_current(source, plan) != is_change
