"""Any text reaches the rank unchanged, by every road."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import files

NASTY = [
    "$(touch pwned)",
    "`touch pwned`",
    "${name}",
    "$$",
    "'",
    '"',
    "\\",
    "\n",
    " ",
    "*",
    "%",
    "#",
    ";",
    "\u00e9",
    "-n",
    "!",
]
texts = st.lists(st.sampled_from(NASTY) | st.characters(exclude_categories=["Cs", "Cc"]), max_size=8).map("".join)
SHOW = 'printf "%s\\0" "$@" "$CR_P0" "$VALUE" "$SECRET" "$(basename "$(dirname "$CR_RUN_DIR")")"'
ROADS = [
    pytest.param({}, id="sh"),
    pytest.param({"runtime": "docker", "image": "testbed/busybox"}, id="docker", marks=pytest.mark.on("node1")),
    pytest.param({"hosts": ["node2"]}, id="ssh", marks=pytest.mark.on("login")),
    pytest.param({"slurm": {}}, id="sbatch", marks=pytest.mark.on("login")),
]


def literal(text):
    return text.replace("${", "$${")


@pytest.mark.parametrize("road", ROADS)
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=5,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(texts, min_size=6, max_size=6).map(lambda drawn: [*drawn, "".join(NASTY)]), texts)
@pytest.mark.long
def test_text_stays_text(project, road, words, folder):
    folder = "r" + folder.replace("/", "") + "r"
    params = {f"p{number}": literal(word) for number, word in enumerate(words)}
    command = ["sh", "-c", SHOW, "sh", *(f"${{{name}}}" for name in params)]
    keys = {"command": command, "params": params, "env": {"VALUE": literal(words[-1])}, "run_root": literal(folder)}
    project.config(files.toml_table("runs.job", {"runtime": "host", "pass_env": ["SECRET"], **keys, **road}))
    result = project.run("up", "job", "--", *words, env={"SECRET": words[-1]})
    if "slurm" in road and ("\\" in folder or "\n" in folder):
        assert "run_root" in result.expect(2).stderr
        return
    assert result.expect(0).stdout.split("\0") == [*words, *words, words[0], words[-1], words[-1], folder, ""]
    assert not list(project.root.rglob("pwned"))
