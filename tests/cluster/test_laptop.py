"""`--on HOST`: the bed's login host is the laptop, and node1 the GPU box, over real ssh."""

import json
import re
import signal
import subprocess

import pytest
from support import wait_until

pytestmark = pytest.mark.on("login", user="alice")

# Python starts with this on the laptop: what a Mac lacks is gone, and a look at /proc or /sys fails.
NOT_LINUX = """
import fcntl, os, resource, select, signal, socket, sys, time
for module, names in {
    os: "sched_getaffinity pidfd_open memfd_create eventfd pipe2 getxattr splice fdatasync posix_fadvise O_PATH"
    " O_TMPFILE O_DIRECT O_NOATIME ST_NOEXEC copy_file_range unshare waitid getresuid posix_fallocate",
    select: "epoll", signal: "pidfd_send_signal SIGRTMIN SIGPWR sigtimedwait sigwaitinfo", resource: "prlimit",
    socket: "AF_NETLINK SO_PEERCRED", time: "CLOCK_BOOTTIME", fcntl: "F_SETPIPE_SZ F_OFD_SETLK F_OFD_GETLK",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
def refuse(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith(("/proc", "/sys", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory", args[0])
sys.addaudithook(refuse)
"""


@pytest.fixture
def laptop(project):
    """A project that needs nothing of Linux, and notes each login. `box` is a folder on the host, for its data."""
    project.write(project.root / "site/sitecustomize.py", NOT_LINUX)
    project.env |= {"PYTHONPATH": str(project.root / "site"), "ON_BOX": str(project.root / "box")}
    project.write(project.root / "box/data/words.txt", "the host's words")
    config = project.write(project.home / "ssh", "Host box\n HostName node1\n ProxyJump node2\n")
    project.script(
        project.bin / "ssh",
        f"""[ ! -e {project.root}/offline ] || {{ echo 'ssh: Network is unreachable' >&2; exit 255; }}
        echo $$ >>{project.root}/logins; exec /usr/bin/ssh -F {config} "$@" """,
    )
    yield project
    (project.root / "offline").unlink(missing_ok=True)
    if any(run[3] for file in project.home.glob("state/*/hosts/*/*") for run in json.loads(file.read_text())[-1]):
        project.run("down")  # the host's processes do not carry the test's mark


def logins(project):
    return [int(pid) for pid in (project.root / "logins").read_text().split()]


def test_code_and_secrets_go_and_data_stays(laptop):
    secret = "hunter2-7Qx9LmZ4"
    laptop.script("train.sh", 'echo old; echo "$1" "$(cat $1)" ${#TOKEN} ${#KEY} $(git rev-parse HEAD); ls; exit 3')
    laptop.write("gone.py")
    laptop.write(".gitignore", "data\n.env\n")
    laptop.write("data/words.txt", "the laptop's sample")
    laptop.write(".env", f"KEY={secret}-file\n")
    laptop.add_run("job", command="./train.sh data/words.txt", pass_env=["TOKEN"], env_file=".env")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm x && git rev-parse HEAD"
    commit = laptop.spawn("sh", "-c", git).wait().expect(0).stdout.strip()
    laptop.env["TOKEN"] = secret
    laptop.write("other.conf", f"KEY={secret}-other\n")
    laptop.add_run("other", command="true", env_file="other.conf")

    refusal = laptop.run("--on", "box", "up", "job").expect(2).stderr
    assert "box does not have data/words.txt" in refusal and "remote_workspace" in refusal
    assert len(logins(laptop)) == 1

    laptop.write("train.sh", (laptop.dir / "train.sh").read_text().replace("old", "new"))
    (laptop.dir / "gone.py").unlink()
    done = laptop.run("up", "job", "--on=box", "--set", "remote_workspace=${env.ON_BOX}").expect(1)
    assert f"new\ndata/words.txt the host's words 16 21 {commit}\n" in done.stdout and "gone.py" not in done.stdout
    assert "exited with code 3" in done.stderr and "exited with" not in done.stdout

    assert laptop.status()["failure"]["exit_code"] == 3  # with no flag
    [run] = laptop.run_dirs()
    plan = json.loads((run / "plan.json").read_text())
    assert (run.parent.parent.name, plan["git_commit"]) == ("box", commit)
    assert "+echo new" in (run / "git.diff").read_text()
    places = [run, plan["config"]["workspace"].removesuffix(str(laptop.dir))]
    assert subprocess.run(["grep", "-rlF", "-e", secret, "-e", "laptop's sample", *places]).returncode == 1


def test_compare_says_which_machines_it_leaves_out(laptop):
    laptop.add_run("near", shell="echo step 1 loss 2")
    laptop.add_run("far", on="box", shell="echo step 1 loss 1")
    laptop.ok("up", "far")
    assert "There are more" not in laptop.ok("compare").stderr
    laptop.ok("up", "near", env={"PYTHONPATH": ""})  # a run here needs Linux
    assert "only the runs here. There are more on box" in laptop.ok("compare").stderr
    laptop.ok("up", "far")
    listed = laptop.ok("compare", "--json")
    assert [run["name"] for run in listed.json()] == ["far"]
    assert "only the runs on box. There are more here, which `--on here` lists." in listed.stderr
    chosen = laptop.ok("compare", "--on", "here")
    assert "near" in chosen.stdout and "There are more" not in chosen.stderr


def test_a_run_outlives_the_connection_and_the_keys_reach_it(laptop):
    go = laptop.root / "go"
    laptop.add_run("job", on="box", shell=f"echo one; until [ -e {go} ]; do sleep 0.1; done; echo two; sleep infinity")
    terminal = laptop.terminal("up", "job")
    terminal.expect("one")
    terminal.sendintr()
    terminal.expect(r"\[d\]etach")
    terminal.send("d")
    terminal.expect("goes on")
    assert terminal.wait() == 0

    logs = laptop.start("logs", "-f")
    wait_until(lambda: "one" in logs.stdout, "the first line")
    offline = laptop.write(laptop.root / "offline")
    laptop.host.kill(logins(laptop)[-1])
    assert re.search(r"job +\d+_\d+ +box +unreachable", laptop.ok("ps").stdout)
    laptop.write(go)
    offline.unlink()
    wait_until(lambda: "two" in logs.stdout, "the line from while it was cut off")
    [listed] = [run for run in laptop.run("ps", "--json").json() if str(laptop.dir) in run["run_dir"]]
    assert (listed["state"], listed["on"]) == ("running", "box")
    logs.signal(signal.SIGINT)
    assert logs.wait().expect(130).stdout == "one\ntwo\n"
    assert laptop.run("exec", "job", "--", "sh", "-c", "cat; exit 7", stdin="typed").expect(7).stdout == "typed"
    assert "stopped" in laptop.ok("down").stderr
