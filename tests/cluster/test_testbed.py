"""The test bed does what the other tests rely on."""

import signal

import pytest
from support import wait_until
from support.paths import VENV_BIN


def ssh(bed, node, *command, user="root"):
    return bed.host("login", user).run("ssh", "-o", "ConnectTimeout=3", node, *command)


def test_nvidia_smi_and_nvml_show_the_same_gpus(bed):
    gpus = bed.gpus("node2")
    gpus.set(1, util=97, used_mib=1000, power_mw=-1, pid=42)
    uuid = gpus[1].uuid
    fields = "index,uuid,compute_cap,utilization.gpu,memory.used,power.draw"

    table = ssh(bed, "node2", "nvidia-smi", f"--query-gpu={fields}", "--format=csv", "-i", uuid).expect(0)
    assert table.stdout.splitlines() == [
        "index, uuid, compute_cap, utilization.gpu [%], memory.used [MiB], power.draw [W]",
        f"1, {uuid}, 8.0, 97 %, 1000 MiB, [N/A]",
    ]
    apps = ssh(bed, "node2", "nvidia-smi", "--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader,nounits")
    assert apps.stdout == f"{uuid}, 42\n"
    code = "from pynvml import *; nvmlInit(); print(nvmlDeviceGetUUID(nvmlDeviceGetHandleByIndex(1)))"
    assert bed.host("node2").output(VENV_BIN / "python", "-c", code) == f"{uuid}\n"

    bed.restore()
    assert gpus[1].pid == 0


def test_both_nodes_have_the_same_image_and_it_has_no_python(bed):
    image = bed.image("gcc")
    assert len({bed.docker(node).images.get(image).id for node in bed.nodes}) == 1
    script = "command -v gcc make python3; echo $NVIDIA_VISIBLE_DEVICES"
    shown = bed.host("node1").output("docker", "run", "--rm", "--gpus", "device=3", image, "bash", "-c", script)
    assert shown.split() == ["/usr/bin/gcc", "/usr/bin/make", "3"]


def test_torch_imports_in_the_python_image(bed):
    run = ["docker", "run", "--rm", "-v", f"{bed.torch}:{bed.torch}:ro", bed.image("python")]
    bed.host("node1").output(*run, bed.torch / "bin/python", "-c", "import torch")


def test_an_image_can_be_pulled_from_the_registry(bed):
    name = bed.publish("node1", "busybox", "pulled")
    assert not bed.docker("node1").images.list(name)
    bed.host("node1").output("docker", "pull", name)


def test_only_alice_may_use_docker(bed):
    ssh(bed, "node1", "docker", "ps", user="alice").expect(0)
    assert "permission denied" in ssh(bed, "node1", "docker", "ps", user="bob").expect(1).stderr


@pytest.mark.on("login", user="alice")
def test_a_user_can_run_our_code_and_use_slurm_and_cron(project):
    project.spawn("python", "-c", "import containerrun, docker").wait().expect(0)
    for partition in ("llmc", "mllm_safety"):
        shown = project.spawn("srun", "-p", partition, "-N2", "--gres=gpu:8", "whoami").wait().expect(0)
        assert shown.stdout == "alice\nalice\n"
    project.spawn("crontab", "-", stdin="0 3 1 1 * true\n").wait().expect(0)
    project.bed.restore()
    assert "no crontab" in project.host.run("crontab", "-l").stderr


@pytest.mark.parametrize(("user", "option"), [("root", "--no-privs"), ("alice", "--unsquash")])
def test_apptainer_runs_the_gcc_image(bed, user, option):
    ssh(bed, "node1", "apptainer", "exec", option, bed.apptainer(), "gcc", "--version", user=user).expect(0)


def test_a_cut_off_node_comes_back(bed):
    bed.cut("node2")
    ssh(bed, "node2", "true").expect(255)
    bed.reconnect("node2")
    wait_until(lambda: ssh(bed, "node2", "true").code == 0)


def test_a_power_cut_ends_processes_and_keeps_private_files(bed, project):
    project.write("old")
    (bed.make_private("node2", project.dir) / "new").touch()
    project.spawn("sleep", "infinity", on="node2")
    wait_until(lambda: "sleep infinity " in project.processes().values())
    assert "sleep infinity " not in project.processes(ignore="node2").values()

    bed.power_off("node2")
    project.assert_nothing_left()
    bed.power_on("node2")

    assert ssh(bed, "node2", "ls", project.dir).stdout == "new\nold\n"
    assert ssh(bed, "node1", "ls", project.dir).stdout == "old\n"
    listing = ["docker", "run", "--rm", "-v", f"{project.dir}:/w", bed.image("busybox"), "ls", "/w"]
    assert ssh(bed, "node2", *listing).stdout == "new\nold\n"


def test_dockerd_dies_and_comes_back_with_or_without_the_toolkit(bed):
    node, run = bed.host("node1"), ["docker", "run", "--rm", "--gpus", "all", bed.image("busybox"), "true"]
    bed.kill_docker("node1")
    node.run("docker", "ps").expect(1)
    bed.start_docker("node1")
    bed.remove_toolkit("node1")
    assert "could not select device driver" in node.run(*run).stderr
    bed.restore()
    node.output(*run)


def test_a_signal_reaches_a_command_on_a_node(project):
    running = project.spawn("sh", "-c", "trap 'exit 3' TERM; echo ready; while :; do sleep 0.1; done")
    wait_until(lambda: "ready" in running.stdout)
    with pytest.raises(AssertionError, match="trap"):
        project.assert_nothing_left(timeout_s=0)
    running.signal(signal.SIGTERM)
    running.wait().expect(3)


def test_a_terminal_on_a_node_passes_on_ctrl_c_and_hangs_up(project):
    project.program = project.script("ask", "trap 'echo really' INT; echo ready; while :; do sleep 0.1; done")
    terminal = project.terminal()
    terminal.expect("ready")
    terminal.sendintr()
    terminal.expect("really")
    assert terminal.isalive()
    project.hang_up(terminal)
    project.assert_nothing_left()
