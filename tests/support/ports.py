"""Ports for programs that cannot choose their own."""

import contextlib
import itertools
import os
import socket

# Below those that the kernel gives to connections, and apart from another worker's.
_ports = itertools.count(12_000 + os.getpid() % 40 * 500)


def free_port():
    while True:
        port = next(_ports)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
