"""Finding, pulling and building Docker images."""

import json
import os
import re
from collections import deque
from pathlib import Path
from typing import Any

import docker
import docker.utils.build

from containerrun.config.file import read_text
from containerrun.errors import Error, Failed, Unreachable
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.plan.fingerprint import hash_files
from containerrun.plan.model import Plan, digest
from containerrun.plan.shards import Progress
from containerrun.text import size


def inspect(engine: Engine, name: str, reference: str) -> Image | None:
    with engine.errors(f"look for the image {name}"):
        try:
            found = engine.api.inspect_image(reference)
        except docker.errors.NotFound:
            return None
    content = digest(json.dumps([found["RootFS"].get("Layers"), (found.get("Config") or {}).get("Env") or []]))
    return Image(name, found["Id"], next(iter(found.get("RepoDigests") or []), None), content)


def pull(engine: Engine, name: str, progress: Progress) -> None:
    progress(f"pulling {name}")
    layers: dict[str, tuple[int, int]] = {}
    try:
        with engine.errors("pull it"):
            # docker-py's images.pull() drops the errors that come in this stream.
            for update in engine.api.pull(name, stream=True, decode=True):
                if "error" in update:
                    raise Error(f"Docker could not pull it: {update['error']}.")
                if (detail := update.get("progressDetail")) and update["status"] == "Downloading":
                    layers[update["id"]] = detail.get("current", 0), detail.get("total", 0)
                    done, total = map(sum, zip(*layers.values(), strict=True))
                    progress(f"pulling {name}: {size(done)} of {size(total)}")
    except Unreachable:
        raise
    except Error as error:
        fix = "Check its name and tag (NVIDIA deletes old tags), the network, and `docker login`."
        raise Error(f"image: there is no image {name} here. {error} {fix}") from None


def _copied_sources(dockerfile: str) -> list[str] | None:
    """What COPY and ADD take from the context; None if that cannot be told without building."""
    text, sources = re.sub(r"\\\s*\n", " ", dockerfile), []
    for flags, rest in re.findall(r"(?im)^\s*(?:COPY|ADD)\s+((?:--\S+\s+)*)(.+)$", text):
        if "--from" not in flags:
            if re.search(r"[$\"'\\]|^\[", rest):
                return None
            sources += [os.path.normpath(word.lstrip("/") or ".") for word in rest.split()[:-1]]
    return None if "." in sources else sources


class Context:
    """A Dockerfile's folder, cut down to what it copies: the folder may also hold terabytes of data."""

    def __init__(self, plan: Plan, dockerfile: str) -> None:
        self._folder, self._name = os.path.split(dockerfile)
        self._text = read_text(Path(dockerfile))
        sources = _copied_sources(self._text)
        ignore = Path(self._folder, ".dockerignore")
        lines = map(str.strip, read_text(ignore).splitlines()) if ignore.exists() else []
        patterns = [line for line in lines if line and not line.startswith("#")]
        patterns += [
            os.path.relpath(path, self._folder) for path in (plan.config.run_root, plan.config.env_file) if path
        ]
        narrowed = patterns if sources is None else ["*", *(f"!{source}" for source in sources)]
        ignored: Any = docker.utils.build.PatternMatcher(patterns).matches  # it takes text, whatever its stubs say
        files = docker.utils.build.exclude_paths(Path(self._folder), narrowed)
        self._files = sorted(path for path in files if path != "Dockerfile" and not ignored(path))
        self.tag = f"containerrun-build:{digest(self._text + hash_files(self._folder, self._files))}"

    def build(self, engine: Engine, progress: Progress) -> None:
        output: deque[str] = deque(maxlen=20)
        archive: Any = docker.utils.create_archive(self._folder, self._files, extra_files=[("Dockerfile", self._text)])
        with archive, engine.errors(f"build {self._name}"):
            stream = engine.api.build(fileobj=archive, custom_context=True, tag=self.tag, forcerm=True, decode=True)
            for update in stream:
                if "error" in update:
                    last = "".join(f"\n    {line}" for line in output)
                    raise Failed(f"dockerfile: {self._folder}/{self._name} did not build: {update['error']}{last}")
                if line := str(update.get("stream") or update.get("status") or "").strip():
                    output.append(line)
                    progress(f"building the image: {line.splitlines()[-1]}")
