"""What an eavesdropper between the test's own pods would read."""

import collections
import contextlib
import ctypes
import functools
import socket
import struct
import threading

import pytest

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.protocol.block_keys import pack_tokens
from support.cluster import eventually, secret_yaml
from support.kube.release import key_of
from support.models import random_prompt
from support.ports import free_port, loopback_network

# Each secret, and the port on which it would be read: 8100 is an agent's, 8080 the operator's,
# 8001 a router's and 6379 Redis's.
IN_THE_CLEAR = {
    ("prompt", 8100),
    ("adapter's file", 8100),
    ("source's credential", 8100),
    ("cluster token", 8100),
    ("cluster token", 8080),
    ("admin token", 8001),
    ("Redis's password", 6379),
    ("API key's hash", 6379),
}
_CLIENT_PORT = 8000
_IPV4 = 0x0800
_SO_ATTACH_FILTER = 26
_SO_RCVBUFFORCE = 33
_END = b"the end of the capture"


@functools.cache
def source_prefix():
    """Return a prefix for team-c's `allowedPrefixes`. Nothing listens on its port."""
    return f"https://127.0.0.1:{free_port()}/team-c/"


def overheard(release, adapter):
    """Make every kind of call between the pods, and return which secrets a capture holds."""
    prompt = random_prompt(40, seed=31)
    weights = (adapter / "adapter_model.safetensors").read_bytes()
    secrets = {
        "prompt": pack_tokens(prompt),
        "adapter's file": weights[-64:],
        "source's credential": b"hush-of-the-source",
        "cluster token": release.secret("token").encode(),
        "admin token": release.secret("admin-token").encode(),
        "Redis's password": release.secret("redis-password").encode(),
        "API key's hash": hash_key(key_of("team-a").encode()).encode(),
    }
    with _capture() as streams:
        _make_every_call(release, adapter, prompt)
    assert {port for port, *_ in streams} == {port for _, port in IN_THE_CLEAR}
    return {
        (name, port)
        for name, secret in secrets.items()
        for (port, *_), stream in streams.items()
        if secret in stream
    }


def _make_every_call(release, adapter, prompt):
    with release.redis() as redis:
        # A password is sent only on a new connection.
        redis.client_kill_filter(_type="normal", skipme=True)
    release.plane.apply(secret_yaml("team-c/source", {"token": "hush-of-the-source"}))
    release.apply("team-c/remote", uri=f"{source_prefix()}a.tar", secret="source", wait=False)
    # One agent reads the source, and the other copies from it.
    release.apply("team-a/copied", adapter, replicas=2)
    digest = release.status("team-a/copied")["revision"].removeprefix("sha256:")
    agents = release.kubelet.pods("agent")
    eventually(lambda: all(any(pod.store.glob(f"*/store/v1/*{digest}")) for pod in agents))
    release.wait_reason("team-c/remote", "Ready", "SourceUnavailable")
    release.complete("team-a/copied", prompt)
    router = release.routers()[0]
    assert release.forwarded(router, "PATCH", "settings/default", json={}).is_success
    eventually(lambda: not release.forwarded(router, "GET", "traffic").json()["missingRouters"])
    release.delete("team-c/remote")
    release.delete("team-a/copied")


@contextlib.contextmanager
def _capture():
    """Yield the bytes of each TCP stream of the pods' addresses, but for the client port's."""
    network = f"{loopback_network()}.1"
    streams = collections.defaultdict(bytearray)

    def record():
        while not (packet := tap.recv(2**17)).endswith(_END):
            segment = packet[4 * (packet[0] & 15) :]
            ports = struct.unpack_from("!HH", segment)
            # A caller's port is above all that the services use.
            if packet[9] == socket.IPPROTO_TCP and min(ports) != _CLIENT_PORT:
                streams[min(ports), packet[12:20], ports] += segment[4 * (segment[12] >> 4) :]

    with _open_tap(network) as tap, socket.socket(type=socket.SOCK_DGRAM) as marker:
        marker.bind((f"{network}.255", 0))
        recorder = threading.Thread(target=record, daemon=True)
        recorder.start()
        try:
            yield streams
        finally:
            marker.sendto(_END, marker.getsockname())
            recorder.join()


def _open_tap(network):
    """Return a socket to which the kernel gives only the packets to or from `network`.x."""
    try:
        # With no protocol it receives nothing, until it has its filter and is bound.
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0)
    except PermissionError:
        pytest.skip("a capture needs CAP_NET_RAW")
    wanted = int.from_bytes(socket.inet_aton(f"{network}.0"))
    load, mask, jump_if_equal, keep = 0x20, 0x54, 0x15, 0x06
    program = [
        *((load, 0, 0, 12), (mask, 0, 0, 0xFFFFFF00), (jump_if_equal, 3, 0, wanted)),  # Source.
        *((load, 0, 0, 16), (mask, 0, 0, 0xFFFFFF00), (jump_if_equal, 0, 1, wanted)),  # Target.
        (keep, 0, 0, 2**17),
        (keep, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    where = struct.pack("HP", len(program), ctypes.addressof(code))
    tap.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, where)
    try:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**25)
    except PermissionError:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**25)
    tap.bind(("lo", _IPV4))
    return tap
