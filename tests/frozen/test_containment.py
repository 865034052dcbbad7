"""A run's relative writes are its own, and its working directory reads like the workspace."""

import os
import subprocess
import sys

import pytest
from support.frozen import commit, git

from containerrun import limits
from containerrun.code.outside import reach_of


def very_large(project, name):
    os.truncate(project.write(name, "theirs"), limits.UNGUARDED_FILE_BYTES + 1)


def start_of(path):
    with open(path, "rb") as file:
        return file.read(6)


def crowded(project, name):
    project.write(f"{name}/0", "theirs")
    for number in range(1, limits.FOLDER_ENTRIES + 1):
        os.link(project.dir / name / "0", project.dir / name / str(number))


def test_any_program_writes_into_the_run_and_the_ending_says_where(project, runtime):
    project.write(".gitignore", "out\nresults\n")
    project.write("out/model.pt", "theirs")
    os.truncate(project.write("tuned.pt", "theirs"), limits.COPIED_BYTES + 1 if runtime == "host" else 3_000_000)
    crowded(project, "results")
    names = ["out/model.pt", "out/new.pt", "tuned.pt", "results/model.pt"]
    script = f"for name in {' '.join(names)} cache/x spare; do echo ours >$name; done; mv spare vocab.json"
    project.add_run("job", shared=["cache", "vocab.json"], shell=script)
    commit(project)
    said = project.ok("up", "job").stderr
    code = project.run_dir() / "code"
    assert [(code / name).read_text() for name in names] == ["ours\n"] * 4
    assert [start_of(project.dir / name) for name in names[::2]] == [b"theirs"] * 2
    assert not any((project.dir / name).exists() for name in names[1::2])
    assert [(project.dir / name).read_text() for name in ("cache/x", "vocab.json")] == ["ours\n"] * 2
    assert f"{code} (" in said and "out/" in project.ok("status").stdout


def test_another_programs_write_to_a_very_large_file_is_not_repeated(project, runtime):
    very_large(project, "base.bin")
    project.add_run("job", shell='printf "$1" | dd of=base.bin conv=notrunc')
    first = project.run("up", "job", "--", "first.")
    if (project.run_dir() / "code/base.bin").is_symlink():  # otherwise the file system has cloned it
        assert ("base.bin changed in the workspace" if runtime == "host" else "Start again") in first.stderr
    before = start_of(project.dir / "base.bin")
    assert runtime == "host" or before == b"theirs"
    project.ok("up", "job", "--", "second")
    assert [start_of(folder / "base.bin") for folder in (project.dir, project.run_dir() / "code")] == [
        before,
        b"second",
    ]


def test_python_walks_linked_folders_and_never_writes_through_a_link(project):
    very_large(project, "base.bin")
    crowded(project, "data/train")
    crowded(project, "old/first")
    project.write("data/prepare.py")
    project.write(project.root / "images/0", "far")
    project.write("files.csv", "../images/0,cat")
    script = """import os, pathlib, tarfile
print(sum(len(names) for _, _, names in os.walk("data")), len(list(pathlib.Path("data").rglob("*"))))
assert open(open("files.csv").read().split(",")[0]).read() == "far"
assert tarfile.open("all.tar", "w").gettarinfo("data/train").isdir()
with open(pathlib.Path("base.bin").resolve(), "r+") as file:
    file.write("we")
for name in "old/first/0", "old/new":
    pathlib.Path(name).resolve().write_text("ours")
os.remove("old/first/1")
"""
    project.write("train.py", script)
    project.add_run("job", command=f"{sys.executable} train.py")
    project.ok("up", "job")
    assert project.log() == f"{limits.FOLDER_ENTRIES + 2} {limits.FOLDER_ENTRIES + 3}\n"
    names, code = ["base.bin", "old/first/0", "old/first/2"], project.run_dir() / "code"
    assert [start_of(code / name) for name in names] == [b"weeirs", b"ours", b"theirs"]
    assert [start_of(project.dir / name) for name in [*names, "old/first/1"]] == [b"theirs"] * 4
    assert not (project.dir / "old/new").exists()


@pytest.mark.parametrize(
    ("text", "levels"),
    [
        ('here = Path.cwd()\nroot = here.parent\nload(root / "data")', 1),
        ('load(os.path.split(os.getcwd())[0] + "/data")', 1),
        ('load(Path().resolve().parents[1] / "data")', 2),
        ('ls "$(dirname "$PWD")/data"', 1),
        ('here = Path.cwd()\nload(here / "data")', 0),
    ],
)
def test_how_far_paths_from_the_working_directory_climb(text, levels):
    assert reach_of({"train.py": text}) == (levels, {"data"} if levels else set())


def test_a_monorepos_project_reaches_its_neighbours_and_has_its_own_git(project):
    project.write(".gitignore", "data/\nout/\n")
    project.write("data/words", "read")
    project.write("out/model", "theirs")
    project.write("docs/guide.md", "x")
    project.write("libs/common.py", "VERSION = 'old'")
    project.write("apps/gpt/README", "x")
    script = """import os, sys
sys.path.append(os.path.join(os.path.dirname(__file__), "..", "..", "libs"))
import common
print(common.VERSION, open("../../data/words").read())
"""
    project.write("apps/gpt/train.py", script)
    project.write("apps/gpt/vendor/a.py", "x")
    commit(project, "apps/gpt/vendor")
    lines = [f"{sys.executable} -B {project.dir}/apps/gpt/train.py", "git rev-parse HEAD; git status --porcelain"]
    lines += ["echo ours >../../out/model; (cd ..; ls); echo >new; git add -A; git -C vendor status --porcelain"]
    project.add_run("job", workspace="apps/gpt", shell="\n".join([*lines, "exit 1"]))
    head, index = commit(project), git(project, "ls-files", "--stage")
    project.run("up", "job").expect(1)
    assert project.log() == f"old read\n{head}\ngpt\n"
    assert (project.run_dir() / "code/../../out/model").read_text() == "ours\n"
    assert (project.dir / "out/model").read_text() == "theirs"
    assert git(project, "ls-files", "--stage") == index
    project.write("libs/common.py", "VERSION = 'new'")
    project.write("apps/gpt/train.py", script + "print('edited')")
    project.run("rerun", "job").expect(1)
    assert project.log().startswith(f"old read\n{head}\n")
    project.run("up", "job", "--resume", "--new-code").expect(1)
    assert "new read\nedited" in project.log(run_dir=project.run_dir("job"))


def test_source_outside_the_workspace_is_frozen_and_new_code_may_reach_further(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.dir / ".venv"], check=True)
    site = next(project.dir.glob(".venv/lib/*/site-packages"))
    project.write("train.py", "exit(1)")
    project.add_run("job", shell="echo kept >>output; .venv/bin/python train.py")
    project.run("up", "job").expect(1)

    def write_all(version):
        for name in ("src/installed/mine.py", "common/layers/__init__.py"):
            project.write(project.root / name, f"VERSION = '{version}'")

    write_all("old")
    project.write(site / "mine.pth", f"{project.root}/src/installed\n")
    (project.dir / "layers").symlink_to(project.root / "common/layers")
    project.write("train.py", "import mine, layers; print(mine.VERSION, layers.VERSION); exit(1)")
    project.run("up", "job", "--resume", "--new-code").expect(1)
    write_all("edited")
    project.run("up", "job", "--resume").expect(1)
    assert project.log().count("old old") == 2
    assert (project.run_dir() / "code/output").read_text() == "kept\n" * 3


@pytest.mark.long
def test_shared_is_suggested_once_and_hinted_at(project):
    project.add_run("prepare", shell="mkdir -p corpus; head -c 9000000 /dev/zero >corpus/train.bin")
    project.add_run("train", command="cat corpus/train.bin")
    said = [project.ok("up", "prepare").stderr for _ in range(3)]
    assert ['shared = ["corpus"]' in text for text in said] == [False, True, False]
    project.run("up", "train").expect(1)
    assert 'shared = ["corpus"]' in project.status("train")["failure"]["hint"]
    for key in ('requires=["corpus/train.bin"]', "data.train=corpus/*.bin"):
        assert 'shared = ["corpus"]' in project.run("plan", "train", "--set", key).expect(2).stderr


@pytest.mark.on("login")
def test_a_host_is_sent_ignored_code_and_reads_data_that_only_it_has(project, bed):
    project.write(".gitignore", "generated\ndata\n")
    project.write("generated/words", "sent")
    project.write("data/sample")
    project.write(project.root / "above", "above")
    script = "cat generated/words data/real ../above; git rev-parse HEAD 2>/dev/null; echo >out/model"
    project.add_run("job", hosts=["node2"], shell=script)
    head = commit(project)
    theirs = bed.make_private("node2", project.dir)
    bed.host("node2").run("sh", "-c", f"cd {project.dir}; rm -r generated; mkdir out; printf real >data/real")
    project.ok("up", "job")
    assert project.log() == f"sentrealabove{head}\n"
    assert not (theirs / "out/model").exists()


def test_a_shard_that_lands_is_not_found_however_the_shards_are_listed(project):
    project.write("data/train_0.bin", bytes(4000))
    project.write("data/notes.txt")
    script = """import glob, os, pathlib, sys
listings = glob.glob("data/*.bin"), pathlib.Path("data").glob("t*"), pathlib.Path.cwd().glob(sys.argv[1]), sys.argv[2:]
print(*(os.path.basename(path) for listing in listings for path in listing), *sorted(os.listdir("data")))
"""
    project.write("train.py", script)
    lines = ["cp data/train_0.bin data/train_1.bin", f'{sys.executable} train.py "$CR_TRAIN_PATTERN" data/train_*.bin']
    project.add_run("job", shell="\n".join(lines), data={"train": "data/train_*.bin", "format": "uint16"})
    project.ok("up", "job")
    assert project.log().split() == ["train_0.bin"] * 4 + ["notes.txt", "train_0.bin"]
