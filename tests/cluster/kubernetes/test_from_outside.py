"""Commands from a machine that has kubectl, and does not mount the volume."""

import pexpect
from support import wait_until

TRAIN = 'echo "rank $RANK is up"; echo weights >"${run_dir}/model_1.pt"; sleep infinity'


def test_a_run_is_started_entered_fetched_and_removed(project, kube):
    project.add_run("job", nodes=2, gpus=1, shell=TRAIN, pass_env=["TOKEN"], checkpoint_glob="${run_dir}/model_*.pt")
    project.env["TOKEN"] = token = "s3cret-of-$$-the-laptop"
    project.script(project.bin / "crontab", "true")
    assert "up job --cron" in project.run("schedule", "install", "job").expect(2).stderr
    project.ok("up", "job", "-d")
    wait_until(lambda: "rank 1 is up" in project.run("logs", "job", "--rank", "1").stdout)
    assert all(pod["spec"]["securityContext"]["runAsNonRoot"] for pod in kube.pods())
    assert not project.run_dirs()

    script = 'cat; echo "$TOKEN $JOB_COMPLETION_INDEX"; exit 3'
    entered = project.run("exec", "job", "--node", "1", "--", "sh", "-c", script, stdin="typed\n").expect(3)
    assert entered.stdout == f"typed\n{token} 1\n"
    terminal = project.terminal("exec", "job", "--", "sh", "-c", 'echo ready; read x; echo "$x $(stty size)"')
    terminal.expect("ready")
    terminal.sendline("size")
    terminal.expect("size 24 80")
    terminal.expect(pexpect.EOF)
    assert "rank" in project.ok("stacks", "job").stdout

    project.ok("fetch", "job", "model_1.pt")
    assert [path.read_text() for path in project.dir.rglob("model_1.pt")] == ["weights\n"]
    project.ok("down", "job")
    kube.assert_nothing_left()
    files = [path for path in kube.volume.rglob("*") if path.is_file()]
    assert not [path for path in files if token.encode() in path.read_bytes()]
