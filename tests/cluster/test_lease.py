"""The supervisor's side of a lease, with the test as the job's task."""

import os
import subprocess

import pytest
from support import CHECKOUT, wait_until

SUPERVISOR = CHECKOUT / "containerrun/nodes/scripts/supervise.sh"
# It runs as root, so a supervisor that takes other processes for its own must be able to see none.
APART = ["unshare", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture
def job(tmp_path):
    (job := tmp_path / "node0").mkdir()
    (job / "job.sh").write_text(
        f"cr_name=lease-{os.getpid()} cr_workspace=/ cr_logs={job} cr_ranks=0 cr_grace=5 cr_lease=2\n"
        "cr_environment() { :; }\ncr_launch() { cr_exec sleep 300; }\n"
    )
    (job / "lease").write_text("never renewed\n")
    return job


def test_a_job_with_no_mark_signals_no_bystander(job):
    script = 'sleep 300 & "$@"; grep -q "^State:.[RS]" /proc/$!/status'
    subprocess.run([*APART, "sh", "-c", script, "sh", "dash", SUPERVISOR, "run", job], check=True, timeout=120)
    assert "stopping lease" in (job / "journal").read_text()


@pytest.mark.parametrize(("shell", "has_pipe"), [(["dash"], True), (["busybox", "sh"], True), (["dash"], False)])
def test_a_lease_ends_with_its_pipe_or_else_with_its_renewals(job, shell, has_pipe):
    if has_pipe:
        os.mkfifo(job / "lease.pipe")
        os.write(pipe := os.open(job / "lease.pipe", os.O_RDWR), b"held\n")
    with subprocess.Popen([*APART, *shell, SUPERVISOR, "run", job]) as supervisor:
        try:
            if has_pipe:
                looks = set()
                wait_until(lambda: looks.add((job / "lease.seen").read_text()) or len(looks - {""}) > 3)
                assert "stopping" not in (job / "journal").read_text()
                os.close(pipe)
            supervisor.wait(120)
        finally:
            supervisor.kill()
    assert "stopping lease" in (job / "journal").read_text()
