"""Which Python a stage runs on the host, and which packages that has."""

import re
from shlex import quote

from containerrun.config.placeholders import Late
from containerrun.nodes.machines.base import Machine
from containerrun.plan.bind import Binding
from containerrun.plan.model import launcher_of

_PYTHON = re.compile(r"""(?:^|[\s;&|(])((?:[\w.~/+-]*/)?python[\d.]*)(?=\s|$)""")
_STARTS_PYTHON = re.compile(r"\b(torchrun|accelerate|deepspeed)\b|\.py\b")
# Of a prelude, only what chooses the environment is run again: the rest may copy data or start a server.
_CHOOSES_ENVIRONMENT = re.compile(
    r"(?m)^\s*(?:source|\.|eval|export|module|ml|(?:conda|mamba|micromamba) activate|\w*PATH=\S*)(?:[ \t].*)?$"
)
_MARK = "# python "
# By the folders' names, which takes a tenth of the time of importlib.metadata.
_PROBE = f"""
import os, platform, sys
found = {{}}
for folder in filter(os.path.isdir, sys.path):
    for entry in sorted(os.listdir(folder)):
        if entry.endswith((".dist-info", ".egg-info")) and "-" in os.path.splitext(entry)[0]:
            name, version = os.path.splitext(entry)[0].split("-")[:2]
            found.setdefault(name.lower().replace("_", "-"), version)
print("\\n{_MARK}" + platform.python_version() + " " + sys.executable)
for name in sorted(found):
    print(name + "==" + found[name])
"""


def probe_script(binding: Binding) -> str | None:
    """Shell lines that print the list. None for a stage in a container, whose image says, or one that is not Python."""
    stage, scope = binding.stage, binding.scope(rank=0, local_rank=0, node_rank=0)
    if stage.runtime_kind.is_container:
        return None
    words = [] if stage.shell else binding.words(scope, "command")
    text = stage.shell or " ".join(words)
    if words and re.fullmatch(r"python[\d.]*", words[0].rpartition("/")[2]):
        python = quote(words[0])
    elif named := _PYTHON.search(text):
        python = named[1]
    elif _STARTS_PYTHON.search(text) or launcher_of(stage).node_argv([], binding.topology(0)):
        python = '"$(command -v python || command -v python3)"'
    else:
        return None
    env = {name: value for name, value in binding.environment(scope, 0).items() if not isinstance(value, Late)}
    setup = [line for line in _CHOOSES_ENVIRONMENT.findall(f"{stage.prelude}\n{stage.shell}") if line[-1] != "\\"]
    lines = "\n".join([*setup, f"exec {python} -c {quote(_PROBE)}"])
    exports = " ".join(f"{name}={quote(value)}" for name, value in env.items())
    return f"cd {quote(binding.view.workspace)} && env {exports} bash -c {quote(lines)} </dev/null 2>/dev/null"


def list_packages(machine: Machine, script: str) -> str:
    """A first line that names the interpreter, then `name==version` lines. Raises Error if it cannot be asked."""
    _, mark, rest = machine.sh(script, 120).rpartition("\n" + _MARK)
    return _MARK + rest if mark else ""


def package_changes(before: str, after: str) -> list[str]:
    def versions(text: str) -> dict[str, str]:
        lines = text.replace(_MARK, "python==", 1).splitlines()
        return dict(line.partition("==")[::2] for line in lines)

    old, new = versions(before), versions(after)
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return [f"{name} {old.get(name, 'none')} -> {new.get(name, 'none')}" for name in changed]
