"""The manual agrees with the product."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import CHECKOUT

from containerrun.config.merge import read_runs
from containerrun.errors import Findings
from containerrun.plan.draft import Draft
from containerrun.plan.model import Identity, Request

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": text
    for page in PAGES
    for number, text in enumerate(re.findall(r"(?ms)^```toml\n(.*?)^```", page.read_text()), 1)
} | {"runs.toml": (CHECKOUT / "runs.toml").read_text()}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_loads(example, tmp_path, monkeypatch):
    """Not through `plan`, which would go on to reach the example's hosts."""
    monkeypatch.setenv("MASTER_ADDR", "node1")
    file, findings = tmp_path / "runs.toml", Findings()
    file.write_text(EXAMPLES[example])
    _, runs = read_runs(file, findings)
    assert runs
    for name, run in runs.items():
        by_hand = 0 if "master_addr" in run and "hosts" not in run else None
        request = Request(Identity(str(file), name, None), node_rank=by_hand)
        assert Draft(request, findings, lambda _: 8, print).plan().stages
    assert [str(problem) for problem in findings.problems] == []


def test_the_key_tables_are_current():
    subprocess.run([sys.executable, CHECKOUT / "scripts/make-config-docs", "--check"], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {Path(page).name for page in PAGES[1:]}
