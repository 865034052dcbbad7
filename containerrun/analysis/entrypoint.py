"""The hint for a program or library that is missing because the image's entry point did not run."""

import re

from msgspec.structs import replace

from containerrun.config.schema import Stage
from containerrun.record.history import History
from containerrun.record.states import Failure

_CANNOT_RUN = (126, 127)
_CAUSES = ("not-found", "not-executable", "old-driver", "ptx-toolchain")
_MISSING = re.compile(r"ModuleNotFoundError|ImportError|No module named|cannot open shared object")


def with_entrypoint_hint(failure: Failure, error: str, stage: Stage, history: History) -> Failure:
    """`error` is what the rank printed as it failed."""
    image = history.images.get(stage.image_name)
    is_missing = failure.exit_code in _CANNOT_RUN or failure.cause in _CAUSES or _MISSING.search(error)
    if not (image and image.skipped_entrypoint and is_missing):
        return failure
    hint = (
        f"The image's entry point ({image.skipped_entrypoint[:200]}) was skipped. "
        "If it sets up the environment, set docker.use_entrypoint = true."
    )
    return replace(failure, hint=f"{failure.hint or ''} {hint}".strip())
