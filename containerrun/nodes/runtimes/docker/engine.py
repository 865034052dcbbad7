"""Connects to a Docker engine, and says plainly why that failed."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import docker
import docker.constants
import docker.utils
import requests
import urllib3
from docker.context.api import ContextAPI
from docker.context.config import get_context_id
from docker.transport import unixconn

from containerrun.errors import Error, Refusal, Unreachable
from containerrun.log import passed_over
from containerrun.machines.channel import dial

_DEFAULT_SOCKET = "unix:///var/run/docker.sock"
_TIMEOUT = 60
_PING_TIMEOUT = 5  # under Slurm, the driver gives up on a node agent that is silent for 8 seconds
_BROKEN = (requests.RequestException, urllib3.exceptions.HTTPError, OSError, docker.errors.DockerException)


class _SshConnection(unixconn.UnixHTTPConnection):
    """Reaches the API through `ssh HOST docker system dial-stdio`, as the docker command does.

    docker-py's own ssh:// needs paramiko, may prompt, and has no timeouts. A socket pair has them.
    """

    def connect(self) -> None:
        try:
            self.sock = dial(self.unix_socket, "docker system dial-stdio").socket
        except Unreachable as error:
            raise ConnectionError(str(error)) from None
        self.sock.settimeout(_TIMEOUT)


class _SshPool(unixconn.UnixHTTPConnectionPool):
    def _new_conn(self) -> Any:
        return _SshConnection(self.base_url, self.socket_path, _TIMEOUT)


class _SshAdapter(unixconn.UnixHTTPAdapter):
    def __init__(self, host: str) -> None:
        super().__init__("http+unix:///", _TIMEOUT)
        self._pool = _SshPool("http+docker://localhost", host, _TIMEOUT)

    def get_connection(self, url: Any, proxies: Any = None) -> _SshPool:
        return self._pool

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        # Saving or loading a large image is silent for minutes. ssh's own keep-alive notices a host that is gone.
        if request.path_url.partition("?")[0].endswith(("/get", "/images/load")):
            options["timeout"] = None
        return super().send(request, *args, **options)


def _context_settings(name: str) -> dict[str, Any]:
    if not name or ContextAPI.get_context(name):
        return dict(ContextAPI.kwargs_from_context(name or None))
    # docker-py looks for contexts only beside a config.json, and `docker context create` writes none.
    contexts, key = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "contexts"), get_context_id(name)
    try:
        endpoint = json.loads((contexts / "meta" / key / "meta.json").read_bytes())["Endpoints"]["docker"]
        settings: dict[str, Any] = {"base_url": endpoint["Host"]}
    except (FileNotFoundError, KeyError):
        raise ValueError(f"there is no context named {name}") from None
    if (keys := contexts / "tls" / key / "docker").exists():
        ca, cert, private = (str(keys / f"{part}.pem") for part in ("ca", "cert", "key"))
        verify = not endpoint.get("SkipTLSVerify")
        settings["tls"] = docker.TLSConfig(client_cert=(cert, private), ca_cert=ca, verify=verify)
    return settings


class Engine:
    """Connects to the engine on `host`, or the one that the docker command would use. `endpoint` overrides that."""

    def __init__(self, host: str = "", context: str = "", endpoint: str = "") -> None:
        self._host = host
        try:
            self._settings: dict[str, Any] = {} if host else self._local_settings(context)
        except (docker.errors.DockerException, OSError, ValueError) as error:
            raise Error(
                f"cannot read the Docker settings: {error}. Check docker.context and $DOCKER_CONTEXT."
            ) from None
        if endpoint and not host and endpoint != self._settings.get("base_url"):
            self._settings = {"base_url": endpoint}
        self.endpoint: str = f"ssh://{host}" if host else self._settings.get("base_url") or _DEFAULT_SOCKET

    @staticmethod
    def _local_settings(context: str) -> dict[str, Any]:
        from_environment: dict[str, Any] = {} if context else dict(docker.utils.kwargs_from_env())
        if "base_url" in from_environment:
            return from_environment
        return _context_settings(context or os.environ.get("DOCKER_CONTEXT", "")) | from_environment

    @cached_property
    def _connection(self) -> tuple[docker.APIClient, dict[str, Any]]:
        over_ssh = self.endpoint.startswith("ssh://")
        settings = {"base_url": _DEFAULT_SOCKET} if over_ssh else self._settings
        with self.errors("connect"):
            api = docker.APIClient(**settings, version=docker.constants.DEFAULT_DOCKER_API_VERSION, timeout=_TIMEOUT)
            if over_ssh:
                api.mount("http+docker://", _SshAdapter(self._host or self.endpoint))
            if api.base_url.startswith("http+docker"):
                api.trust_env = False  # proxies do not apply to a socket, and looking for them is slow
            version = api.version(api_version=False)
        # One question gives both the API version and what kind of engine this is.
        api._version = version["ApiVersion"]  # type: ignore[attr-defined]
        return api, version

    @property
    def api(self) -> docker.APIClient:
        return self._connection[0]

    @property
    def version(self) -> dict[str, Any]:
        return self._connection[1]

    def answers(self) -> bool:
        """Say whether the engine answers: one that is starting or stopping may take a connection and say nothing."""
        timeout = _TIMEOUT if self.endpoint.startswith("ssh://") else _PING_TIMEOUT
        with passed_over(Error), self.errors("answer"):
            return self.api.get(f"{self.api.base_url}/_ping", timeout=timeout).ok
        return False

    @property
    def is_podman(self) -> bool:
        return any("podman" in part.get("Name", "").lower() for part in self.version.get("Components") or [])

    @cached_property
    def info(self) -> dict[str, Any]:
        with self.errors("ask the engine about itself"):
            return dict(self.api.info())

    @property
    def is_rootless(self) -> bool:
        return any("rootless" in option for option in self.info.get("SecurityOptions") or [])

    @property
    def remaps_users(self) -> bool:
        return "name=userns" in (self.info.get("SecurityOptions") or [])

    def _why_unreachable(self, error: BaseException) -> str:
        start = "Start it (`sudo systemctl start docker`)"
        if self.endpoint.startswith("ssh://"):
            host = self._host or self.endpoint
            return f"Docker on {host} does not answer. `ssh {host} docker version` must work, and says what is wrong."
        if "Permission denied" in str(error):
            return (
                f"permission denied on Docker's socket {self.endpoint}. "
                "Join the docker group (`sudo usermod -aG docker $USER`), then log in again."
            )
        if self.endpoint.endswith(("//var/run/docker.sock", "//run/docker.sock")) and not (
            shutil.which("dockerd", path=os.environ.get("PATH", "") + ":/usr/sbin:/usr/bin") or shutil.which("docker")
        ):
            return 'Docker is not installed here. Install Docker Engine, or set runtime = "host".'
        what = "is not running" if "No such file" in str(error) or "refused" in str(error) else "does not answer"
        return (
            f'Docker {what} at {self.endpoint}. {start}, install it, point DOCKER_HOST at it, or set runtime = "host".'
        )

    @contextmanager
    def errors(self, doing: str) -> Iterator[None]:
        try:
            yield
        except docker.errors.APIError as error:
            said = str(error.explanation or error).rstrip(".")
            raise Refusal(f"Docker could not {doing}: {said}.").saying(said, error.status_code or 0) from None
        except _BROKEN as error:
            raise Unreachable(self._why_unreachable(error)).about(self._host) from None
