"""Gives a new driver to a live run whose own has died. The ranks are not touched.

`wait`, `attach` and `up --cron` do this, on any machine that sees the run directory and reaches its hosts. The attempt
goes on, and its time limits count from its real start. If the stage ends first, no later one starts, and the run is
left to `--resume`. Under Slurm the ranks end with their driver, so there is nothing to adopt.
"""

import os
import subprocess
import sys
from functools import partial

from containerrun.backends.registry import scheduler_for
from containerrun.driver.main import drive
from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.machines.ssh import SshMachine
from containerrun.nodes.task_files import write_scripts
from containerrun.operations.resume import run_environment
from containerrun.operations.start.detach import detach
from containerrun.plan.secrets import load_secrets
from containerrun.record import events, heartbeat, requests
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.locks import Lock
from containerrun.record.processes import ProcessId
from containerrun.record.states import State
from containerrun.secrets import hiding
from containerrun.secrets.references import Secrets
from containerrun.status.model import Status
from containerrun.status.observer import Observer

_WATCHED_BEATS = 4


def _lives_on_its_host(driver: ProcessId, hosts: list[str]) -> bool | None:
    """Ask the driver's machine over ssh, which may know it as one of the run's `hosts`. None if it cannot be asked."""
    for host in dict.fromkeys([driver.host, *filter(None, hosts)]):
        machine = SshMachine(host, "")
        try:
            with passed_over(Error):
                if machine.sh("uname -n").strip() == driver.host:
                    return machine.is_alive(driver)
        finally:
            machine.channel.close()
    return None


def _check_it_is_dead(run: RunDir, driver: ProcessId, hosts: list[str]) -> None:
    """Raise Error unless the old driver is dead. Silence proves nothing: one that is cut off or frozen may go on."""
    here = ProcessId.of(os.getpid())
    if driver.is_local and (driver.boot_id, driver.namespace) == (here.boot_id, here.namespace):
        lives: bool | None = driver.is_alive
    elif driver.is_local:
        # This machine has rebooted since, or the driver is in a container or on a machine that has the same name.
        lives = heartbeat.changes(run.heartbeat, _WATCHED_BEATS * heartbeat.SECONDS)
    else:
        lives = _lives_on_its_host(driver, hosts)
    if lives is None:
        raise Error(
            f"only {driver.host} can tell whether the old one is dead, and ssh does not reach it. "
            "Run this command there, or again once it answers."
        )
    if lives:
        raise Error(f"the old one (pid {driver.pid} on {driver.host}) is still there, out of this command's sight.")


def is_orphan(status: Status) -> bool:
    """Whether its tasks are known to run with nobody watching, and nobody has asked it to stop."""
    run, history = status.run, status.history
    if not (status.is_live and history.active and history.driver) or history.slurm_job or history.driver.is_alive:
        return False
    return status.state != State.UNREACHABLE and not (
        heartbeat.driver_is_alive(run, history) or requests.is_asked_to_stop(run.stop_request)
    )


def _secrets(run: RunDir, history: History) -> Secrets:

    last, findings = history.last(events.DriverStarted), Findings()
    if last and any(name.startswith(hiding.PREFIX) for name in last.secret_names or ()):
        os.environ.update(run_environment.typed_secrets(run, history))
    secrets = load_secrets(run.plan, findings)
    findings.refuse()
    needed = last.secret_names if last and last.secret_names is not None else run.plan.config.pass_env
    if missing := [name for name in needed if name not in secrets]:
        raise Error(f"it started with {', '.join(missing)}. Set that here too, and run this command again.")
    return secrets


def _adopt(run: RunDir) -> None:

    if not (scheduler := scheduler_for(run.plan)).tasks_outlive_driver:
        return
    if run.plan_file.stat().st_uid != os.getuid():
        raise Error("it is another user's, and only its owner can give it one.")
    lock = Lock(run.closing_lock)  # so that nobody else adopts it, or records its end, meanwhile
    lock.wait()
    try:
        status = Observer().status(run)
        history = status.history
        if not is_orphan(status):
            return
        assert history.driver
        _check_it_is_dead(run, history.driver, scheduler.known_hosts.names)
        secrets = _secrets(run, history)
        run_environment.restore(run, history)
        lock.renew()
        # Here, since in the driver an error in this would end the run.
        scheduler.known_hosts.get_images(history.images, lambda _: None)
        lock.renew()
        holder = lock.holder()
        if not (holder and holder.is_local and holder.pid == os.getpid()) or read_history(run).driver != history.driver:
            return  # a pull took so long that another host has broken the lock
        write_scripts(run)  # an earlier release may have written them
        detach(partial(drive, run, scheduler, secrets, adopted=True), run.driver_log, [])
        scheduler.gpus.hand_over()
        if read_history(run).driver == history.driver:
            raise Error(f"the new one did not start. See {run.driver_log}.")
    finally:
        lock.release()


def adopt(run: RunDir) -> str:
    """Give the run a new driver, and return why that could not be done, if so.

    In a new Python, since the driver is a fork and a command that is watching has threads and may be weeks old.
    """
    argv = [sys.executable, "-m", __name__, str(run.path)]
    done = subprocess.run(
        argv, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, errors="replace", start_new_session=True
    )
    return f"{run.label} has no driver, and cannot be given one: {done.stderr.strip()}" if done.returncode else ""


if __name__ == "__main__":
    try:
        _adopt(RunDir(sys.argv[1]))
    except (Error, OSError) as error:
        sys.exit(str(error))
