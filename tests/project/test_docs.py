"""The manual is short, its links hold, and each of its examples has a test."""

import os
import re
import shlex

import pytest
from support import CHECKOUT
from support.manual import PAGES, sections

from containerrun.config.merge import read_runs
from containerrun.errors import Findings
from containerrun.plan.draft import Draft
from containerrun.plan.model import Identity, Request

NAMES = [str(page.relative_to(CHECKOUT)) for page in PAGES]
GUIDE = [name for name in NAMES if name.startswith("docs/guide/")]
MOST_WORDS = {"README.md": 750, "docs/guide/": 8_000, "docs/recipes.md": 650, "": 24_000}


def links(name):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (CHECKOUT / name).read_text())


def starts_a_script(block):
    """Tells whether a block runs the checkout's own scripts, such as the tests, which no test can start in turn."""
    return block.language == "sh" and bool(re.search(r"(?m)^(sudo )?scripts/", block.text))


@pytest.mark.parametrize("part", MOST_WORDS)
def test_the_manual_stays_short(part):
    words = sum(len((CHECKOUT / name).read_text().split()) for name in NAMES if name.startswith(part))
    assert 0 < words <= MOST_WORDS[part]


@pytest.mark.parametrize("name", NAMES)
def test_links_lead_to_a_file_and_a_heading(name):
    for path, anchor in links(name):
        target = os.path.join(os.path.dirname(name), path) if path else name
        assert (CHECKOUT / target).exists(), path
        assert not anchor or anchor in sections(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert {path for path, _ in links("README.md")} >= set(NAMES[1:])


def test_each_page_of_the_guide_leads_to_the_next():
    assert [f"docs/guide/{links(name)[-1][0]}" for name in GUIDE[:-1]] == GUIDE[1:]


@pytest.mark.parametrize("name", NAMES)
def test_every_example_has_a_test(name):
    """A test names a section as "PAGE#ANCHOR", and gets all of its blocks from support.manual."""
    tests = "".join(file.read_text() for file in (CHECKOUT / "tests").rglob("test_*.py"))
    examples = [anchor for anchor, found in sections(name).items() if not all(map(starts_a_script, found))]
    assert [anchor for anchor in examples if f'"{name}#{anchor}"' not in tests] == []


@pytest.mark.parametrize("name", NAMES)
def test_the_scripts_that_a_page_runs_exist(name):
    text = "".join(block.text for found in sections(name).values() for block in filter(starts_a_script, found))
    named = [word for word in shlex.split(text, comments=True) if word.startswith(("scripts/", "tests/"))]
    assert [path for path in named if not (CHECKOUT / path).exists()] == []


def test_the_checkouts_own_examples_load(tmp_path, monkeypatch):
    """Not through `plan`, which would go on to reach their hosts."""
    monkeypatch.setenv("MASTER_ADDR", "node1")
    file, findings = tmp_path / "runs.toml", Findings()
    file.write_text((CHECKOUT / "runs.toml").read_text())
    _, runs = read_runs(file, findings)
    assert runs
    for name, run in runs.items():
        by_hand = 0 if "master_addr" in run and "hosts" not in run else None
        request = Request(Identity(str(file), name, None), node_rank=by_hand)
        assert Draft(request, findings, lambda _: 8, print).plan().stages
    assert [str(problem) for problem in findings.problems] == []
