"""Finds and pulls Docker images."""

import json
from typing import Any

import docker

from containerrun.errors import Error, Unreachable
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.runtimes.docker.credentials import logins_for
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import digest
from containerrun.text import size


def error_in(update: dict[str, Any]) -> str:
    """Return the error in a stream's message. Newer engines give it only as `errorDetail`."""
    detail = update.get("errorDetail") or {}
    return str(update.get("error") or detail.get("message") or detail or "")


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
    logins = logins_for([name])
    login = next(iter(logins.by_registry.values()), {})
    try:
        with engine.errors("pull it"):
            # docker-py's images.pull() drops the errors that come in this stream.
            for update in engine.api.pull(name, stream=True, decode=True, auth_config=login):
                if said := error_in(update):
                    raise Error(f"Docker could not pull it: {said}.")
                if (detail := update.get("progressDetail")) and update["status"] == "Downloading":
                    layers[update["id"]] = detail.get("current", 0), detail.get("total", 0)
                    done, total = map(sum, zip(*layers.values(), strict=True))
                    progress(f"pulling {name}: {size(done)} of {size(total)}")
    except Unreachable:
        raise
    except Error as error:
        fix = "Check its name and tag (NVIDIA deletes old tags), the network, and `docker login`."
        raise Error(f"image: there is no image {name} here. {error}{logins.trouble} {fix}") from None
