"""Sets up the scripts that tell when a service is ready, end one that nobody needs, and notice one that has died."""

import math
from shlex import quote

from containerrun.config.words import shell_words
from containerrun.nodes.activity_watch import Limits
from containerrun.nodes.scripts import script_text
from containerrun.plan.bind import BASH, Binding
from containerrun.record.layout import RunDir, TaskFolder

_SCRIPTS = {name: script_text(name) for name in ("service.sh", "await_services.sh")}


def service_files(run: RunDir, binding: Binding, task: TaskFolder) -> tuple[dict[str, str], str]:
    """Return the task's files, and the text that job.sh needs for them."""
    stage, scripts = binding.stage, {}
    if stage.service:
        probe = shell_words(binding.with_prelude([*BASH, stage.ready, "ready"]) if stage.ready.strip() else ["true"])
        scripts["service.sh"] = f"cr_probe() {{ (cr_exec {probe}); }}; cr_is_service=1"
    if others := [other.name for other in run.plan.stages if other.service and other.name != stage.name]:
        scripts["await_services.sh"] = f"cr_services={quote(' '.join(others))}"
    if not scripts:
        return {}, ""
    lines = [
        f"cr_heartbeat={quote(binding.view.inside(str(run.heartbeat)))}",
        f"cr_patience={math.ceil(Limits.of(stage).minute / 2) + 2}",
        *(f'{settings}\n. "$cr_job/{name}"' for name, settings in scripts.items()),
    ]
    return {str(task.path / name): _SCRIPTS[name] for name in scripts}, "\n".join([*lines, ""])
