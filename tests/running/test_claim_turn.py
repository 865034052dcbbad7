"""The turn to look at the claims, while a process that has it is suspended."""

import fcntl
import os
import time

from containerrun.gpu import claims


def test_it_is_waited_for_once(tmp_path, monkeypatch):
    naps = []
    monkeypatch.setattr(claims, "FOLDER", tmp_path)
    monkeypatch.setattr(time, "sleep", naps.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(naps))

    def waits():
        naps.clear()
        assert claims.seats() == {}
        return round(sum(naps))

    for _ in range(2):
        fcntl.flock(turn := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
        assert [waits(), waits(), waits()] == [5, 0, 0]
        os.close(turn)
        assert waits() == 0
