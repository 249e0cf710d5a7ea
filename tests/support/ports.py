"""Ports and loopback addresses that no other test process uses."""

import contextlib
import functools
import random
import socket

BLOCK_SIZE = 100
# These all lie below the ports that the kernel gives to outgoing connections.
BLOCKS = range(12_000, 32_000, BLOCK_SIZE)

_reservations = []
_unused_ports = []


def _reserve_block():
    """Return the first port of a block, which stays bound until this process ends."""
    # A random order avoids the block of a process that has just ended.
    for first in random.SystemRandom().sample(BLOCKS, len(BLOCKS)):
        reservation = socket.socket()
        try:
            reservation.bind(("127.0.0.1", first))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return first
    raise RuntimeError("every block of test ports is reserved")


def free_port():
    """Return a port for a program that cannot choose its own. No port is returned twice."""
    while True:
        if not _unused_ports:
            first = _reserve_block()
            _unused_ports.extend(range(first + 1, first + BLOCK_SIZE))
        port = _unused_ports.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@functools.cache
def loopback_network():
    """Return the first two numbers of this process's own loopback addresses, such as `127.9`."""
    return f"127.{BLOCKS.index(_reserve_block()) + 1}"
