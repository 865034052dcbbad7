"""Whatever goes wrong on one node, the exit code and status are true, the lines are kept and nothing is left."""

import signal

import pytest
from support import wait_until
from support.ranks import AWAIT, assert_failure

pytestmark = pytest.mark.usefixtures("runtime")


def add_ranks(project, rank0, rank1, **keys):
    """The run `job`: two ranks that greet, meet, and then each do their own lines."""
    script = f"""
        {AWAIT}
        echo "hello from $RANK"
        touch "ready$RANK"; await ready0; await ready1
        if [ "$RANK" = 0 ]; then {rank0}; else {rank1}; fi
    """
    project.add_run("job", ranks_per_node=2, shell=script, **keys)


def add_patient_ranks(project):
    finish = "await go; echo finished"
    add_ranks(project, finish, finish)


def both_have_touched(project, name):
    return len(list(project.dir.glob(f"log_job_runs/2*/code/{name}[01]"))) == 2


def wait_for_ranks(project):
    wait_until(lambda: both_have_touched(project, "ready"), "both ranks to start")


def assert_failed(project, **failure):
    assert_failure(project, **failure)
    project.run("wait").expect(1)
    project.assert_nothing_left()


def assert_finishes_unharmed(project):
    assert project.status()["state"] == "running"
    project.write("go")
    project.ok("wait")
    status = project.status()
    assert (status["state"], status["failure"], status["attempt"]) == ("succeeded", None, 1)
    assert [project.log(rank) for rank in (0, 1)] == [f"hello from {rank}\nfinished\n" for rank in (0, 1)]
    assert len(project.run_dirs()) == 1
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("segv", {"kind": "signal", "exit_code": 139, "signal": "SIGSEGV"}),
        ("exit7", {"kind": "exit", "exit_code": 7, "signal": None}),
    ],
    ids=["segfault", "exit-7"],
)
def test_a_rank_dies_in_training(project, fault, failure):
    # The trainer never flushes, so its last lines survive only if the log is line-buffered.
    project.copy_demo()
    project.add_run("job", extends="demo", env={"DEMO_FAULT": f"1:5:{fault}"})

    up = project.run("up", "job").expect(1)

    last_words = f"rank 1: DEMO_FAULT {fault} at step 5"
    assert last_words in project.log(1)
    assert "step    3/" in project.log(0)
    assert last_words in up.stdout + up.stderr
    assert "rank1.log" in up.stdout + up.stderr
    assert_failed(project, rank=1, node=0, **failure)


def test_a_rank_exits_at_once(project):
    script = 'if [ "$RANK" = 1 ]; then echo "bad flag"; exit 3; fi; exec sleep infinity'
    project.add_run("job", ranks_per_node=2, shell=script)

    project.run("up", "job").expect(1)

    assert project.log(1) == "bad flag\n"
    assert_failed(project, kind="exit", rank=1, exit_code=3)


@pytest.mark.cluster
@pytest.mark.parametrize("runtime", ["docker"])
def test_a_rank_is_oom_killed(project):
    limits = {"mem_limit": "128m", "memswap_limit": "128m"}
    add_ranks(project, "exec sleep infinity", "echo allocating; exec tail /dev/zero", docker={"options": limits})

    project.run("up", "job").expect(1)

    assert project.log(1) == "hello from 1\nallocating\n"
    assert_failed(project, kind="oom", rank=1, exit_code=137)


def test_a_sibling_that_ignores_sigterm_is_killed(project):
    deaf = "trap '' TERM; echo deaf; touch deaf; exec sleep infinity"
    add_ranks(project, deaf, "await deaf; echo giving up; exit 7", grace="1s")

    project.run("up", "job").expect(1)

    assert project.log(0) == "hello from 0\ndeaf\n"
    assert project.log(1) == "hello from 1\ngiving up\n"
    assert_failed(project, kind="exit", rank=1, exit_code=7)


def test_a_daemon_that_a_rank_leaves_is_removed(project):
    daemon = "(setsid sh -c 'trap \"\" TERM; touch daemon; exec sleep infinity' &); await daemon; echo left it"
    add_ranks(project, "true", daemon, grace="1s")

    project.ok("up", "job")

    assert project.status()["state"] == "succeeded"
    assert project.log(1) == "hello from 1\nleft it\n"
    project.assert_nothing_left()


def test_a_rank_fails_after_rank_0_has_succeeded(project):
    outlive = 'await pid; while kill -0 "$(cat pid)" 2>/dev/null; do sleep 0.02; done; echo late; exit 5'
    add_ranks(project, "echo $$ >pid.new; mv pid.new pid; echo done", outlive)

    project.run("up", "job").expect(1)

    assert project.log(0) == "hello from 0\ndone\n"
    assert project.log(1) == "hello from 1\nlate\n"
    assert_failed(project, kind="exit", rank=1, exit_code=5)


def test_a_build_fails_under_detach(project):
    project.write("main.c", "#error this does not compile\n")
    project.add_run("job", command="${build_dir}/main", build={"command": "cc -o main main.c", "outputs": ["main"]})

    up = project.run("up", "job", "-d").expect(1)

    assert "this does not compile" in up.stdout + up.stderr
    assert "this does not compile" in (project.run_dir() / "build.log").read_text()
    assert project.log(0) == ""
    assert_failed(project, kind="build")


def test_a_second_up_is_refused(project):
    add_patient_ranks(project)
    project.ok("up", "job", "-d")
    wait_for_ranks(project)

    project.run("up", "job").expect(75)

    assert (project.dir / "log_job_runs/latest").resolve() == project.run_dir()
    assert_finishes_unharmed(project)


def test_of_two_ups_at_once_one_starts(project):
    add_patient_ranks(project)

    ups = [project.start("up", "job", "-d") for _ in range(2)]

    results = [up.wait() for up in ups]
    assert sorted(result.code for result in results) == [0, 75], results
    assert_finishes_unharmed(project)


def test_two_runs_in_one_workspace_each_keep_their_own_binary(project):
    project.write("main.c", '#include <stdio.h>\nint main(void) { printf("%d\\n", NUMBER); }\n')
    numbers = {"one": 1, "two": 2}
    for name, number in numbers.items():
        build = {"command": f"cc -DNUMBER={number} -o main main.c", "inputs": ["main.c"], "outputs": ["main"]}
        project.add_run(name, build=build, shell=f'{AWAIT}; "$CR_BUILD_DIR/main"; await go; "$CR_BUILD_DIR/main"')

    for up in [project.start("up", name, "-d") for name in numbers]:
        up.wait().expect(0)
    project.write("go")

    for name, number in numbers.items():
        project.ok("wait", name)
        assert project.status(name)["state"] == "succeeded"
        assert project.ok("logs", name).stdout == f"{number}\n{number}\n"
    project.assert_nothing_left()


def test_down_sends_sigterm_and_is_no_failure(project):
    polite = 'trap "echo saving; exit 143" TERM; touch "armed$RANK"; while :; do sleep 0.02 & wait || :; done'
    add_ranks(project, polite, polite)
    up = project.start("up", "job")
    wait_until(lambda: both_have_touched(project, "armed"), "the ranks' traps")

    project.ok("down", "job")

    up.wait().expect(130)
    project.run("wait").expect(130)
    status = project.status()
    assert (status["state"], status["failure"]) == ("stopped", None)
    for rank in (0, 1):
        assert {f"hello from {rank}", "saving"} <= set(project.log(rank).splitlines())
    project.assert_nothing_left()


def test_the_run_outlives_its_terminal(project):
    add_patient_ranks(project)
    terminal = project.terminal("up", "job")
    wait_for_ranks(project)

    project.hang_up(terminal)

    assert_finishes_unharmed(project)


def test_a_crash_stops_the_node_with_the_driver_dead(project):
    add_ranks(project, "exec sleep infinity", "await crash; echo crashing; exit 7")
    project.ok("up", "job", "-d")
    wait_for_ranks(project)
    driver = project.driver_pid()
    project.host.kill(driver, signal.SIGKILL)
    wait_until(lambda: not project.host.is_running(driver), "the driver to die")
    assert project.status()["state"] == "running"

    project.write("crash")

    # Before any other command, so that the supervisor alone has done it.
    project.assert_nothing_left()
    assert project.log(0) == "hello from 0\n"
    assert project.log(1) == "hello from 1\ncrashing\n"
    assert_failed(project, kind="exit", rank=1, exit_code=7)


def test_a_rank_whose_first_thread_ends_is_still_alive(project):
    """/proc calls it a zombie. It outlasts the two looks after which the supervisor gives a process up."""
    source = """
        #include <pthread.h>
        #include <stdio.h>
        #include <unistd.h>
        static void *work(void *none) { sleep(4); puts("finished"); return none; }
        int main(void) { pthread_t thread; pthread_create(&thread, 0, work, 0); pthread_exit(0); }
    """
    project.write("rank.c", source)
    project.add_run("job", shell="cc -pthread -o rank rank.c; exec ./rank")
    assert project.ok("up", "job").stdout == "finished\n"


def test_a_python_without_pidfd_sees_the_failure(project):
    """conda builds its Python for kernels that have none."""
    site = project.write("site/sitecustomize.py", "import os\nvars(os).pop('pidfd_open', None)\n")
    add_ranks(project, "sleep 1000", "exit 7")
    project.run("up", "job", env={"PYTHONPATH": str(site.parent)}).expect(1)
    assert_failed(project, rank=1, exit_code=7)


@pytest.mark.long
def test_a_run_whose_directory_is_taken_away_stops(project):
    add_patient_ranks(project)
    up = project.start("up", "job")
    wait_for_ranks(project)
    (run,) = project.run_dirs()
    moved = run.rename(project.dir / "elsewhere")  # not deleted, so that the test can still tell what is the run's
    up.wait().expect(1)
    project.assert_nothing_left()
    assert (moved / ".containerrun/driver.log").read_text() == ""
    assert not run.exists()


def test_an_input_behind_the_latest_link_is_refused(project):
    project.add_run("job", shell='cat "$CR_MODEL"; echo weights > "$CR_RUN_DIR/model"', params={"model": "/dev/null"})
    project.ok("up", "job")
    said = project.run("up", "job", "--set", "model=log_job_runs/latest/model").expect(2).stderr
    (run,) = project.run_dirs()
    assert f"goes through `latest`, which will point at the new run. Write log_job_runs/{run.name}/model" in said
