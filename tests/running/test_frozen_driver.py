"""A driver that is alive, and does not run."""

import signal

import pytest
from support.ranks import HOLD


@pytest.mark.long
def test_the_status_is_true_and_down_returns(project):
    project.add_run("job", shell=f"{HOLD}; exit 3", on_failure="touch hooked")
    project.add_run("endless", shell="echo up; sleep infinity")
    for name in ("job", "endless"):
        project.ok("up", name, "-d")
        project.wait_for_log("up", run_dir=(run := project.run_dir(name)))
        project.host.kill(project.driver_pid(run), signal.SIGSTOP)
    project.write("go")
    assert project.wait_for_state("failed", "job")["failure"]["exit_code"] == 3
    project.run("wait", "job").expect(1)
    assert (project.dir / "hooked").exists()
    project.ok("down", "endless")
    assert project.status("endless")["state"] == "stopped"
    project.assert_nothing_left()
