"""Whether this machine's own network is down."""

import fcntl
import socket
import struct
from pathlib import Path

from containerrun.log import passed_over
from containerrun.record.layout import text_of

_SIOCGIFFLAGS, _IFF_RUNNING = 0x8913, 0x40


def _has_carrier(interface: str) -> bool:
    with passed_over(OSError), socket.socket() as any_socket:
        answer = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, struct.pack("16s24x", interface.encode()))
        return bool(struct.unpack_from("16xH", answer)[0] & _IFF_RUNNING)
    return True


def is_offline() -> bool:
    """True only where the kernel knows it: no route leads out by an interface that has a link."""
    if not (ipv4 := text_of(Path("/proc/net/route")).splitlines()):
        return False
    interfaces = {row.split()[0] for row in ipv4[1:]}
    interfaces |= {row.split()[-1] for row in text_of(Path("/proc/net/ipv6_route")).splitlines()}
    inward = ("lo", "docker", "br-", "veth", "virbr")
    return not any(_has_carrier(name) for name in interfaces if not name.startswith(inward))
