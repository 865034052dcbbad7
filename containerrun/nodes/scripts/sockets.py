"""Prints `socket INODE BYTES` for each TCP connection, which /proc does not count. A rank's own Python runs it."""

import socket
import struct

_SOCK_DIAG, _BY_FAMILY, _DUMP, _TCP_INFO = 4, 20, 0x301, 2
_CONNECTED = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # also those that one side has closed


def _print_connection(message: bytes) -> None:
    (inode,), at = struct.unpack_from("I", message, 68), 72
    while at + 4 <= len(message):
        length, kind = struct.unpack_from("HH", message, at)
        if kind == _TCP_INFO and length >= 140:
            print("socket", inode, sum(struct.unpack_from("QQ", message, at + 124)))  # acknowledged and received
        at += max(4, length + 3 & ~3)


def _print_family(family: int) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(2)
        request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << _TCP_INFO - 1, _CONNECTED)
        kernel.send(struct.pack("IHHII", 16 + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
        while True:
            data = kernel.recv(1 << 16)
            while data:
                length, kind = struct.unpack_from("IH", data)
                if kind != _BY_FAMILY:
                    return
                _print_connection(data[16:length])
                data = data[length + 3 & ~3 :]


if __name__ == "__main__":
    _print_family(socket.AF_INET)
    _print_family(socket.AF_INET6)
