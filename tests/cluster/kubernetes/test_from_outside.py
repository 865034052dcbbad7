"""Commands from a machine that has kubectl, and does not mount the volume."""

import pexpect
from support import wait_until
from support.kubernetes import PYTHON_IMAGE
from support.manual import Reader

TRAIN = """
import os, pathlib, time
pathlib.Path(os.environ["CR_RUN_DIR"], "model_1.pt").write_text("weights\\n")
print("rank", os.environ["RANK"], "is up")
time.sleep(1000)
"""


def test_a_run_is_started_entered_fetched_and_removed(project, kube):
    """The run is the guide's."""
    project.config('[defaults]\npass_env = ["TOKEN"]\n')
    reader = Reader(project)
    reader.catch_up()
    reader.swap = {"research": kube.name, "python:3.12-slim": PYTHON_IMAGE}
    project.write("train.py", TRAIN)
    project.env["TOKEN"] = token = "s3cret-of-$$-the-laptop"
    reader.follow("docs/guide/4-a-cluster.md#run-on-kubernetes")
    project.script(project.bin / "crontab", "true")
    assert "up pods --cron" in project.run("schedule", "install", "pods").expect(2).stderr
    wait_until(lambda: "rank 1 is up" in project.run("logs", "pods", "--rank", "1").stdout)
    assert all(pod["spec"]["securityContext"]["runAsNonRoot"] for pod in kube.pods())
    assert not project.run_dirs()

    script = 'cat; echo "$TOKEN $JOB_COMPLETION_INDEX"; exit 3'
    entered = project.run("exec", "pods", "--node", "1", "--", "sh", "-c", script, stdin="typed\n").expect(3)
    assert entered.stdout == f"typed\n{token} 1\n"
    terminal = project.terminal("exec", "pods", "--", "sh", "-c", 'echo ready; read x; echo "$x $(stty size)"')
    terminal.expect("ready")
    terminal.sendline("size")
    terminal.expect("size 24 80")
    terminal.expect(pexpect.EOF)
    assert "rank" in project.ok("stacks", "pods").stdout

    project.ok("fetch", "pods", "model_1.pt")
    assert [path.read_text() for path in project.dir.rglob("model_1.pt")] == ["weights\n"]
    project.ok("down", "pods")
    kube.assert_nothing_left()
    files = [path for path in kube.volume.rglob("*") if path.is_file()]
    assert not [path for path in files if token.encode() in path.read_bytes()]
