"""A resume is recorded before it is submitted, and taken back if Slurm refuses it."""

import pytest


@pytest.mark.on("login")
def test_new_code_is_recorded_before_sbatch_and_taken_back_if_it_refuses(project):
    project.write("train.sh", "mkdir -p out; echo kept >out/model; exit 1")
    project.write("old/only.py")
    project.add_run("job", command="sh train.sh", slurm={"time": 5})
    project.run("up", "job").expect(1)
    [run] = project.run_dirs()

    def contents():
        paths = [path for path in run.rglob("*") if path.suffix != ".log" and path.name != "job.sbatch"]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before, seen = contents(), project.root / "seen"
    (project.dir / "old").rename(project.dir / "new")
    project.write("train.sh", "echo edited")
    look = f"cat {run}/events.jsonl {run}/code/train.sh >{seen}; exit 1"
    project.script(project.bin / "sbatch", f'case "$*" in *--test-only*) exec /usr/bin/sbatch "$@";; esac; {look}')
    assert project.run("up", "job", "--resume", "--new-code", "--set", "slurm.time=9").code
    assert all(text in seen.read_text() for text in ('"slurm.time"', '"resumed"', "echo edited"))
    assert contents() == before and project.status()["state"] == "failed"
