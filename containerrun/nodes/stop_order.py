"""Says which of a run's tasks a stop from outside may reach now."""

from containerrun.nodes.task import Task, active_tasks
from containerrun.record import requests
from containerrun.record.history import History
from containerrun.record.journal import read_journal
from containerrun.record.layout import RunDir


def tasks_to_stop(run: RunDir, history: History, *, at_once: bool) -> list[Task]:
    """Leave out the services while another stage runs, since a trainer may need them to finish a step and save."""
    tasks = active_tasks(run, history)
    clients = [task for task in tasks if not run.plan.stage(task.stage).service]
    if at_once or len(clients) == len(tasks) or requests.is_asked_to_hurry(run.stop_request):
        return tasks
    journals = (read_journal(task.folder) for task in clients)
    return clients if any(journal.started and not journal.done for journal in journals) else tasks
