"""`fetch` of a run on this machine. What arrives from another goes through the same receiver."""

import hashlib
import os

import pytest

from containerrun.errors import Error, Failed, Unreachable
from containerrun.operations.fetch import source
from containerrun.operations.fetch.model import Item
from containerrun.operations.fetch.target import UNFINISHED, Target

TRAIN = """
mkdir -p out/step_1 out/step_2/shards samples
for step in 1 2; do echo "weights $step" >out/step_$step/model.bin; sleep 0.02; done
echo part >out/step_2/shards/.rank0
echo text >'samples/a [1].txt'; ln -s 'a [1].txt' samples/last; ln -s /etc/passwd samples/outside
echo trained
"""


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_the_last_checkpoint_or_named_paths_and_never_over_other_content(project):
    project.add_run("job", shell=TRAIN, checkpoint_glob="out/step_*")
    project.ok("up", "job")
    fetched = project.dir / project.ok("fetch").stdout.strip()
    assert fetched.name == "step_2" and files_in(fetched) == {"model.bin": "weights 2\n", "shards/.rank0": "part\n"}
    assert "was here already" in project.ok("fetch", "job").stderr
    assert "skipped" in project.ok("up", "job", "--if-changed").stderr

    (fetched / "model.bin").write_text("my own ok\n")  # of the same size
    assert "model.bin: already here, with other content" in project.run("fetch", "job").expect(2).stderr
    assert (fetched / "model.bin").read_text() == "my own ok\n"

    done = project.ok("fetch", "job", "rank*.log", "samples", "--to", to := project.root / "to")
    assert files_in(to) == {"rank0.log": "trained\n", "samples/a [1].txt": "text\n", "samples/last": "text\n"}
    assert "samples/outside" in done.stderr
    assert "has no missing. Name a path" in project.run("fetch", "job", "missing").expect(2).stderr


def test_a_model_that_no_key_names_is_fetched_with_its_folder(project):
    project.add_run("job", shell="mkdir final; echo {} >final/config.json; echo weights >final/pytorch_model.bin")
    project.ok("up", "job")
    project.ok("fetch", "--to", to := project.root / "to")
    assert set(files_in(to)) == {"final/config.json", "final/pytorch_model.bin"}


@pytest.fixture
def items(tmp_path):
    found = []
    for name, content in (("empty", b""), ("model", os.urandom(5000)), ("DONE", b"ok")):
        (path := tmp_path / name).write_bytes(content)
        found.append(Item(f"step/{name}", str(path), "", len(content), path.stat().st_mtime))
    return found


def fetch(folder, items, send=source.send):
    (target := Target(folder, items, lambda _: None)).fetch(send)
    return target.received


def cut_after(count):
    def send(wanted, out):
        source.send(wanted, (stream := bytearray()).extend)
        for start in range(0, count, 7):
            out(bytes(stream[start : min(start + 7, count)]))
        raise Unreachable("cut")

    return send


@pytest.mark.parametrize(("is_damaged", "sent_again"), [(False, 2002), (True, 7002)])
def test_it_goes_on_after_a_cut(tmp_path, items, is_damaged, sent_again):
    with pytest.raises(Unreachable):
        fetch(to := tmp_path / "to", items, cut_after(32 + 3000))
    assert os.listdir(to) == [UNFINISHED]
    if is_damaged:
        max((to / UNFINISHED).iterdir(), key=os.path.getsize).write_bytes(bytes(3000))
    assert fetch(to, items) == sent_again
    assert os.listdir(to) == ["step"] and (to / "step/model").read_bytes() == (tmp_path / "model").read_bytes()


def test_what_arrives_damaged_or_changes_meanwhile_is_not_kept(tmp_path, items):
    with pytest.raises(Failed, match="step/DONE arrived damaged"):
        fetch(tmp_path / "to", items[2:], lambda _, out: out(b"no" + hashlib.sha256(b"ok").digest()))

    def rewriting(wanted, out):
        source.send(wanted, lambda data: (out(data), os.utime(tmp_path / "DONE", (1, 1))))

    with pytest.raises(Error, match="was changed or removed"):
        fetch(tmp_path / "to", items[2:], rewriting)
    assert not (tmp_path / "to/step").exists()


@pytest.mark.parametrize("name", ["../beside/x", "{top}/beside/x", "link/x", "dangling", f"{UNFINISHED}/x"])
def test_nothing_is_written_outside_the_folder(tmp_path, items, name):
    for folder in ("to", "beside"):
        (tmp_path / folder).mkdir()
    (tmp_path / "to/link").symlink_to("../beside")
    (tmp_path / "to/dangling").symlink_to("../beside/x")
    with pytest.raises(Error):
        fetch(tmp_path / "to", [items[2]._replace(name=name.format(top=tmp_path))])
    assert not os.listdir(tmp_path / "beside")
