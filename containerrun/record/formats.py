"""Which format a run is stored as: 1 for as long as a release that knows only that would read it rightly, and else 2.

Such a release passes over keys and events that it does not know, but refuses a higher number.
"""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from containerrun.config import schema
from containerrun.plan.model import Plan
from containerrun.record import events
from containerrun.record.layout import RunDir, write_whole

KEYS_OF_FORMAT_2: dict[type[Struct], tuple[str, ...]] = {
    schema.Work: ("gpu_id_format", "trainer", "skip_checks", "stacks", "checkpoint_requires"),
    schema.Run: ("snapshot", "allow_busy_gpus", "gpu_health", "spare_hosts", "if_changed", "notify", "sweep"),
    schema.Data: ("only_new",),
    schema.Docker: ("build_context", "build_args", "use_entrypoint"),
}
_RUNTIMES_OF_FORMAT_1 = ("docker", "host", "apptainer")
# Without them a run that waits looks lost, and a stage that is to run again looks finished.
_EVENTS_OF_FORMAT_2 = (events.Queued, events.StagesReset)


def _sets_a_later_key(table: Struct) -> bool:
    later = [name for kind, names in KEYS_OF_FORMAT_2.items() if isinstance(table, kind) for name in names]
    unset = type(table)()
    return any(getattr(table, name) != getattr(unset, name) for name in later)


def lowest_format(plan: Plan) -> int:
    config = plan.config
    tables = filter(None, [config, config.data, config.docker, *plan.stages])
    has_later_value = any(
        work.stall_timeout == "auto" or work.runtime not in _RUNTIMES_OF_FORMAT_1 for work in (config, *plan.stages)
    )
    return 2 if has_later_value or any(map(_sets_a_later_key, tables)) else 1


def write_plan(run: RunDir, plan: Plan) -> None:
    plan = replace(plan, format=max(plan.format, lowest_format(plan)))
    write_whole(run.plan_file, msgspec.json.format(msgspec.json.encode(plan, enc_hook=str)) + b"\n")
    del run.plan  # from here on, the plan is the one that any reader gets


def make_fit_for(run: RunDir, event: events.Event) -> None:
    """Call it before the event is stored."""
    if isinstance(event, _EVENTS_OF_FORMAT_2) and run.plan.format < 2:
        write_plan(run, replace(RunDir(run.path).plan, format=2))
