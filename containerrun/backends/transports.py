"""Finds the way to where a run's commands must run: an ssh host, or a cluster that is reached from outside.

Such a cluster's backend has a `transport` module, with its own `address_of` and `transport_for`.
"""

from importlib import import_module
from importlib.util import find_spec

from containerrun.config.schema import CLUSTERS, Run
from containerrun.machines.transport import SshTransport, Transport


def _module(cluster: str) -> str:
    return f"containerrun.backends.{cluster}.transport"


def has_transport(cluster: str) -> bool:
    return cluster in CLUSTERS and find_spec(_module(cluster)) is not None


def address_of(config: Run) -> str:
    """Return the address of the run's cluster, or nothing if its commands can run on this machine."""
    return str(import_module(_module(config.cluster)).address_of(config)) if has_transport(config.cluster) else ""


def transport_for(address: str) -> Transport:
    cluster, colon, _ = address.partition(":")
    if not (colon and has_transport(cluster)):
        return SshTransport(address)
    transport: Transport = import_module(_module(cluster)).transport_for(address)
    return transport
