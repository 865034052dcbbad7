"""Sets up scripts/service.sh, which tells when a service is ready and ends one that nobody needs."""

import math
from shlex import quote

from containerrun.config.words import shell_words
from containerrun.nodes.activity_watch import Limits
from containerrun.nodes.scripts import script_text
from containerrun.plan.bind import BASH, Binding
from containerrun.record.layout import RunDir, TaskFolder

_SCRIPT = script_text("service.sh")


def service_files(run: RunDir, binding: Binding, task: TaskFolder) -> tuple[dict[str, str], str]:
    """Return the task's files, and the text that job.sh needs for them."""
    if not (stage := binding.stage).service:
        return {}, ""
    probe = shell_words(binding.with_prelude([*BASH, stage.ready, "ready"]) if stage.ready.strip() else ["true"])
    lines = [
        f"cr_heartbeat={quote(binding.view.inside(str(run.heartbeat)))}",
        f"cr_patience={math.ceil(Limits.of(stage).minute / 2) + 2}",
        f"cr_probe() {{ (cr_exec {probe}); }}",
        '. "$cr_job/service.sh"',
    ]
    return {str(task.path / "service.sh"): _SCRIPT}, "\n".join([*lines, ""])
