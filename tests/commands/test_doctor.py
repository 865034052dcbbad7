"""`doctor` on a machine with no Docker, Slurm or cron. tests/cluster/test_terminal.py has them."""

import re


def verdicts(result):
    return {topic: verdict for verdict, topic in re.findall(r"(?m)^  (ok|note|PROBLEM) +(\S+)", result.stdout)}


def test_a_fault_is_a_problem_only_if_a_run_needs_that_part(project):
    project.add_run("plain", command="true")
    project.add_run("boxed", command="true", runtime="docker", image="gcc", schedule="@daily", min_free_disk="900P")
    project.add_run("queued", command="true", slurm={})
    fine = project.ok("doctor", "plain")
    assert {"Docker": "note", "cron": "note", "Slurm": "note", "disk": "ok"}.items() <= verdicts(fine).items()

    found = project.run("doctor").expect(1)
    assert [verdicts(found)[topic] for topic in ("Docker", "cron", "Slurm")] == ["PROBLEM"] * 3
    for words in ("no-docker.sock", "systemctl start docker", "Needed by boxed.", "prune --checkpoints", "4 problems"):
        assert words in found.stdout
    assert "Did you mean plain?" in project.run("doctor", "plian").expect(2).stderr
    assert [path.name for path in project.dir.iterdir()] == ["runs.toml"]


def test_it_goes_on_without_a_sound_file(project):
    assert verdicts(project.run("doctor").expect(1))["Docker"] == "PROBLEM"
    project.config("[runs.job\n")
    found = project.run("doctor").expect(1)
    assert "line 1" in found.stdout and "Docker" in verdicts(found)
