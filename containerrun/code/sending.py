"""Sends a run's snapshot to the hosts that do not share its directory."""

import os
import tarfile
from collections.abc import Callable, Sequence
from shlex import join, quote
from typing import Protocol

from containerrun import limits
from containerrun.code.listing import is_code
from containerrun.code.model import Code
from containerrun.plan.bind import Binding
from containerrun.plan.model import digest
from containerrun.plan.paths import is_within, shared_paths
from containerrun.record.layout import PRIVATE, RunDir

_ARCHIVE, _NAMES, _OTHERS, _VERSION = (f"{PRIVATE}/code.{suffix}" for suffix in ("tar", "names", "others", "version"))
_PATIENCE_SECONDS = 600
# A link to what a host lacks, such as the laptop's out/, would keep the run from making a folder of that name.
_LINKING = f"""to_workspace() {{
    if [ -e "$2" ] || [ -L "$2" ]; then [ -e "$1" ] || [ -L "$1" ] || ln -s "$2" "$1"
    elif [ -L "$1" ] && [ "$(readlink "$1")" = "$2" ]; then rm "$1"; fi
}}
is_small() {{ [ "$(find "$1/" 2>/dev/null | head -n {limits.FOLDER_ENTRIES} | wc -l)" -lt {limits.FOLDER_ENTRIES} ]; }}
add_hosts_own() {{
    for theirs in "$2"/./*; do
        ours=$1/${{theirs##*/}}
        if [ -e "$ours" ] || [ -L "$ours" ] || [ ! -e "$theirs" ]; then continue; fi
        case $theirs in *.py | *.pyc | *.o | */__pycache__ | */log_*_runs) continue ;; esac
        case $left_out in *"/$3${{theirs##*/}}/"*) continue ;; esac
        if [ -d "$theirs" ] && is_small "$theirs"; then
            mkdir "$ours" && (add_hosts_own "$ours" "$2/${{theirs##*/}}" "$3${{theirs##*/}}/")
        else ln -s "$theirs" "$ours"; fi
    done
}}"""


class Host(Protocol):
    def sh(self, script: str, timeout: float = ...) -> str: ...


def send_code(run: RunDir, hosts: Sequence[Host], push: Callable[[list[str]], None]) -> None:
    """Bring the hosts' copies of the snapshot up to date. `push` copies files of the run directory to them all."""
    _send_files(run, hosts, push)
    script = "\n".join([_LINKING, *_linking_lines(run), "true"])
    for host in hosts:
        host.sh(script, _PATIENCE_SECONDS)


def _linking_lines(run: RunDir) -> list[str]:
    """Return shell lines that link to the same paths on a host, and to data that only its workspace has."""
    plan, code, workspace = run.plan, Code.read(run), run.plan.config.workspace
    links = {name: f"{workspace}/./{name}" for name in code.large} | code.links
    views = (Binding(plan, stage, run.facts(1, stage.name)).view for stage in plan.stages)
    folders = [mount.target for view in views for mount in view.mounts if is_within(mount.target, workspace)]
    folders += [os.path.join(workspace, name) for name in shared_paths(plan.config)]
    lines = [join(["mkdir", "-p", path]) + " 2>/dev/null" for path in dict.fromkeys(folders) if os.path.isdir(path)]
    lines += [
        join(["to_workspace", f"{run.code}/{name}", target]) for name, target in links.items() if target[0] == "/"
    ]
    if plan.rules.keeps_to_its_code:
        left_out = [os.path.relpath(plan.config.run_root, workspace)]
        left_out += [*map(os.path.normpath, plan.config.build.outputs), "build"] if plan.config.build else []
        lines.append("left_out=" + quote("".join(f"/{name}/ " for name in left_out)))
        for name in code.folders:
            lines.append(
                join(["add_hosts_own", str(run.code / name), os.path.join(workspace, name or "."), name and f"{name}/"])
            )
    return lines


def _frozen_paths(run: RunDir, code: Code) -> dict[str, str]:
    """Map each path in the run directory to its name in the workspace. A folder comes before what is in it."""
    untracked = set(code.untracked)
    # Large data stays where it is, unless git tracks it. A clone of it is no more worth sending than a link.
    large = [name for name, found in code.large.items() if found and (run.code / name).is_file()]
    large = [name for name in large if name not in untracked or code.large[name][0] <= limits.COPIED_BYTES]
    names = [*code.folders, *code.files, *(name for name, to in code.links.items() if to[0] != "/"), *large]
    for top in code.checkouts:
        names += [
            os.path.join(top, str(path.relative_to(run.code / top))) for path in (run.code / top).glob(".git/**/*")
        ]
    start = os.readlink(run.code) if code.place else run.code.name
    return {os.path.normpath(f"{start}/{name}"): name for name in names}


def _send_files(run: RunDir, hosts: Sequence[Host], push: Callable[[list[str]], None]) -> None:
    """Send the frozen files to each host that lacks them. What it has written beside them stays."""
    version, enter = digest(run.code_manifest.read_bytes()), f"cd {quote(str(run.path))} || exit"
    if all(host.sh(f"{enter}; cat {_VERSION} 2>/dev/null; true").strip() == version for host in hosts):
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
    code = Code.read(run)
    paths = _frozen_paths(run, code)
    # The run may write over a file that is no code, such as metrics.csv. New code must then leave it alone.
    others = {path for path, name in paths.items() if (name in code.files or name in code.large) and not is_code(name)}
    try:
        for file, names in ((_NAMES, [path for path in paths if path not in others]), (_OTHERS, sorted(others))):
            (run.path / file).write_text("\0".join(names), errors="surrogateescape")
        with tarfile.open(run.path / _ARCHIVE, "w") as archive:
            if code.place:
                archive.add(run.code, run.code.name, recursive=False)
            for path, name in paths.items():
                archive.dereference = name in code.large
                if os.path.lexists(run.path / path):
                    archive.add(run.path / path, path, recursive=False)
        push([_ARCHIVE, _NAMES, _OTHERS])
    finally:
        (run.path / _ARCHIVE).unlink(missing_ok=True)
    for host in hosts:  # in turn, since hosts may share a directory with each other
        host.sh(unpack, _PATIENCE_SECONDS)


def place_build(run: RunDir, hosts: Sequence[Host]) -> None:
    """Put the build's outputs in the working directory of each such host, as if it had built them."""
    built = quote(str(run.build))
    for host in hosts:
        host.sh(f"[ ! -d {built} ] || cp -Rfp {built}/. {quote(str(run.code))}/", _PATIENCE_SECONDS)
