"""A save over the only checkpoint leaves a whole one, however it is cut short."""

import pickle

import pytest

from containerrun.trainers.files import LocalFiles
from containerrun.trainers.wholeness import is_whole

# Each attempt goes on from the file, and dies in its next save in another way.
TRAINER = """
    import os, pathlib, pickle, signal
    from xgboost.core import Booster

    class Dying:
        def __reduce__(self):
            if attempt in (1, 4):
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt

    def save(*state):
        state = [*state[:1], bytes(1 << 18), *state[1:]]
        if attempt == 2:
            pickle.dump(state, open("state.pkl", "wb"))
        elif attempt == 4:
            Booster().save_model("state.pkl", state)
        else:
            with pathlib.Path("state.pkl").open("wb") as file:
                pickle.dump(state, file)

    attempt = int(os.environ["CR_ATTEMPT"])
    if attempt == 1:
        save(0)
        os.chmod("state.pkl", 0o640)
    step = pickle.load(open("state.pkl", "rb"))[0]
    if attempt != 3:  # whose very first save is cut short
        save(step + 1)
    if attempt < 5:
        save(-1, Dying())
"""
LIBRARY = """
    import io, pickle

    class Booster:
        def save_model(self, fname, state):
            with io.FileIO(fname, "w") as file:
                pickle.dump(state, file)
"""
ORDINARY = """
    import os, pickle, signal, subprocess, sys, traceback, zipfile

    def held(name="model.bin"):
        return subprocess.check_output(["cat", name])

    open("model.bin", "wb").write(b"first")
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with open("model.bin", "wb") as file:
            file.write(b"rescued")
            assert (file.name, file.mode, held()) == ("model.bin", "wb", b"first")
    assert held() == b"rescued"

    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    for content, leave in (b"done", sys.exit), (b"torn", lambda: signal.raise_signal(signal.SIGUSR1)):
        try:
            with open("model.bin", "wb") as file:
                file.write(content)
                leave()
        except SystemExit:
            assert held() == b"done"

    file = open("model.bin", "wb")
    try:
        file.write(b"all of it"), next(iter([]))
    except StopIteration:
        file.close()
    assert held() == b"all of it"

    file = open("model.bin", "wb")
    try:
        file.write(b"before the upload"), open("missing")
    except FileNotFoundError:
        file.close()
    assert held() == b"before the upload"

    open("model.bin", "wb")
    with open("model.bin", "ab") as file:
        file.write(b"appended")
    assert held() == b"appended"

    child = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=open("model.bin", "wb"))
    child.communicate(b"the child's")
    assert held() == b"the child's"

    file = open("model.bin", "wb")
    file.write(b"flushed")
    file.flush()
    assert held() == b"flushed"

    with open("model.bin", "wb") as file:
        file.write(b"moved")
        os.rename("model.bin", "best.bin")
    assert held("best.bin") == b"moved" and not os.path.exists("model.bin")

    os.symlink("best.bin", "last.bin")
    with zipfile.ZipFile("last.bin", "w") as archive:
        archive.writestr("weights", "zipped")
    assert os.path.islink("last.bin") and zipfile.ZipFile("best.bin").read("weights") == b"zipped"

    assert pickle.loads(pickle.dumps(open)) is open
    try:
        open("missing")
    except FileNotFoundError:
        assert "containerrun_hooks" not in traceback.format_exc()

    never_closed = open("best.bin", "wb")
    never_closed.write(b"last")
"""


def test_every_attempt_finds_the_last_whole_save(project):
    project.write("train.py", TRAINER)
    project.write("xgboost/__init__.py", "")
    project.write("xgboost/core.py", LIBRARY)
    project.add_run("train", command="python3 train.py", resumes_itself=True, retries=4, retry_delay=0)
    project.ok("up", "train")

    code = project.run_dirs()[-1] / "code"
    assert len(project.events("attempt")) == 5
    assert pickle.loads((code / "state.pkl").read_bytes())[0] == 4
    assert (code / "state.pkl").stat().st_mode & 0o777 == 0o640
    assert not list(code.glob(".saving*"))


def test_a_script_sees_its_files_as_it_would_by_itself(project):
    project.write("train.py", ORDINARY)
    project.add_run("train", command="python3 train.py")
    project.ok("up", "train")

    code = project.run_dirs()[-1] / "code"
    assert (code / "best.bin").read_bytes() == b"last"
    assert not list(code.glob(".saving*")) and project.log(0) == ""


ARRAY = b"\x93NUMPY\1\0\x46\0" + b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }".ljust(70) + bytes(24)


@pytest.mark.parametrize(("name", "whole"), [("step_1.pkl", pickle.dumps([0.5] * 9)), ("step_1.npy", ARRAY)])
def test_a_pickle_or_array_that_is_cut_short_is_no_checkpoint(tmp_path, name, whole):
    for content, expected in ((whole, None), (whole[:-1], False), (whole[:30], False)):
        (tmp_path / name).write_bytes(content)
        assert is_whole(LocalFiles().glob(str(tmp_path / name))[0], LocalFiles()) is expected


def test_a_folder_in_which_a_save_was_cut_short_is_no_checkpoint(tmp_path):
    (tmp_path / "model.bin").write_bytes(b"of the new step")
    (tmp_path / ".saving-0-1-0").mkdir()
    assert is_whole(LocalFiles().glob(str(tmp_path))[0], LocalFiles()) is False
