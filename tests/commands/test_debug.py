"""`debug`: one rank on the terminal."""

import sys

SCRIPT = """
    import os, sys
    place = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "FROM_PRELUDE")] + [open(sys.argv[1]).read()]
    open(os.environ["CR_RUN_DIR"] + "/model", "w").close()
    breakpoint()
    sys.exit(int(sys.argv[2]))
"""


def test_a_breakpoint_is_reached_in_one_rank_after_the_build(project):
    project.write("train.py", SCRIPT)
    project.script(project.bin / "python", f'exec {sys.executable} "$@"')
    project.add_run(
        "job",
        launcher="torchrun",
        ranks_per_node=4,
        command="train.py ${build_dir}/made",
        prelude="export FROM_PRELUDE=yes",
        build={"shell": "printf built >made", "outputs": ["made"]},
        on_failure="touch told",
    )
    terminal = project.terminal("debug", "job", "--", "7")
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p place")
    terminal.expect_exact("['0', '1', 'yes', 'built']")
    terminal.sendline("continue")
    assert terminal.wait() == 7
    assert list((project.dir / "log_job_runs").iterdir()) == []
    assert not (project.dir / "told").exists()
