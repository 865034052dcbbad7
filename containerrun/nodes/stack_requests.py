"""Asks a task's supervisor for its ranks' stacks. Requests and answers are files, which scripts/stacks.sh serves."""

import secrets
import time
from pathlib import Path
from shlex import quote

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.nodes.scripts import script_text
from containerrun.record.layout import RunDir, TaskFolder, size_of

COLLECTIVE_TIMEOUT = (
    "Timed out waiting [0-9]+ ?ms for (send|recv) operation|Watchdog caught collective operation timeout"
    "|failed to pass monitoredBarrier|Operation timed out after [0-9]+ ms"
    "|Aborting process on rank [0-9]+ due to timeout"
)
"""As gloo and torch's two NCCL backends tell of it. Both Python and `grep -E` read this."""
_LOST_PEER = f"{COLLECTIVE_TIMEOUT}|connection (reset|closed) by (remote )?peer|remote process exited"
_SCRIPT = script_text("stacks.sh")
_PATIENCE_SECONDS = 20


def stacks_folder(task: TaskFolder) -> Path:
    return task.path / "stacks"


def stack_files(task: TaskFolder, *, looks_before_stopping: bool) -> dict[str, str]:
    """Return the files that a task needs in order to answer."""
    files = {"stacks.sh": _SCRIPT, "wanted": ""}
    if looks_before_stopping:
        run, stage = RunDir(task.path.parents[3]), task.path.parent.name
        sizes = {rank: size_of(run.rank_log(stage, rank)) for rank in run.plan.ranks_of(run.plan.stage(stage))}
        files["offsets"] = "".join(f"{rank} {size}\n" for rank, size in sizes.items())
        files["lost-peer"] = _LOST_PEER + "\n"
    return {str(stacks_folder(task) / name): text for name, text in files.items()}


def _whole(answer: str) -> str | None:
    return answer if ("\n" + answer).endswith("\nend\n") else None


def ask(machine: Machine, task: TaskFolder, *, final: bool) -> str | None:
    """Ask for the stacks. None if the node does not answer. `final`: the ranks are to be stopped. Raises Error."""
    folder, name = stacks_folder(task), ("final-" if final else "") + secrets.token_hex(6)
    file, deadline = quote(str(folder / f"{name}.answer")), time.monotonic() + _PATIENCE_SECONDS
    # An NFS client that has looked for a file in vain may not see it for a minute, so it is made here.
    machine.sh(f"true >{file} && echo {name} >>{quote(str(folder / 'wanted'))}")
    try:
        while time.monotonic() < deadline:
            time.sleep(0.2)
            text = machine.sh(f"grep -qsx done {quote(str(task.journal))} && echo over; cat {file}")
            if (answer := _whole(text)) or text.startswith("over\n"):
                return answer
        return None
    finally:
        with passed_over(Error):
            machine.sh(f"rm -f {file}")


def last_answer(machine: Machine, task: TaskFolder) -> str | None:
    """Read the stacks that the supervisor took before it stopped ranks of which one had lost a peer. Raises Error."""
    return _whole(machine.sh(f"cat {quote(str(stacks_folder(task) / 'last.answer'))} 2>/dev/null; true"))
