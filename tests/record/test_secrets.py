"""A secret reaches the ranks by every way of starting, and is in nothing that we write or print."""

import os
import stat

import pytest
from support import wait_until
from support.ranks import UNTIL_GO, kill_driver, wait_for_new_driver

TYPED, OTHER, IN_FILE, IN_ENV = "ty'p\"ed $(x) 7Qk2", "another-8Rw3", "in-file-9Zx4", "in-env-5Lp6"


def assert_nowhere(project, *outputs):
    """Apart from the user's own bytes: the ranks' logs, and runs.toml with its frozen copies."""
    paths = [path for path in project.root.rglob("*") if path.is_file() and not path.match("rank*.log")]
    texts = {str(path): os.fsdecode(path.read_bytes()) for path in paths if path.name not in ("runs.toml", "keys")}
    texts |= {output.stdout + output.stderr: output.stdout + output.stderr for output in outputs}
    assert [name for name, text in texts.items() if any(s[-4:] in text for s in (TYPED, OTHER, IN_FILE, IN_ENV))] == []


def check_a_retry_and_a_later_reader(project, *, adopted, **keys):
    shell = f'export DB_PASSWORD={IN_FILE}; echo "Error: $2|$DB_PASSWORD|$URL|${{k}}"; {UNTIL_GO}; exit 3'
    keys |= {"params": {"k": "none"}, "env": {"URL": "${env.URL}", "HF_TOKEN": "${k}"}, "retries": 1, "retry_delay": 0}
    project.add_run("job", shell=shell, on_failure='echo "told ${k}"', **keys)
    url = f"https://me:{IN_ENV}@host.invalid"
    said = [project.ok("up", "job", "-d", "--set", f"k={OTHER}", "--", "--api-key", TYPED, env={"URL": url})]
    project.wait_for_log("Error")
    if "slurm" not in keys:
        assert OTHER not in project.host.output("cat", f"/proc/{project.driver_pid()}/cmdline")
    said.append(project.ok("exec", "job", "--", "true"))
    dead = kill_driver(project) if adopted else None
    waiting = project.start("wait", "job")
    if adopted:
        wait_for_new_driver(project, dead)
    project.write("go")
    said += [waiting.wait().expect(1), project.run("status", "job"), project.run("status", "job", "--json")]
    assert project.log().count(f"Error: {TYPED}|{IN_FILE}|{url}|{OTHER}\n") == 2
    assert "| Error: [secret]|[secret]|https://me:[secret]@host.invalid|[secret]" in said[-2].stdout
    wait_until(lambda: project.events("closed"), "the hook")
    assert (project.run_dirs()[0] / ".containerrun/hooks.log").read_text() == "told [secret]\n"
    assert_nowhere(project, *said)


def test_they_outlast_a_driver_and_a_later_reader_does_not_show_them(project, runtime):
    check_a_retry_and_a_later_reader(project, adopted=True)


@pytest.mark.on("login")
@pytest.mark.parametrize("place", ["hosts", "slurm"])
def test_they_reach_other_machines(project, bed, place):
    in_apptainer = {"slurm": {}, "runtime": "apptainer", "image": str(bed.apptainer())}
    keys = {"hosts": ["node1"]} if place == "hosts" else in_apptainer
    check_a_retry_and_a_later_reader(project, adopted=place == "hosts", **keys)


@pytest.mark.long
def test_a_resume_and_a_rerun_ask_for_what_they_lack(project):
    shell = f'echo "$2 $A_TOKEN $PASSED"; exit 3 # --password {IN_FILE}'
    project.add_run("job", shell=shell, env={"A_TOKEN": IN_FILE}, pass_env=["PASSED"])
    env = {"PASSED": IN_ENV}
    said = [project.run("up", "job", "--", "--api-key", TYPED, env=env).expect(1)]
    for words in (["up", "job", "--resume"], ["rerun", "job"]):
        said.append(refusal := project.run(*words).expect(2))
        assert (
            "2 problems" in refusal.stderr
            and "secret ARGS.api-key" in refusal.stderr
            and "Set PASSED" in refusal.stderr
        )
    said.append(project.run("up", "job", "--resume", "--", "--api-key", OTHER, env=env).expect(1))
    assert project.log() == f"{TYPED} {IN_FILE} {IN_ENV}\n{OTHER} {IN_FILE} {IN_ENV}\n"
    said.append(project.run("rerun", "job", env=env | {"CONTAINERRUN_SECRET_ARGS_API_KEY": TYPED}).expect(1))
    assert said[-1].raw.decode() == f"{TYPED} {IN_FILE} {IN_ENV}\n"
    assert "the last run had PASSED" in project.run("up", "job", "--cron").expect(2).stderr
    project.run("up", "job", "--set", "pass_env=[]").expect(1)
    assert "PASSED is not set" in project.ok("plan", "job").stderr
    assert [result for result in said if IN_ENV in result.stderr] == []
    assert_nowhere(project)


@pytest.mark.long
def test_a_sweeps_trials_keep_theirs_through_the_queue(project):
    project.write("keys", f"FROM_FILE={IN_FILE}\n")
    shell = f'echo "${{n}} ${{hub_token}} $FROM_FILE"; {UNTIL_GO}'
    project.add_run("job", shell=shell, params={"hub_token": "none", "n": 0}, env_file="keys")
    words = ["sweep", "job", "n=1,2,3", f"hub_token={OTHER},{IN_ENV}"]
    said = project.ok(*words, "-d")
    (project.dir / "keys").rename(project.home / "keys")
    project.write("go")
    project.ok("wait", "job:sweep.*")
    logs = sorted(project.log(run_dir=run) for run in project.run_dirs())
    assert logs == [f"{n} {token} {IN_FILE}\n" for n in (1, 2, 3) for token in (OTHER, IN_ENV)]
    (project.home / "keys").rename(project.dir / "keys")
    (project.dir / "go").unlink()
    again = project.ok("sweep", "job", "n=1", f"hub_token={IN_ENV},new-one-1", "--dry-run")
    assert "sweep.7" in again.stdout + again.stderr and "sweep.8" not in again.stdout + again.stderr
    assert_nowhere(project, said, again)


def test_no_refusal_repeats_one(project):
    project.script(project.bin / "crontab", "exit 0")
    project.add_run("job", command="echo", schedule="@daily")
    said = [
        project.run("status", "job", f"--api-key={OTHER}", "--token", IN_ENV).expect(2),
        project.run("wait", "--timeout", f"https://me:{OTHER}@host").expect(2),
        project.run("plan", "job", "--debug", "--", "--api-key", f"caf\udce9-{OTHER}").expect(2),
        project.run("plan", "job", "--set", f"slurm.options=['--export=ALL,A_TOKEN={OTHER}']").expect(2),
        project.run("schedule", "install", "job", "--", "--api-key", OTHER).expect(2),
    ]
    assert "env_file" in said[-1].stderr and "pass_env" in said[-2].stderr
    project.config(f"[runs.job]\ncommand = python t.py --api-key {OTHER}\n")
    said.append(project.run("plan", "job").expect(2))
    said.append(project.ok("run", "--", "sh", "-c", '[ "$2" = "another-8Rw"3 ]', "sh", "--api-key", OTHER))
    assert_nowhere(project, *said)


def test_a_run_is_no_more_readable_than_its_workspace(project):
    project.add_run("job", command="true", run_root=str(project.root / "store"))
    project.dir.chmod(0o700)
    project.ok("up", "job")
    state = next(project.root.rglob("containerrun/runs")).parent
    assert [stat.S_IMODE(path.stat().st_mode) for path in (project.run_dir(), state)] == [0o700, 0o700]
