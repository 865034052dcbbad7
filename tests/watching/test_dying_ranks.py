"""A stop does not wait for the stack of a rank that has lost its peer, and has left its stack already."""

import subprocess
import sys

import pytest
from support import CHECKOUT

_SLOW_TO_EXIT = """
import faulthandler, signal, sys
faulthandler.register(signal.SIGURG, open(sys.argv[1], "a"), all_threads=False)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("has_left", [True, False])
def test_it_is_asked_only_if_it_has_left_no_stack(tmp_path, has_left):
    for name, text in {"lost-peer": "closed by peer", "offsets": "0 0", "rank0.log": "closed by peer"}.items():
        (tmp_path / name).write_text(text + "\n")
    argv = [sys.executable, "-S", "-c", _SLOW_TO_EXIT, tmp_path / "rank0.stackdump"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        if has_left:
            (tmp_path / f"{rank.pid}.listens").write_text("0 0 200 1\n")
            (tmp_path / f"{rank.pid}.last").write_text("{}\n")
        script = CHECKOUT / "containerrun/nodes/scripts/stacks.sh"
        subprocess.run(["sh", script, "stopping", tmp_path, tmp_path, f"0:{rank.pid}"], check=True)
    answer = (tmp_path / "last.answer").read_text()
    assert ("left 0 0 {}" in answer, 'File "<string>"' in answer) == (has_left, not has_left)
