"""Finds logins to registries. A credential helper that fails is named, and keeps nobody from a public image."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import docker.auth
import docker.errors
import docker.utils
from docker.credentials.errors import StoreError

from containerrun.log import passed_over


class Logins(NamedTuple):
    by_registry: dict[str, dict[str, Any]]
    trouble: str
    """Empty, or sentences that start with a space."""


def logins_for(images: Iterable[str], *, and_all_others: bool = False) -> Logins:
    config: Any = docker.auth.load_config()
    registries = {*config.auths, *config.cred_helpers} if and_all_others else set()
    for image in images:
        with passed_over(docker.errors.InvalidRepository):
            registries.add(docker.auth.resolve_repository_name(docker.utils.parse_repository_tag(image)[0])[0])
    found, failed = {}, {}
    for registry in sorted(registries):
        try:
            if login := config.resolve_authconfig(registry):
                found[docker.auth.INDEX_URL if registry == docker.auth.INDEX_NAME else registry] = login
        except (docker.errors.DockerException, StoreError, OSError, ValueError, LookupError):
            # What it printed is not quoted: that may be a password.
            failed[f"docker-credential-{config.get_credential_store(registry)}"] = registry
    trouble = (
        f" The credential helper {helper} failed, so no login was sent. Try `echo {registry} | {helper} get`, "
        "and put it on the PATH or take it out of Docker's config.json."
        for helper, registry in failed.items()
    )
    return Logins(found, "".join(trouble))


def use_in_builds(api: Any, logins: Logins) -> None:
    """Give builds the logins that work. Left alone, docker-py asks every helper, and raises if one fails."""
    # It would take a table with no entry for one that has not been read yet.
    api._auth_configs = docker.auth.AuthConfig({"auths": logins.by_registry or {"none.invalid": {"username": ""}}})
