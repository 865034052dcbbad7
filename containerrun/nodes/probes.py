"""Examines one machine for `doctor`. Each probe returns what it found, or raises an Error that has the fix."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from containerrun.errors import Error, Refusal
from containerrun.gpu import nvml
from containerrun.gpu.cards import BadGpus, Gpu
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.machines.base import Machine
from containerrun.plan import suggested
from containerrun.plan.model import Plan
from containerrun.record import links
from containerrun.text import size

_ENOUGH_TO_RECORD = 1 << 18


def free_bytes(machine: Machine, path: str) -> int | None:
    """Measure the free space in the folder, or in its nearest parent that exists. None if we may not write there."""
    nearest = f'd={quote(path)}; until [ -e "$d" ] || [ -L "$d" ]; do d=$(dirname "$d"); done'
    found = machine.sh(f'{nearest}; if [ -d "$d" ] && [ -w "$d" ] && [ -x "$d" ]; then stat -f -c "%a %S" "$d"; fi')
    return int(found.split()[0]) * int(found.split()[1]) if found else None


def check_run_root(machine: Machine, plan: Plan, least: int = _ENOUGH_TO_RECORD) -> int:
    """Return the free bytes. Raises Error if they are fewer than `min_free_disk` or, without that key, `least`."""
    root, wanted = plan.config.run_root, plan.config.min_free_disk
    if (free := free_bytes(machine, root)) is None:
        raise Error(f"run_root: cannot write in {root}. Choose another run_root, or mend its permissions.")
    if not machine.host:
        links.check_replaceable(Path(root), plan.identity)
    if free < max(wanted or least, _ENOUGH_TO_RECORD):
        what = f"min_free_disk: it is {size(wanted)}, but" if wanted else "run_root: no space:"
        prune = suggested.command(plan.file, "prune", "--checkpoints")
        raise Error(f"{what} only {size(free)} is free for {root}. Make room: try `{prune}`.")
    return free


def check_tmp(machine: Machine, *, takes_gpus: bool) -> None:
    """Refuse a full /tmp. It holds the claims on GPUs and their queue, and without TMPDIR the ranks' own files."""
    if not takes_gpus and (machine.sh('echo "${TMPDIR-}"').strip() if machine.host else os.environ.get("TMPDIR")):
        return
    if machine.host:
        blocks, free_blocks, files, free_files = map(int, machine.sh("stat -f -c '%b %a %c %d' /tmp").split()[-4:])
    else:
        found = os.statvfs("/tmp")
        blocks, free_blocks, files, free_files = found.f_blocks, found.f_bavail, found.f_files, found.f_ffree
    # A file system with no fixed size counts none at all.
    if (blocks and not free_blocks) or (files and not free_files):
        fix = "Make room there" + (", since GPUs are claimed in it" if takes_gpus else ", or export TMPDIR=FOLDER")
        raise Error(f"/tmp is full. {fix}.")


OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
LITTLE_DISK = 1 << 30


class Finding(NamedTuple):
    verdict: str
    topic: str
    text: str
    needed_by: list[str]
    said: str = ""
    """Another program's own words, for which there may be a better hint."""


def ask(topic: str, question: Callable[[], str], plans: list[Plan], *, always: bool = False) -> Finding:
    """Run one probe. A fault is a problem only where one of the plans needs what is at fault, or `always`."""
    names = [plan.name for plan in plans]
    try:
        return Finding(OK, topic, question(), names)
    except (Error, OSError) as error:
        text = str(error).removeprefix("gpus: ").removeprefix("slurm: ")
        return Finding(
            PROBLEM if plans or always else NOTE, topic, text, names, error.said if isinstance(error, Refusal) else ""
        )


def driver(machine: Machine) -> str:
    if not (found := gpu_health.read_cards(machine)):
        raise Error("the NVIDIA driver is loaded, but finds no GPU. See `nvidia-smi` and `dmesg`.")
    names = [card.gpu.name if card.gpu.uuid else "no answer" for card in found]
    cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return cards if machine.host else "{}; driver {}, for CUDA up to {}".format(cards, *nvml.driver_versions())


def card_health(machine: Machine, plans: list[Plan]) -> Iterator[Finding]:
    """Report each card's health. An unusable one is a problem for the runs that would not start without it."""
    stuck: dict[Gpu, list[str]] = {}
    for plan in plans:
        with passed_over(Error):
            try:
                gpu_health.candidates(machine, plan.config, plan.config.gpus, lambda _: None)
            except BadGpus as error:
                stuck |= {gpu: [*stuck.get(gpu, []), plan.name] for gpu in error.bad}
    with passed_over(Error):
        for card in gpu_health.read_cards(machine):
            fix = f" Once it is mended, run `containerrun gpus --clear {card.gpu.number}` there." * bool(card.xid)
            fix = fix or " Have it reset or replaced." * bool(card.fault)
            if reason := card.why_unusable() or card.warning:
                names = stuck.get(card.gpu, [])
                yield Finding(PROBLEM if names else NOTE, card.name, f"{reason}.{fix}", names)


def folder(machine: Machine, path: str) -> str:
    if not machine.sh(f"[ ! -d {quote(path)} ] || echo yes"):
        raise Error(f"{path} does not exist. Put the code there, or change `workspace`.")
    return path


def disk(machine: Machine, path: str, least: int = LITTLE_DISK) -> str:
    if (free := free_bytes(machine, path)) is None:
        raise Error(f"cannot write in {path}. Mend its permissions, or use another folder.")
    if free < least:
        raise Error(f"only {size(free)} is free for {path}. Make room.")
    return f"{size(free)} free for {path}"


def run_root(machine: Machine, plan: Plan) -> str:
    return f"{size(check_run_root(machine, plan, LITTLE_DISK))} free for {plan.config.run_root}"


def cron(machine: Machine) -> str:
    if not machine.has_program("crontab"):
        raise Error("there is no crontab command. Install cron (`sudo apt install cron`).")
    said = machine.sh("LC_ALL=C crontab -l 2>&1 >/dev/null || true").strip()
    if said and "no crontab for" not in said:
        raise Error(f"`crontab -l` says: {' '.join(said.split()).rstrip('.')}. Ask to be added to /etc/cron.allow.")
    names = machine.sh("cat /proc/[0-9]*/comm 2>/dev/null; true")
    # With hidepid, root's processes cannot be seen.
    if os.path.exists("/proc/1/comm") and not re.search(r"(?m)^f?crond?$", names):
        raise Error("cron is not running. Start it (`sudo systemctl enable --now cron`).")
    return "your crontab can be read, and cron is running" if os.path.exists("/proc/1/comm") else "crontab works"
