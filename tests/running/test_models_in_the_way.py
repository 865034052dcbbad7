"""Models that no hook protects: in the folder of a program that is not Python, and under a script that starts over."""


def test_a_program_that_is_not_python_is_kept_from_a_model_made_by_hand(project):
    store = project.root / "store"
    model = project.write(store / "step_6.ckpt", "by hand")
    project.write("train.sh", 'echo new >"$2/step_6.ckpt"')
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
