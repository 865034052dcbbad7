"""Starts a run that is made from an earlier one, for `rerun` and `continue`."""

from containerrun.cli.messages import Messages
from containerrun.operations.start.up import Options, Start
from containerrun.plan.model import Request
from containerrun.record.layout import RunDir


def start_again(request: Request, messages: Messages, *, queue: bool, allow_busy_gpus: bool) -> RunDir:
    options = Options(allow_busy_gpus=allow_busy_gpus, queue=queue)
    try:
        return Start(request, options, messages.progress, messages.warn).start()
    finally:
        messages.clear()
