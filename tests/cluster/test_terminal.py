"""The live view, `shell`, `exec` and `doctor` with simulated GPUs, Apptainer, hosts and Slurm."""

import re
import signal

import pytest
from support import wait_until
from support.screen import Screen

WAITS = "echo ready; sleep 600"
WHERE = ("--", "sh", "-c", 'echo "$(uname -n) $(id -u) $TOKEN $NODE_RANK $(cat)"; exit 7')


def test_the_live_view_shows_a_wait_and_then_each_gpu(project, bed):
    gpus = bed.gpus("node1")
    gpus.set(2, util=97, used_mib=20480, temperature=71, pid=1)
    gpus.set(3, util=-1, temperature=-1)
    project.add_run("job", gpus=[2, 3], metrics_interval="100ms", shell=WAITS)
    screen = Screen(project.terminal("up", "job", "--wait-gpus", "10m"))
    screen.shows("^waiting for GPUs")
    gpus.set(2, pid=0)
    screen.shows(r"^GPUs   2 █ 97% +20\.0/\d+ GiB  71°C   3 \?  -% +0\.0/\d+ GiB   -°C$")
    gpus.set(2, util=12)
    assert "waiting" not in screen.shows(r"2 ▁ 12%")


@pytest.mark.on("login")
def test_the_live_view_of_two_hosts_adapts_to_the_window(project, bed):
    bed.gpus("node2").set(util=100, used_mib=10240, temperature=60)
    project.add_run("job", hosts=["node1", "node2"], gpus=8, shell=WAITS)
    screen = Screen(project.terminal("up", "job"))
    screen.shows("16 running", "node1:0 ", r"node2:7 █100% +10\.0/\d+ GiB  60°C$", "^ready$")
    small = Screen(project.terminal("attach", rows=14))
    small.shows(r"node2 █{8} min 100%  \S{8} max 10\.0 GiB  \S{8} max 60°C$", "^ready$")
    bed.cut("node2")
    screen.shows(r"8 unreachable \(rank 8, 9 and 6 more\)", r"●{8} \?{8}")


@pytest.mark.on("node1", user="alice")
def test_a_shell_holds_its_gpus_and_its_container_goes_with_it(project, bed):
    project.write(project.root / "extra/file", "mounted")
    project.defaults = {"runtime": "docker", "image": bed.image("busybox")}  # it has no bash, for the prelude
    project.add_run("job", gpus=[1], mounts=["../extra:/extra:ro"], prelude="true", command="true")
    shell = project.start(
        "shell", "job", "--", "sh", "-c", 'echo "$(id -u) $NVIDIA_VISIBLE_DEVICES $(cat /extra/file)"; sleep 600'
    )
    wait_until(lambda: shell.stdout or shell.done)
    assert shell.stdout == f"{project.host.account.pw_uid} {bed.gpus()[1].uuid} mounted\n", shell.stderr
    (container,) = bed.docker().containers.list()
    assert container.attrs["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] == [bed.gpus()[1].uuid]
    project.run("up", "job").expect(75)
    assert "--allow-busy-gpus" in project.run("shell", "job", "--", "true").expect(75).stderr
    project.ok("shell", "job", "--allow-busy-gpus", "--", "true")
    shell.signal(signal.SIGKILL)
    wait_until(lambda: not bed.docker().api.containers(all=True), "the container to remove itself")


def test_shell_and_exec_under_apptainer(project, bed):
    project.add_run("job", runtime="apptainer", image=str(bed.apptainer()), pass_env=["TOKEN"], shell=WAITS)
    project.env["TOKEN"] = "secret"
    assert project.run("shell", "job", *WHERE, stdin="in").expect(7).stdout == "node1 0 secret 0 in\n"
    project.ok("up", "job", "-d")
    screen = Screen(project.terminal("exec", "job", "--", "sh", "-c", 'test -t 0 && echo "$PWD $TOKEN"; exit 3'))
    assert screen.exit_code() == 3
    screen.shows("^/workspace secret$")


@pytest.mark.on("login", user="alice")
def test_shell_and_exec_on_hosts(project, bed, runtime):
    project.add_run("job", hosts=["node1", "node2"], pass_env=["TOKEN"], shell=WAITS)
    project.env["TOKEN"], uid = "it's secret", project.host.account.pw_uid
    assert project.run("shell", "job", *WHERE, stdin="in").expect(7).stdout == f"node1 {uid} it's secret 0 in\n"
    project.ok("up", "job", "-d")
    assert project.run("exec", "job", "--node", "1", *WHERE).expect(7).stdout == f"node2 {uid} it's secret 1 \n"
    screen = Screen(project.terminal("exec", "job"))
    screen.shows(r"\$$")
    screen.child.sendline("test -t 0 && exit 5")
    assert screen.exit_code() == 5


@pytest.mark.on("login")
def test_shell_and_exec_under_slurm(project, bed):
    project.add_run("job", nodes=2, gpus=1, slurm={}, pass_env=["TOKEN"], shell=WAITS)
    project.env["TOKEN"] = "secret"
    allocated = project.spawn("srun", "-w", "node2", "--gres=gpu:1", "containerrun", "shell", "job", *WHERE)
    assert allocated.wait().expect(7).stdout == "node2 0 secret 0 \n"
    project.ok("up", "job", "-d")
    project.wait_for_log("ready", rank=1)
    assert project.run("exec", "job", "--node", "1", *WHERE, stdin="in").expect(7).stdout == "node2 0 secret 1 in\n"
    screen = Screen(project.terminal("exec", "job", "--", "sh", "-c", "test -t 0 && exit 5"))
    assert screen.exit_code() == 5
    assert project.status()["state"] == "running"


@pytest.mark.on("login", user="alice")
def test_doctor_checks_each_host(project, bed):
    project.add_run(
        "job", runtime="docker", image=bed.image("busybox"), hosts=["node1", "node2"], gpus=1, command="true"
    )
    project.add_run("queued", slurm={"partition": "main"}, schedule="@daily", command="true")
    fine = project.ok("doctor").stdout
    assert fine.count("Docker hands out GPUs") == 2 and fine.count("8 x Simulated") == 2
    assert re.search(r"ok +cron", fine) and "queued's job is accepted" in fine

    project.add_run("wrong", slurm={"partition": "nowhere"}, command="true")
    bed.remove_toolkit("node2")
    bed.power_off("node1")
    here, first, second = re.split(r"(?m)^node\d$", project.run("doctor").expect(1).stdout)
    assert "nowhere" in here and "Needed by wrong" in here
    assert re.search(r"PROBLEM +ssh .*node1", first)
    assert re.search(r"PROBLEM +toolkit .*nvidia-ctk runtime configure", second)
    assert not bed.docker("node2").api.containers(all=True)


@pytest.mark.on("node1", user="bob")
def test_doctor_tells_how_to_get_at_the_docker_socket(project):
    found = project.run("doctor").expect(1).stdout
    assert re.search(r"PROBLEM +Docker +permission denied.*usermod -aG docker", found) and "driver 550" in found
