"""Models that no hook protects: in the folder of a program that is not Python, and under a script that starts over."""


def test_a_program_that_is_not_python_is_kept_from_a_model_made_by_hand(project):
    store = project.root / "store"
    model = project.write(store / "step_6.ckpt", "by hand")
    project.write("train.sh", 'echo new >"$2/step_6.ckpt"  # as train.py does')
    project.write("wraps.sh", "python3 train.py")
    project.add_run("job", command=f"sh train.sh --out {store}")
    project.add_run("reads", command=f"sh train.sh --out {store} --init {model}")
    project.add_run("watched", command=f"sh wraps.sh --out {store}")

    refusal = project.run("up", "job").expect(2).stderr
    assert str(model) in refusal and "--overwrite" in refusal and model.read_text() == "by hand"
    project.ok("plan", "reads")
    project.ok("plan", "watched")


def test_a_script_that_ignores_its_checkpoint_does_not_lose_it(project):
    script = 'echo "attempt $CR_ATTEMPT" >last.ckpt; [ "$CR_ATTEMPT" = 2 ]; : "$@"'
    project.add_run("job", shell=script, checkpoint_glob="last.ckpt", resume_args="--resume ${checkpoint}", retries=1)

    project.ok("up", "job")

    assert project.output("last.ckpt").read_text() == "attempt 2\n"
    assert (project.run_dirs()[0] / "set_aside/attempt1/last.ckpt").read_text() == "attempt 1\n"


def test_what_another_program_saved_by_an_absolute_path_is_set_aside(project):
    store = project.root / "store"
    project.write("train.sh", 'mkdir -p "$2"; echo "attempt $CR_ATTEMPT" >"$2/last.ckpt"; [ "$CR_ATTEMPT" = 2 ]')
    project.add_run("job", command=f"sh train.sh --out {store}", retries=1)

    project.ok("up", "job")

    [copy] = project.run_dirs()[0].glob("set_aside/attempt1/**/last.ckpt")
    assert (copy.read_text(), (store / "last.ckpt").read_text()) == ("attempt 1\n", "attempt 2\n")


def test_a_stop_waits_for_a_save_that_checkpoint_glob_names(project):
    stop_is_held_back = 'grep -qs "^saving" "$CR_RUN_DIR"/.containerrun/attempt1/*/*/journal'
    script = f"exec 5>step_1.dat; echo begun; until {stop_is_held_back}; do sleep 0.1; done; echo whole >&5; exec 5>&-"
    project.add_run("job", shell=f"{script}; sleep infinity", checkpoint_glob="step_*.dat")
    project.ok("up", "job", "-d")
    project.wait_for_log("begun")

    project.ok("down", "job")

    assert project.output("step_1.dat").read_text() == "whole\n"


def test_an_early_end_is_known_after_an_attempt_that_had_no_step_left(project):
    script = '[ "$CR_ATTEMPT" = 2 ] || { printf "step %s/100 loss 2.5\\n" 1 2 3; exit 1; }'
    project.add_run("job", shell=script, retries=1)

    project.ok("up", "job")

    assert project.status()["ended_early"] is True


def test_no_save_begins_between_the_look_for_one_and_the_signal(project):
    pid, looked, model = (project.root / name for name in ("pid", "looked", "last.ckpt"))
    # The supervisor sorts the files that it has found open. This one lets the rank begin its save first, if it can.
    project.script(
        project.bin / "sort",
        f"""
        /usr/bin/sort "$@" || exit
        grep -qs "^exit 1" {project.dir}/log_job_runs/2*/.containerrun/attempt1/*/*/journal || exit 0
        touch {looked}
        until [ -s {model} ] || ! grep -qs "^State:.[RSD]" "/proc/$(cat {pid})/status"; do sleep 0.05; done
        """,
    )
    fails = f"until [ -s {pid} ]; do sleep 0.05; done; exit 1"
    saves = f"echo $$ >{pid}; until [ -e {looked} ]; do sleep 0.05; done; exec 5>{model}; echo half >&5; sleep infinity"
    project.add_run("job", ranks_per_node=2, shell=f'if [ "$RANK" = 1 ]; then {fails}; fi; {saves}')

    project.run("up", "job").expect(1)

    assert looked.exists() and not model.exists()
