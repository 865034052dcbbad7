"""Sending a run's snapshot to the hosts that do not share its directory."""

import tarfile
from shlex import join, quote

from containerrun.backends.base import Executor
from containerrun.plan.model import digest
from containerrun.plan.source import is_code
from containerrun.record import snapshot
from containerrun.record.layout import PRIVATE, RunDir

_ARCHIVE, _NAMES, _OTHERS, _VERSION = (f"{PRIVATE}/code.{suffix}" for suffix in ("tar", "names", "others", "version"))
_PATIENCE_SECONDS = 600


def send_code(run: RunDir, executor: Executor) -> None:
    _send_files(run, executor)
    # A link to what a host lacks, such as the laptop's out/, would keep the run from making a folder of that name.
    script = """to_workspace() {
        if [ -e "$2" ] || [ -L "$2" ]; then [ -e "$1" ] || [ -L "$1" ] || ln -s "$2" "$1"
        elif [ -L "$1" ] && [ "$(readlink "$1")" = "$2" ]; then rm "$1"; fi
    }"""
    links = snapshot.read_manifest(run).links
    lines = [join(["to_workspace", f"{run.code}/{name}", target]) for name, target in links.items() if target[0] == "/"]
    for node in executor.needs_sync() if lines else ():
        executor.machine(node).sh("\n".join([script, *lines]), _PATIENCE_SECONDS)


def _send_files(run: RunDir, executor: Executor) -> None:
    """Only the frozen files travel, and only to a host that lacks them: what it has written beside them stays."""
    version, enter = digest(run.code_manifest.read_bytes()), f"cd {quote(str(run.path))} || exit"
    machines = [executor.machine(node) for node in executor.needs_sync()]
    if all(machine.sh(f"{enter}; cat {_VERSION} 2>/dev/null; true").strip() == version for machine in machines):
        return
    # A container mounts the workspace, where the links lead, so a host without one gets an empty one.
    unpack = f"""mkdir -p {quote(run.plan.config.workspace)} 2>/dev/null; {enter}
        if [ "$(cat {_VERSION} 2>/dev/null)" != {version} ]; then
            [ ! -f {_NAMES}.old ] || xargs -0 rm -f -- <{_NAMES}.old 2>/dev/null
            [ ! -f {_OTHERS}.old ] ||
                xargs -0 sh -c 'for f; do [ "$f" -nt {_VERSION} ] || rm -f -- "$f"; done' sh <{_OTHERS}.old
            tar --skip-old-files -xpof {_ARCHIVE} && cp {_NAMES} {_NAMES}.old && cp {_OTHERS} {_OTHERS}.old || exit
            echo {version} >{_VERSION} || exit
        fi
        rm -f {_ARCHIVE}"""
    paths = snapshot.frozen_paths(run)
    # The run may write over a file that is no code, such as metrics.csv. New code must then leave it alone.
    others = {f"{run.code.name}/{name}" for name in snapshot.read_manifest(run).untracked if not is_code(name)}
    try:
        for file, names in ((_NAMES, [path for path in paths if path not in others]), (_OTHERS, sorted(others))):
            (run.path / file).write_text("\0".join(names), errors="surrogateescape")
        with tarfile.open(run.path / _ARCHIVE, "w") as archive:
            for path in paths:
                if (run.path / path).is_symlink() or (run.path / path).exists():
                    archive.add(run.path / path, path, recursive=False)
        executor.push([_ARCHIVE, _NAMES, _OTHERS])
    finally:
        (run.path / _ARCHIVE).unlink(missing_ok=True)
    for machine in machines:  # in turn, since hosts may share a directory with each other
        machine.sh(unpack, _PATIENCE_SECONDS)


def place_build(run: RunDir, executor: Executor) -> None:
    """Put the build's outputs in the working directory of each such host, as if it had built them."""
    built = quote(str(run.build))
    for node in executor.needs_sync():
        executor.machine(node).sh(f"[ ! -d {built} ] || cp -Rfp {built}/. {quote(str(run.code))}", _PATIENCE_SECONDS)
