"""Finds out whether an image's entry point runs the command that it is given, by a trial that can do no harm.

The trial is made once for each image, and an entry point that fails it is skipped. Setting `docker.use_entrypoint`, to
either value, does away with the trial, as one that needs the network or a GPU requires.
"""

import json
import os
from shlex import join
from typing import Any

from containerrun.errors import Refusal
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.nodes.runtimes.docker.containers import ContainerEngine
from containerrun.nodes.runtimes.docker.interactive import idle_container, output_of
from containerrun.plan.model import digest
from containerrun.record.index import state_folder
from containerrun.record.layout import text_of, write_whole

_KEPT = ("image", "user", "group_add", "working_dir", "init", "auto_remove", "healthcheck", "userns_mode", "platform")
_RUNS_IT, _NEVER_ENDS, _ENDS = "runs it", "never ends", "ends"
# Plain words, as the supervisor's are, so that `exec $@` and `eval` pass. Only printf itself would join them.
_COMMAND, _ANSWER = ["printf", "%s%s", "containerrun-", "was-run"], "containerrun-was-run"
# It has 30 seconds, unless it becomes a program that no longer has the command.
_TRY = """
"$@" </dev/null & tries=300 misses=0
while [ $((tries -= 1)) -gt 0 ] && [ "$misses" -lt 3 ]; do
    if grep -qsF was-run "/proc/$!/cmdline"; then misses=0; sleep 0.1; else misses=$((misses + 1)); sleep 0.02; fi
done
[ -z "$(tr -d '\\0' <"/proc/$!/cmdline")" ] || echo containerrun-still-running
"""


def _try(engine: ContainerEngine, request: dict[str, Any], entrypoint: list[str]) -> str:
    name = f"containerrun-entrypoint-{os.urandom(8).hex()}"
    with passed_over(Refusal), idle_container(engine, name, request):
        said = output_of(engine, name, ["sh", "-c", _TRY, "sh", *entrypoint, *_COMMAND]).decode(errors="replace")
        return _NEVER_ENDS if "containerrun-still-running" in said else _RUNS_IT if _ANSWER in said else _ENDS
    return _ENDS


def runs_its_command(engine: ContainerEngine, machine: Machine, real: dict[str, Any], entrypoint: list[str]) -> bool:
    """Try the entry point with no network, GPU, secret or writable mount. `real` is the run's own request."""
    request = {key: value for key, value in real.items() if key in _KEPT} | {"entrypoint": [""], "network_mode": "none"}
    own = {name: value for name, value in real["environment"].items() if not name.startswith("CONTAINERRUN_")}
    request["environment"] = own | {"NVIDIA_VISIBLE_DEVICES": "void"}
    record = state_folder() / "entrypoints" / digest(json.dumps([real["image"], real["user"]]))
    if verdict := text_of(record):
        return verdict == _RUNS_IT
    sources = join(mount["Source"] for mount in real["mounts"])
    folders = machine.sh(f'for path in {sources}; do [ ! -d "$path" ] || printf "%s\\n" "$path"; done').split("\n")
    mounts = [mount | {"ReadOnly": True} for mount in real["mounts"] if mount["Source"] in folders]
    verdict = _try(engine, request | {"mounts": mounts}, entrypoint)
    if verdict == _ENDS:  # one that must write in a mount is given empty folders
        empty = {mount["Target"]: "mode=1777,size=256m" for mount in real["mounts"]}
        verdict = _try(engine, request | {"tmpfs": empty}, entrypoint)
    if verdict != _ENDS:  # what it lacked may be there next time, and asking again is quick
        with passed_over(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            write_whole(record, verdict)
    return verdict == _RUNS_IT
