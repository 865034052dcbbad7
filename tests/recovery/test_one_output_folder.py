"""Runs of a program that no hook sees, whose commands name the same folder for their outputs."""

import pytest
from support import wait_until


@pytest.mark.long
def test_a_folder_is_refused_while_another_run_has_it_and_to_a_resume_once_another_has_saved_there(project):
    folder, go = project.root / "models", project.root / "go"
    project.write("train.sh", f'until [ -e {go} ]; do sleep 0.1; done; mkdir -p "$2"; echo "$CR_TAG" >"$2/model.bin"')
    project.add_run("train", command=f"sh train.sh --out {folder}")
    project.ok("up", "train:first", "-d")
    assert "as train:first" in project.run("up", "train:second").expect(2).stderr
    project.ok("down", "train:first")
    wait_until(lambda: not project.processes(), "the first run to be gone")

    project.write(go)
    project.ok("up", "train:second")
    assert "which train:second" in project.run("up", "train:first", "--resume").expect(2).stderr
    assert (folder / "model.bin").read_text() == "second\n"
    project.ok("up", "train:first", "--resume", "--overwrite")
    assert (folder / "model.bin").read_text() == "first\n"
