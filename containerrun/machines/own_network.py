"""Tells whether this machine's own network is down. It asks only the kernel, and sends nothing.

While it is, a host's silence does not count towards `node_timeout`. A break further along the path looks the same as a
lost host.
"""

import fcntl
import math
import re
import socket
import struct
import time
from pathlib import Path

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.local import LocalMachine
from containerrun.record.layout import text_of

_INWARD = ("lo", "docker", "br-", "veth", "virbr")
_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40
_HAS_ADDRESS = ("REACHABLE", "STALE", "DELAY", "PROBE")
_NEVER_ASKED = ("PERMANENT", "NOARP")
_ROUTES_SECONDS = 10


def _has_carrier(interface: str) -> bool:
    with passed_over(OSError), socket.socket() as any_socket:
        answer = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, struct.pack("16s24x", interface.encode()))
        return bool(struct.unpack_from("16xH", answer)[0] & _IFF_RUNNING)
    return True


def _routes() -> set[tuple[str, ...]] | None:
    """List the routes that lead out by an interface that has a link. None where the kernel does not say."""
    if not (ipv4 := text_of(Path("/proc/net/route")).splitlines()):
        return None
    routes = {tuple(row.split()[:3]) for row in ipv4[1:]}
    routes |= {(row.split()[-1],) for row in text_of(Path("/proc/net/ipv6_route")).splitlines()}
    up = {name for name in {route[0] for route in routes} if not name.startswith(_INWARD) and _has_carrier(name)}
    return {route for route in routes if route[0] in up}


def _seconds_unanswered() -> float:
    """Count the seconds since a router or a neighbour last answered. 0 if none is listed, or with no `ip`."""
    listing = ""
    with passed_over(Error):
        listing = LocalMachine().sh("PATH=$PATH:/usr/sbin:/sbin; ip -s neighbour", timeout=2)
    ages = [
        # Without an address, the time of its last answer is made up.
        int(seconds) if state in _HAS_ADDRESS else math.inf
        for interface, seconds, state in re.findall(r"(?m) dev (\S+) .*used \d+/(\d+)/\d+.*? ([A-Z]+)\b", listing)
        if not interface.startswith(_INWARD) and state not in _NEVER_ASKED
    ]
    return min(ages, default=0)


class OwnNetwork:
    """Compares the network with what it was while a host answered."""

    def __init__(self) -> None:
        self._routes: set[tuple[str, ...]] = set()
        self._routes_read_at = -math.inf
        self._failing_since: float | None = None

    def works(self) -> None:
        """Note that the host has answered."""
        self._failing_since = None
        if time.monotonic() - self._routes_read_at > _ROUTES_SECONDS:
            self._routes, self._routes_read_at = _routes() or set(), time.monotonic()

    def seems_down(self) -> bool:
        """Say whether a host's silence is our fault: a route is gone, as with a VPN, or nobody else answers either."""
        self._failing_since = self._failing_since or time.monotonic()
        if (routes := _routes()) is not None and (not routes or self._routes - routes):
            return True
        return _seconds_unanswered() > time.monotonic() - self._failing_since
