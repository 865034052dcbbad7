"""Lets a trial of a TPE search choose its values, when its turn has come and the most is known of the others."""

import subprocess
import tempfile

from containerrun.driver.signals import Signals
from containerrun.record import event_log, events, release
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir

_ASK = "containerrun.operations.sweep.ask"


def choose_values(run: RunDir, signals: Signals) -> bool:
    """Have the trial's plan rewritten, and read it again. Returns False if the trial is not to start.

    One that has queued for this machine's or its hosts' cards has chosen before it took them. For any other it is
    done in another process, so that the driver does not hold Optuna and the planner for the whole run.
    """
    if (history := read_history(run)).called_off and history.is_undecided:
        return False
    if not (history.trial and history.is_undecided):
        return True
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        process = subprocess.Popen([*release.module_argv(run, _ASK), str(run.path)], stdout=said, stderr=said, cwd="/")
        while process.poll() is None:
            if signals.should_stop:
                process.kill()
                process.wait()
                return False
            signals.sleep(0.02)
        said.seek(0)
        why = said.read().strip().rpartition("\n")[2]
    run.plan = RunDir(run.path).plan
    if (history := read_history(run)).called_off:
        return False
    if history.is_undecided and (trial := history.trial):
        event_log.append(run, events.Warned(f"{run.plan.identity} has random values in place of TPE's: {why}"))
        event_log.append(run, events.Trial(trial.sweep, trial.overrides, trial.batch, trial.stop_losers))
    return True
