"""Files as people type and save them give the plan of a clean one, or a message that names the cause."""

import pytest

CLEAN = '''\
[runs.job]
runtime = "host"
workspace = "HOME/code"
ranks_per_node = 2
grace = 5400
min_free_disk = 1024
fail_on_nan = false
command = "train --steps ${steps * 2} --name 'a b' HOME/x"
prelude = """
one
two
"""
params = { steps = 10000 }
'''


def saved(encoding, newline="\n"):
    return lambda text: text.replace("\n", newline).encode(encoding)


def typed(*changes):
    def change(text):
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        return text.encode()

    return change


PASTED = "'''\n  train \\\n    --steps ${steps * 2} \\  \n    --name \"a b\" ~/x  # why\n'''"
VARIANTS = {
    "bom and crlf": saved("utf-8-sig", "\r\n"),
    "utf-16": saved("utf-16", "\r\n"),
    "quoted numbers": typed(("= 2", '= "2"'), ("= 5400", '= "5400"'), ("10000", '"10000"'), ("false", '"no"')),
    "exponents": typed(("= 2", "= 2e0"), ("10000", "1e4")),
    "units": typed(("= 5400", '= "1h30m"'), ("1024", '"1K"')),
    "words": typed(("= 5400", '= "90 minutes"'), ('"host"', '"Host"')),
    "tilde": typed(('"HOME/code"', '"~/code/"')),
    "pasted": typed(("\"train --steps ${steps * 2} --name 'a b' HOME/x\"", PASTED)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_plan(project, variant):
    (project.home / "code").mkdir()
    home = str(project.home)
    content = VARIANTS[variant](CLEAN)
    encoding = "utf-16" if variant == "utf-16" else "utf-8"
    project.write("runs.toml", content.decode(encoding).replace("HOME", home).encode(encoding))
    found = project.ok("plan", "job", "--json").json()
    argv = ["bash", "-eo", "pipefail", "-c", 'one\ntwo\n\nexec "$@"', "train"]
    argv += ["train", "--steps", "20000", "--name", "a b", f"{home}/x"]
    assert found["stages"][0]["commands"] == [argv, argv]
    assert (found["workspace"], found["values"]["steps"]) == (f"{home}/code", 10000)
    settings = {key: found["settings"][key] for key in ("grace", "min_free_disk", "fail_on_nan", "params.steps")}
    assert settings == {"grace": 5400, "min_free_disk": 1024, "fail_on_nan": False, "params.steps": 10000}


@pytest.mark.parametrize(("gpus", "meant"), [("0,1", [0, 1]), (" 2, 3 ", [2, 3]), ("0-2", [0, 1, 2]), ("2", 2)])
def test_gpus_in_quotes(project, gpus, meant):
    project.add_run("job", command="true", gpus=gpus)
    stage = project.ok("plan", "job", "--json", env={"CUDA_VISIBLE_DEVICES": None}).json()["stages"][0]
    assert stage["gpus"] == meant


MISTAKES = {
    "command = \u201ctrain\u201d": "line 3: Invalid value. It has curly quotes",
    "command = train": "line 3: Invalid value. Text needs quotes",
    'command = "train \u2018a b\u2019"': "command: \u2018 is a curly quote",
    'command = "train | tee log"': "command: | means something only to a shell",
    'command = "cd x && train"': "Use `shell`",
    'command = "train 2>log"': "Use `shell`",
    'command = "train $DATA"': "command: $DATA means something only to a shell",
    'command = "train \'a"': "command: a ' is never closed",
    'command = "train \u2013lr 3"': "command: \u2013 is a long dash",
    'command = """train \\\n#  --compile \\\n--epochs 3"""': 'line 4: in """, a comment that ends with a backslash',
    'shell = """train # all of it \\\necho done"""': 'line 3: in """, a comment that ends with a backslash',
    'command = "x"\ngpus = "0"': "Write 0 for none, or [0] for the first",
    'command = "x"\nretries = 1.5': "retries: expected a whole number",
    'command = "x"\ncommand = "y"': "line 4: Cannot overwrite a value. It is set twice",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_named(project, line):
    project.config(f'[runs.job]\nruntime = "host"\n{line}\n')
    assert MISTAKES[line] in project.run("plan", "job").expect(2).stderr


def test_comments_that_take_in_no_line_are_left_alone(project):
    literal = "'''echo a \\\n# b \\\nc'''"
    basic = '"""echo \'# d\' e#f \\\n# g\nh"""'
    project.config(
        f'[defaults] # """ \\\nruntime = "host"\n[runs.a]\ncommand = {literal}\n[runs.b]\ncommand = {basic}\n'
    )
    assert [project.ok("up", name).stdout for name in "ab"] == ["a c\n", "# d e#f h\n"]


def test_crlf_reaches_neither_the_shell_nor_the_secrets(project):
    project.write(".env", b'\xef\xbb\xbfA=one\r\n\r\n# note\r\nexport B = "two words"\r\n')
    text = '[runs.job]\nruntime = "host"\nenv_file = ".env"\nshell = """\necho "$A"\necho "$B"\n"""\n'
    project.write("runs.toml", text.replace("\n", "\r\n").encode())
    assert project.ok("up", "job").raw == b"one\ntwo words\n"


def test_a_bad_env_file_line_is_named_and_not_shown(project):
    project.write(".env", "A=1\n\nhunter2 is the password\n")
    project.add_run("job", command="true", env_file=".env")
    said = project.run("up", "job").expect(2).stderr
    assert ".env, line 3: expected NAME=value" in said
    assert "hunter2" not in said


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.long
def test_the_demo_trains_in_a_folder_with_an_awkward_name(project, runtime, pin):
    project.dir /= "caf\u00e9 [v2] *? 'q' $x"
    project.dir.mkdir()
    project.copy_demo()
    sets = [f"{key}={value}" for key, value in project.defaults.items()]
    sets += ["data.epochs=1", f"data.pin={str(pin).lower()}", "run_root=my [runs]"]
    project.ok("up", "demo", *(f"--set={one}" for one in sets))
    status = project.status()
    assert status["progress"]["step"] == 128
    assert status["checkpoint"] == f"{status['run_dir']}/model_00000128.bin"


def test_logs_may_hold_any_bytes(project):
    project.add_run("job", ranks_per_node=2, shell=r"printf 'a\377\0\033]0;x\007\033[2J\rb\nlast'; exit $RANK")
    failed = project.run("up", "job").expect(1)
    assert project.ok("logs", "--rank", "1").raw == b"a\xff\0\x1b]0;x\x07\x1b[2J\rb\nlast"
    assert project.ok("logs", "--all", "--tail", "1").raw.endswith(b"[rank 1] last\n")
    assert "\x1b" not in failed.stderr + project.ok("status").stdout
