"""How a reader on any host tells that a run's driver is alive."""

import time

from containerrun.record.history import History
from containerrun.record.layout import RunDir

SECONDS = 5
SILENT_SECONDS = 30


def beat(run: RunDir) -> None:
    run.heartbeat.touch()


def age(run: RunDir) -> float:
    files = (run.events, run.heartbeat, run.plan_file)
    return time.time() - max(path.stat().st_mtime for path in files if path.exists())


def driver_is_alive(run: RunDir, history: History) -> bool:
    if not (driver := history.driver):
        return False
    return driver.is_alive if driver.is_local else age(run) < SILENT_SECONDS
