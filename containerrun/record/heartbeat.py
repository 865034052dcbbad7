"""How a reader on any host tells that a run's driver is alive. A clock may save it a wait, but never proves death."""

import time

from containerrun.record import events, pulse
from containerrun.record.history import History
from containerrun.record.layout import RunDir

SECONDS = 1
SILENT_SECONDS = 30
_WATCH_SECONDS = 4
_LATE_SECONDS = 3


def beat(run: RunDir) -> None:
    pulse.write(run.heartbeat)


def age(run: RunDir) -> float:
    """Quick, and too high where clocks differ. `up` and earlier releases leave only the times of their files."""
    if (reading := pulse.read(run.heartbeat)).text:
        return reading.age
    files = (run.events, run.heartbeat, run.plan_file)
    return time.time() - max(path.stat().st_mtime for path in files if path.exists())


def is_beating(run: RunDir, history: History) -> bool:
    """It takes a few seconds to say no, the first time."""
    if age(run) < SILENT_SECONDS:
        return True
    if not pulse.read(run.heartbeat).text:
        return False
    # The beat may be an earlier driver's, while `up --resume` starts the next.
    if history.events and abs(time.time() - history.events[-1].seconds) < SILENT_SECONDS:
        return True
    return pulse.changes(run.heartbeat, _WATCH_SECONDS)


def driver_is_alive(run: RunDir, history: History) -> bool:
    """One that is frozen on this machine is alive: it may go on at any moment."""
    if not (driver := history.driver):
        return False
    return driver.is_alive if driver.is_local else is_beating(run, history)


def driver_is_frozen(run: RunDir, history: History) -> bool:
    """Whether it is on this machine and does not run: stopped by a signal or a debugger, or in a frozen cgroup."""
    driver, started = history.driver, history.last(events.DriverStarted)
    if not (driver and started and started.process == driver and driver.is_alive) or age(run) < _LATE_SECONDS:
        return False
    # One that cannot write its heartbeat still takes turns on the CPU.
    return not pulse.changes(run.heartbeat, 2 * SECONDS, driver.cpu_turns) and driver.is_alive
