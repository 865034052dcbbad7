"""A folder for logs is no place for models, so runs of a program that no hook sees may share it."""


def test_a_second_run_is_not_refused(project):
    for name in ("first", "second"):
        project.add_run(name, command=f"sh train.sh --log-dir {project.root / 'logs'}")
    project.write("train.sh", "exec sleep 1000")
    project.ok("up", "first", "-d")
    project.ok("plan", "second")
    project.ok("down", "first")
