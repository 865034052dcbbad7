"""A script that sets PYTHONPATH anew keeps the hooks, and with them every protection that rests on them."""

CHECK = """
    import os, sys
    assert "containerrun_hooks.start" in sys.modules, f"no hooks for {sys.argv[1]}"
    assert "stand-ins" not in os.environ["PATH"]
    import helper
    print(sys.argv[1])
"""
SCRIPT = """
    set -eu
    [ "$FROM_BASH_ENV" = kept ]
    [[ $(command -v python3) != */stand-ins/* ]]
    echo last >/dev/null; [ "$_" = last ]
    false || [ $? = 1 ]
    PATH=$(dirname "$(command -v python3)"):$PATH
    PYTHONPATH=lib python3 check.py prefix | cat
    env PYTHONPATH=lib nice python3 check.py env
    sh plain.sh
    main() {
        export PYTHONPATH=$PWD/lib
        "$(command -v python3)" check.py exported
        export ROOT=${PYTHONPATH%/lib}
        python3 "$PYTHONPATH/../check.py" read && [ "$ROOT" = "$PWD" ]
    }
    main
"""


def test_every_way_of_setting_it(project):
    project.write("check.py", CHECK)
    project.write("lib/helper.py", "")
    project.write("train.sh", SCRIPT)
    project.write("plain.sh", "export PYTHONPATH=lib\npython3 check.py sh\n")
    project.write("earlier.sh", "FROM_BASH_ENV=kept\n")
    stages = [
        {"name": "script", "command": "bash train.sh"},
        {"name": "shell", "shell": "PYTHONPATH=lib python3 check.py first\nPYTHONPATH=lib\npython3 check.py second"},
        {"name": "prelude", "prelude": "export PYTHONPATH=lib", "command": "python3 check.py after"},
        {"name": "words", "command": "env PYTHONPATH=lib python3 check.py words"},
    ]
    project.add_run("train", stages=stages, env={"BASH_ENV": str(project.dir / "earlier.sh")})
    project.ok("up", "train")

    logs = [(project.run_dirs()[-1] / f"stages/{stage['name']}/rank0.log").read_text().split() for stage in stages]
    assert logs == [["prefix", "env", "sh", "exported", "read"], ["first", "second"], ["after"], ["words"]]


def test_a_program_that_is_not_installed_is_not_found(project):
    script = """
        export PYTHONPATH=lib
        if command -v python3.1 >/dev/null; then python3.1 check.py old; else python3 check.py hooked; fi
    """
    project.write("check.py", CHECK)
    project.write("lib/helper.py", "")
    project.write("train.sh", script)
    project.add_run("train", command="sh train.sh")
    project.ok("up", "train")
    assert project.log(0).split() == ["hooked"]


def test_a_functions_return_trap_waits_for_that_function(project):
    script = """
        set -e
        export PYTHONPATH=lib
        say() { echo "$1"; }
        work() { trap 'echo tidied' RETURN; say first; say second; }
        work
        export PYTHONPATH=lib
        python3 check.py hooked
    """
    project.write("check.py", CHECK)
    project.write("lib/helper.py", "")
    project.write("train.sh", script)
    project.add_run("train", command="bash train.sh")
    project.ok("up", "train")
    assert project.log(0).split() == ["first", "second", "tidied", "hooked"]
