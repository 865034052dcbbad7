"""Longer trials of `--on`, run by hand: Slurm, containers, the other commands, and the time that sending takes."""

import re
import resource
import shutil
import time

import pytest
from support import wait_until
from test_laptop import laptop as laptop
from test_laptop import logins


@pytest.mark.on("node2", user="alice")
def test_codegpt_on_a_login_node(laptop):
    laptop.codegpt()
    box = laptop.root / "box"
    laptop.write("runs.toml", (laptop.dir / "runs.toml").read_text() + '[runs.codegpt.slurm]\npartition = "main"\n')
    up = ["--on", "login", "up", "codegpt", "--set", "data.epochs=1"]
    assert "login does not have dev/data/code_messages/" in laptop.run(*up).expect(2).stderr
    for name in ("dev", "codegpt_multilingual.bin", "gpt2_tokenizer.bin"):
        shutil.move(laptop.dir / name, box)
    keys = ["nodes=2", "gpus=1", "retries=1", "checkpoint_every=5", "env.DEMO_STEP_MS=500", f"remote_workspace={box}"]
    laptop.ok(*up, "-d", *(f"--set={key}" for key in keys))
    wait_until(lambda: laptop.status("codegpt")["checkpoint"], "a checkpoint")
    kill = "kill -KILL $(grep -l train_gpt2cu /proc/[0-9]*/comm | cut -d/ -f3)"
    laptop.run("exec", "codegpt", "--node", "1", "--", "sh", "-c", kill)
    laptop.ok("wait", "codegpt")
    status = laptop.status("codegpt")
    assert (status["state"], status["attempt"]) == ("succeeded", 2)
    assert status["slurm_job"] and status["run_dir"].startswith(str(box))
    assert "rank 1 of 2: done" in laptop.ok("logs", "--rank", "1").stdout
    laptop.ok("fetch", "codegpt", "--to", "got")
    (model,) = (laptop.dir / "got").glob("model_*.bin")
    assert model.read_bytes() == next(box.rglob(model.name)).read_bytes()


@pytest.mark.on("login", user="alice")
def test_a_sweep_and_its_report_with_an_editable_install(laptop):
    box = laptop.root / "box"
    laptop.write(box / "src/lib/__init__.py", "WHOSE = 'host'")
    laptop.spawn("python3", "-m", "venv", "--without-pip", box / ".venv").wait().expect(0)
    laptop.write(next(box.glob(".venv/lib/*/site-packages")) / "lib.pth", f"{box}/src\n")
    laptop.write("src/lib/__init__.py", "WHOSE = 'laptop'")
    laptop.write("train.py", "import lib, sys; print(lib.__file__, lib.WHOSE); print('step 1 loss', sys.argv[1])")
    laptop.add_run("job", on="box", remote_workspace=str(box), command="python train.py ${lr}", params={"lr": 1})
    laptop.ok("sweep", "job", "lr=1,2")
    assert re.search(r"_sweep.2/code.*/src/lib/__init__.py laptop", laptop.ok("logs", "job:sweep.2").stdout)
    assert len(laptop.ok("compare", "job:sweep.*", "--csv").stdout.splitlines()) == 3
    assert laptop.ok("report", "job:sweep.*").stdout == f"{laptop.dir}/report.html\n"
    assert "<html" in (laptop.dir / "report.html").read_text()
    assert "node1" in laptop.ok("--on", "box", "run", "--", "hostname").stdout
    terminal = laptop.terminal("shell", "job")
    terminal.sendline("echo $((6 * 7)) $(stty size); exit 5")
    terminal.expect("42 24 80")
    assert terminal.wait() == 5


@pytest.mark.on("login", user="alice")
def test_a_container_reads_the_hosts_data_and_writes_what_is_shared(laptop, bed):
    box = laptop.root / "box"
    laptop.write(box / "cache/old")
    keys = {"runtime": "docker", "image": bed.image("gcc"), "shared": ["cache"], "remote_workspace": str(box)}
    laptop.add_run("job", on="box", shell="cat data/words.txt; touch cache/new data/new", **keys)
    assert "the host's words" in laptop.ok("up", "job").stdout
    assert (box / "cache/new").exists() and not (box / "data/new").exists()


@pytest.mark.on("login", user="alice")
def test_a_one_line_edit_among_5000_files(laptop):
    for number in range(5000):
        laptop.write(f"pkg/m{number // 50}/f{number}.py", f"# {number}\n" + "def f(x):\n    return x + 1\n" * 120)
    laptop.add_run("job", command="cat pkg/m0/f0.py")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm x"
    laptop.spawn("sh", "-c", git).wait().expect(0)
    for number, host in enumerate(["node1", "here"] * 3):
        laptop.write("pkg/m0/f0.py", f"edit = {number}\n")
        began, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        assert f"edit = {number}" in laptop.ok("up", "job", "--on", host, env={"PYTHONPATH": None}).stdout
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
        print(f"--on {host}: {time.monotonic() - began:.2f} s, with {used:.2f} s of the laptop's CPU")


@pytest.mark.on("login", user="alice")
def test_later_starts_find_the_host_and_outlive_a_cut(laptop):
    go = laptop.root / "go"
    laptop.write(".env", "KEY=value\n")
    laptop.add_run("job", shell=f"echo one; until [ -e {go} ]; do sleep 0.1; done")
    laptop.add_run("next", command="true", env_file=".env", schedule="@daily")
    laptop.ok("--on", "box", "up", "job", "-d")
    rerun = laptop.start("rerun", "job")
    wait_until(lambda: "one" in rerun.stdout, "the first line")
    laptop.host.kill(logins(laptop)[-1])
    assert "waits for job/" in laptop.ok("up", "next", "--after", "job", "-d").stderr
    laptop.write(go)
    assert re.search(r"job:rerun/\S+ succeeded", rerun.wait().expect(0).stderr)
    laptop.ok("wait", "next")
    assert "box does not have .env" in laptop.run("--on", "box", "schedule", "install").expect(2).stderr
    laptop.write(laptop.root / "box/.env", "KEY=value\n")
    laptop.ok("--on", "box", "schedule", "install", "next", "--set", f"remote_workspace={laptop.root}/box")


@pytest.mark.on("login", user="alice")
def test_the_copy_keeps_what_a_run_has_written(laptop):
    for name in ("written.txt", "untouched.txt"):
        laptop.write(name, "sent")
    laptop.ok("--on", "box", "run", "--", "sh", "-c", "echo result >written.txt")
    for name in ("written.txt", "untouched.txt"):
        (laptop.dir / name).unlink()
    assert laptop.ok("--on", "box", "run", "--", "sh", "-c", "cat *.txt").stdout == "result\n"
