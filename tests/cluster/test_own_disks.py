"""Checkpoints on a host's own disk, and at an absolute path in a container."""

import pytest
from support.ranks import RESUMES, starts

pytestmark = pytest.mark.on("login")


def test_a_retry_goes_on_from_the_hosts_own_disk_and_no_new_run_saves_over_it(project, bed):
    scratch = project.write(project.root / "scratch/empty").parent
    bed.make_private("node1", scratch)
    line = f'echo "$CR_ATTEMPT" >{scratch}/ckpt_$CR_ATTEMPT; [ $# = 1 ]'
    project.add_run("job", hosts=["node1"], shell=line, retries=1, **RESUMES | {"checkpoint_glob": f"{scratch}/ckpt_*"})
    project.ok("up", "job")
    assert starts(project) == ["", "ckpt_1"]

    project.run("up", "job").expect(1)
    assert project.status()["failure"]["cause"] == "would-overwrite"
    assert starts(project) == []


def test_a_container_may_save_over_its_own_layer_but_not_over_a_mounted_model(project, bed):
    models = project.write(project.root / "models/empty").parent
    project.write(
        "train.py",
        """
        import os
        os.system("echo >/var/tmp/base.pt")
        for path in "/var/tmp/base.pt", "model.pt", "/models/model.pt":
            open(path, "w").write(os.environ["CR_TAG"])
        """,
    )
    container = {"runtime": "docker", "image": bed.image("python"), "mounts": [f"{models}:/models"]}
    project.add_run("job", hosts=["node1"], command="python3 train.py", **container)
    project.ok("up", "job:first")
    assert "/models/model.pt is a checkpoint" in project.run("up", "job:second").expect(1).stderr
    assert (models / "model.pt").read_text() == "first"


def test_a_start_on_a_hosts_full_disk_points_to_the_disk(project, bed):
    (runs := project.root / "runs").mkdir()
    bed.host("node1").output("mount", "-t", "tmpfs", "-o", "size=4m", "small", runs)
    try:
        stages = [{"name": "fill", "shell": f"! cat /dev/zero >{runs}/ballast"}, {"name": "train", "shell": "true"}]
        project.add_run("job", hosts=["node1"], run_root=str(runs), stages=stages)
        project.run("up", "job").expect(1)
        assert "disk" in (failure := project.status()["failure"])["hint"], failure
    finally:
        bed.host("node1").output("umount", "--lazy", runs)
