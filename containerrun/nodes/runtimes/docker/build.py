"""Builds a Dockerfile: with BuildKit through the docker command, or else with the engine's old builder.

An image is built again only when the Dockerfile, `build_args` or a file that it uses has changed. A secret's new value
alone builds none. `run_root` and the `env_file` are never sent. `--secret`, `--ssh` and `--target` have no keys.
"""

import json
import os
import re
import subprocess
import tarfile
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from shlex import join
from typing import IO, Any, NamedTuple

import docker
import docker.utils.build

from containerrun.code.hashes import hash_files
from containerrun.config.file import read_text
from containerrun.config.placeholders import as_text
from containerrun.errors import Error, Failed
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.machines.channel import start_ssh
from containerrun.nodes.runtimes.docker import images
from containerrun.nodes.runtimes.docker.credentials import logins_for, use_in_builds
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan, digest
from containerrun.plan.paths import host_path
from containerrun.secrets.references import revealed
from containerrun.text import printable

_PLATFORM_ARGUMENT = r"(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)"
_OLD_FLAGS = ("--from", "--chown")


class _Instruction(NamedTuple):
    name: str
    flags: list[str]
    rest: str
    documents: list[str]
    """The words that end its here-documents."""


def _instructions(text: str) -> Iterator[_Instruction]:
    lines = deque(re.sub(r"\\\s*\n", " ", re.sub(r"(?m)^[ \t]*#.*\n?", "", text)).split("\n"))
    while lines:
        if found := re.fullmatch(r"\s*([A-Za-z]+)\s+((?:--\S+\s+)*)(.+)", lines.popleft()):
            words = re.findall(r"""(?<!<)<<-?[ \t]*["']?([\w.-]+)""", found[3])
            ends = [word for word in words if word in map(str.strip, lines)]
            while ends and lines and lines.popleft().strip() != ends[-1]:
                pass
            yield _Instruction(found[1].upper(), found[2].split(), found[3], ends)


def _bound_sources(flags: list[str]) -> list[str]:
    mounts = (flag.removeprefix("--mount=").split(",") for flag in flags if flag.startswith("--mount="))
    tables = [dict(field.partition("=")[::2] for field in mount) for mount in mounts]
    bound = [table for table in tables if table.get("type", "bind") == "bind" and "from" not in table]
    return [table.get("source") or table.get("src") or "." for table in bound]


def used_sources(text: str) -> list[str] | None:
    """List what COPY, ADD and RUN's mounts take from the context. None if only a build could tell."""
    words = []
    for name, flags, rest, _ in _instructions(text):
        if name == "RUN":
            words += _bound_sources(flags)
        elif name in ("COPY", "ADD") and not any(flag.startswith("--from") for flag in flags):
            if re.search(r"[$\"'\\`]|^\[", rest):
                return None
            words += rest.split()[:-1]
    sources = [os.path.normpath(word.lstrip("/") or ".") for word in words]
    return None if any(source == "." or re.search("[$\"']", source) for source in sources) else sources


def base_images(text: str) -> list[str]:
    """List the base images that the Dockerfile names outright."""
    lines = [rest.split() for name, _, rest, _ in _instructions(text) if name == "FROM"]
    stages = {words[2].lower() for words in lines if len(words) > 2} | {"scratch"}
    return [words[0] for words in lines if words and words[0].lower() not in stages and "$" not in words[0]]


def needs_buildkit(text: str, arguments: Collection[str] = ()) -> list[str]:
    """Find what the old builder would refuse or, worse, pass over. `arguments` names the build's arguments."""
    found = []
    given = {*arguments, *re.findall(rf"\b({_PLATFORM_ARGUMENT})=[^\s$\"]", text)}
    for name, flags, rest, documents in _instructions(text):
        if name in ("RUN", "COPY", "ADD"):
            found += [f"{name} {flag.partition('=')[0]}" for flag in flags if not flag.startswith(_OLD_FLAGS)]
            found += [f"{name} <<{end}" for end in documents]
        elif name in ("ARG", "FROM"):
            used = re.findall(rf"\b{_PLATFORM_ARGUMENT}\b", " ".join([*flags, rest]))
            found += [argument for argument in used if argument not in given]
    return list(dict.fromkeys(found))


# Before version 23 the docker command has BuildKit in it. Since then it needs the buildx plugin.
_FIND_BUILDKIT = """(
[ "${DOCKER_BUILDKIT-}" != 0 ] || exit 0
IFS=:
for folder in $PATH; do
    [ -x "$folder/docker" ] || continue
    if "$folder/docker" buildx version 2>/dev/null | grep -q buildx; then echo "$folder/docker"; echo --load; break; fi
    if "$folder/docker" --version | grep -Eq '^Docker version (19|20)[.]'; then echo "$folder/docker"; break; fi
done
) </dev/null"""


def _ignore_patterns(dockerfile: str, folder: str) -> list[str]:
    files = [path for path in (Path(f"{dockerfile}.dockerignore"), Path(folder, ".dockerignore")) if path.exists()]
    lines = map(str.strip, read_text(files[0]).splitlines()) if files else []
    return [line for line in lines if line and not line.startswith("#")]


class Context:
    """Cuts a build's folder down to what the Dockerfile uses, since it may also hold terabytes of data."""

    def __init__(self, plan: Plan, dockerfile: str) -> None:
        config, self._path, self._docker_context = plan.config, dockerfile, plan.config.docker.context
        chosen = config.docker.build_context
        self._folder = host_path(config.workspace, chosen) if chosen else os.path.dirname(dockerfile)
        self._text = read_text(Path(dockerfile))
        self._arguments = {name: as_text(value) for name, value in config.docker.build_args.items()}
        self._needs = needs_buildkit(self._text, self._arguments)
        sources, patterns = used_sources(self._text), _ignore_patterns(dockerfile, self._folder)
        patterns += [os.path.relpath(path, self._folder) for path in (config.run_root, config.env_file) if path]
        narrowed = patterns if sources is None else ["*", *(f"!{source}" for source in sources)]
        ignored: Any = docker.utils.build.PatternMatcher(patterns).matches  # it takes text, whatever its stubs say
        files = docker.utils.build.exclude_paths(Path(self._folder), narrowed)
        self._files = sorted(path for path in files if path != "Dockerfile" and not ignored(path))
        # An image that needs BuildKit gets another tag than one that Docker's old builder may have got wrong.
        more = json.dumps(["buildkit", self._arguments], sort_keys=True) if self._needs or self._arguments else ""
        self.tag = f"containerrun-build:{digest(self._text + hash_files(self._folder, self._files) + more)}"

    def build(self, engine: Engine, machine: Machine, progress: Progress) -> None:
        command = [] if engine.is_podman else machine.sh(_FIND_BUILDKIT).splitlines()
        if self._needs and not (command or engine.is_podman):
            raise Error(
                f"dockerfile: {self._path} needs BuildKit for {', '.join(self._needs)}, and there is only Docker's old "
                "builder, which would get that wrong. Install the docker command with its buildx plugin, and do not "
                "set DOCKER_BUILDKIT=0. Or build the image elsewhere, and set `image`."
            )
        output: deque[str] = deque(maxlen=20)

        def show(text: str) -> None:
            if line := printable(text.strip()):
                output.append(line)
                progress(f"building the image: {line.splitlines()[-1]}")

        bases = base_images(self._text)
        for base in bases if command and machine.host else ():
            with passed_over(Error):  # with our logins, which the host's docker command lacks
                if not images.inspect(engine, base, base):
                    images.pull(engine, base, progress)
        with tempfile.TemporaryFile() as archive:
            self._pack(archive)
            if command:
                error = self._with_buildkit(self._argv(command, engine, machine), machine.host, archive, show)
            else:
                error = self._with_old_builder(engine, archive, show)
        if error:
            last = "".join(f"\n    {line}" for line in output)
            raise Failed(f"dockerfile: {self._path} did not build: {error}{logins_for(bases).trouble}{last}")

    def _pack(self, archive: Any) -> None:
        # The docker command takes its input for a Dockerfile unless it starts with a plain tar header.
        first, text = tarfile.TarInfo("Dockerfile"), self._text.encode()
        first.size = len(text)
        archive.write(first.tobuf(tarfile.USTAR_FORMAT) + text + b"\0" * (-len(text) % tarfile.BLOCKSIZE))
        docker.utils.create_archive(self._folder, self._files, fileobj=archive)

    def _argv(self, command: list[str], engine: Engine, machine: Machine) -> list[str]:
        program, *options = command
        with engine.errors("list networks"):
            # On an engine without its bridge, BuildKit fails at the first RUN.
            if not any(network["Name"] == "bridge" for network in engine.api.networks(names=["bridge"])):
                options.append("--network=host")
        options += [f"--build-arg={name}={value}" for name, value in revealed(self._arguments).items()]
        context = [f"--context={self._docker_context}"] if self._docker_context and not machine.host else []
        return [
            "env",
            "DOCKER_BUILDKIT=1",
            program,
            *context,
            "build",
            "--progress=plain",
            "-t",
            self.tag,
            *options,
            "-",
        ]

    @staticmethod
    def _with_buildkit(argv: list[str], host: str, archive: IO[bytes], show: Callable[[str], None]) -> str:
        os.lseek(archive.fileno(), 0, os.SEEK_SET)
        if host:
            builder = start_ssh(host, join(argv), archive.fileno(), subprocess.PIPE, subprocess.STDOUT)
        else:
            builder = subprocess.Popen(argv, stdin=archive, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        with builder:
            try:
                for line in builder.stdout or ():
                    show(line.decode(errors="replace"))
            except BaseException:
                builder.kill()
                raise
        return f"`docker build` exited with code {builder.returncode}." if builder.returncode else ""

    def _with_old_builder(self, engine: Engine, archive: IO[bytes], show: Callable[[str], None]) -> str:
        use_in_builds(engine.api, logins_for(base_images(self._text), and_all_others=True))
        with engine.errors(f"build {os.path.basename(self._path)}"):
            options: dict[str, Any] = {"tag": self.tag, "buildargs": revealed(self._arguments), "forcerm": True}
            for update in engine.api.build(fileobj=archive, custom_context=True, decode=True, **options):
                if error := images.error_in(update):
                    return error
                show(str(update.get("stream") or update.get("status") or ""))
        return ""
