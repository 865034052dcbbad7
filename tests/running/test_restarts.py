"""Ranks that are started in torchrun's place, and the pause before a retry."""

import json
import sys

import pytest
from support import wait_until

from containerrun.launchers.base import Topology
from containerrun.trainers.registry import LAUNCHERS

SHOW = """
    import json, os, sys
    print(json.dumps({**os.environ, "argv": sys.argv[1:], "python": sys.executable}))
"""


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"WORLD_SIZE": "8", "GROUP_RANK": "1", "MASTER_PORT": "99", "TORCHELASTIC_RUN_ID": "none"}),
        ("-m --nproc_per_node 3 --max-restarts=2", {"ROLE_WORLD_SIZE": "6", "TORCHELASTIC_MAX_RESTARTS": "2"}),
        ("--no-python --role a --master-port=7 --rdzv_id b", {"ROLE_NAME": "a", "MASTER_PORT": "7"}),
        *((words, None) for words in ("--nnodes=1:2", "--nproc-per-node gpu", "--rdzv-backend=static", "-t 3")),
        *((words, None) for words in ("--max-restarts=x", "--role", "--nproc=2", "role a", "--virtual-local-rank")),
    ],
)
def test_which_options_need_torchrun(words, expected):
    topology = Topology(2, 1, 4, "first", "99", "", False)
    found = LAUNCHERS["torchrun"].torchrun_variables(words.split(), topology)
    assert expected.items() <= found.items() if expected else not found
    assert not LAUNCHERS["accelerate"].torchrun_variables(words.split(), topology)


def test_the_ranks_start_on_torchruns_python_after_one_prelude(project):
    project.write("show.py", SHOW)
    project.write(project.root / "env/torchrun", f"#!{sys.executable}\nraise SystemExit('started')\n").chmod(0o755)
    prelude = f"echo once; PATH={project.root}/env:$PATH"
    project.add_run("job", launcher="torchrun", ranks_per_node=2, command="-m show --run=x", prelude=prelude)
    project.ok("up", "job")
    seen = json.loads(project.log(1))
    assert (seen["python"], seen["argv"]) == (sys.executable, ["--run=x"])
    names = ["RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE", "OMP_NUM_THREADS", "WORLD_SIZE"]
    assert [seen[name] for name in names] == list("111112")
    assert (project.run_dir() / "launcher_node0.log").read_text() == "once\n"
    assert "torchrun exited" in project.run("up", "job", "--set", "env.PET_TEE=3").expect(1).stderr


def test_only_a_failure_that_comes_at_once_or_again_is_waited_on(project):
    project.add_run("trained", shell='echo "step 3/9 | loss 1.0"; exit 1', retries=2)
    project.add_run("at-once", shell="exit 1", retries=2)
    for name, pauses in {"trained": [0, 10], "at-once": [10]}.items():
        project.ok("up", name, "-d")
        folder = project.run_dir(name)

        def found(folder=folder):
            return [event["retry_in"] for event in project.events("attempt_ended", folder) if "retry_in" in event]

        wait_until(lambda: 10 in found(), "a pause")
        assert found()[: len(pauses)] == pauses


def test_a_rank_on_a_fenced_node_does_not_save(project):
    script = """
        import json, os
        from containerrun_hooks import saves
        saves._settings["may_be_fenced"] = True  # as with spare_hosts
        requests = os.path.dirname(saves._settings["list"]) + "/../requests"
        for node in (1, 0):
            open(requests, "a").write(f"fenced node{node}\\n")
            open(os.environ["CR_RUN_DIR"] + f"/ckpt_{node}.pt", "w").write("weights")
    """
    project.write("train.py", script)
    project.add_run("job", command=[sys.executable, "train.py"])
    project.run("up", "job").expect(1)
    assert [path.name for path in project.run_dir().glob("ckpt_*")] == ["ckpt_1.pt"]
