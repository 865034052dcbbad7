"""A stop does not cut a save short, and a success does not kill its trainer."""

import signal

import pytest
from support import wait_until
from support.ranks import AWAIT, assert_failure, kill_driver

# Each writes until the test lets it finish, and then leaves `whole`.
UNTIL_GO = 'n=0; until [ -e "$CR_RUN_DIR/go" ]; do n=$((n + 1)); {}; sleep 0.2; done'
FILE = "{ " + UNTIL_GO.format("echo weights") + "; } > model.pt"
FOLDER = "mkdir -p out/checkpoint-5; " + UNTIL_GO.format("echo weights > out/checkpoint-5/part$n")
WHOLE = 'touch "$CR_RUN_DIR/whole"'


@pytest.fixture(params=["host", pytest.param("busybox", marks=pytest.mark.cluster)])
def anywhere(request, project):
    if request.param == "busybox":
        project.defaults = {"runtime": "docker", "image": project.bed.image("busybox")}


def saving_on_sigterm(project, save):
    """The rank's own shell dies of the signal at once, and its child saves."""
    project.write("train.sh", f"save() {{ {save}; {WHOLE}; exit; }}; trap save TERM\n{AWAIT}; echo up; await never")
    return "sh train.sh; echo never"


def stop_during_save(project, *, with_driver=True):
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    if not with_driver:
        kill_driver(project)
    down = project.start("down")
    wait_until(lambda: "is saved" in down.stderr or down.done, "`down` to say that it waits")
    assert not down.done
    return down, project.run_dirs()[0]


@pytest.mark.usefixtures("anywhere")
def test_sigterm_waits_for_a_program_that_has_no_handler(project):
    project.add_run("job", grace=0, shell=f"exec 7> model.pt; echo up; {FILE}; {WHOLE}; exec 7>&-; sleep 1000")
    down, run = stop_during_save(project, with_driver=False)
    (run / "go").touch()
    down.wait().expect(0)
    assert (run / "whole").exists() and project.status()["state"] == "stopped"
    project.assert_nothing_left()


@pytest.mark.usefixtures("anywhere")
def test_sigkill_waits_for_a_folder(project):
    project.add_run("job", grace="1s", shell=saving_on_sigterm(project, FOLDER))
    down, run = stop_during_save(project)
    wait_until((run / "code/out/checkpoint-5/part12").exists, "the save to outlast the grace")
    (run / "go").touch()
    down.wait().expect(0)
    assert (run / "whole").exists()
    project.assert_nothing_left()


@pytest.mark.parametrize("again", ["down", "Ctrl-C"])
def test_a_second_request_does_not_wait(project, again):
    project.add_run("job", shell=saving_on_sigterm(project, FILE))
    down, run = stop_during_save(project)
    project.ok("down") if again == "down" else down.signal(signal.SIGINT)
    down.wait().expect(0)
    assert not (run / "whole").exists() and project.status()["state"] == "stopped"
    project.assert_nothing_left()


@pytest.mark.usefixtures("anywhere")
def test_a_rank_that_only_logs_is_killed_after_its_grace(project):
    logs = "echo up; echo step >> train.log; echo step >> history; echo alive > status"
    project.add_run("job", grace="1s", shell=f"trap '' TERM; exec 7>> history; {UNTIL_GO.format(logs)}")
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    assert "is saved" not in project.ok("down").stderr
    project.assert_nothing_left()


@pytest.mark.usefixtures("anywhere")
def test_a_trainer_in_the_background_fails_the_run(project):
    project.write("work.sh", UNTIL_GO.format("echo step $n loss 2.5"))
    project.add_run("job", retries=1, shell="setsid sh work.sh > out.log 2>&1 &")
    said = project.run("up", "job").expect(1).stderr
    assert "left `sh work.sh` running" in said and "wait $!" in said
    assert_failure(project, kind="exit", rank=0, cause="left-running")
    assert project.status()["attempt"] == 1
    project.assert_nothing_left()


@pytest.mark.long
def test_a_last_save_is_waited_for_and_helpers_are_ended(project):
    project.script("tensorboard", "while :; do sleep 0.1; done")
    helpers = "./tensorboard --logdir train & tail -f /dev/null & (while :; do date >> gpu.csv; sleep 0.2; done) &"
    project.add_run("job", shell=f"{helpers}\necho step 5/5 loss 2\n({FILE}; {WHOLE}) &")
    project.ok("up", "job", "-d")
    wait_until(lambda: any("waiting for what they left" in note["message"] for note in project.events("note")))
    ((run := project.run_dirs()[0]) / "go").touch()
    project.ok("wait")
    assert (run / "whole").exists()
    project.assert_nothing_left()
