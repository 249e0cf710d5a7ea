"""What the commands take from the machine: packages, ports, descriptors, cores and a folder."""

import errno
import fcntl
import importlib.util
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lorakeet_core.errors import SetupError
from lorakeet_core.names import LOOPBACK

CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def require_engine() -> None:
    for package in ("torch", "safetensors", "zmq"):
        if importlib.util.find_spec(package) is None:
            raise SetupError(f"{package} is missing: install Lorakeet with its [engine] extra")


def listen(port: int, flag: str, host: str = LOOPBACK) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is already in use: choose another with {flag}") from None
        raise SetupError(f"{flag} {port} cannot be opened on {host}: {error.strerror}") from None
    # Connections inherit this. Without it, small events wait for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def allow_many_connections() -> None:
    """Raise the soft limit on descriptors, which is often 1,024. Each request takes two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@contextmanager
def state_folder(chosen: Path | None) -> Iterator[Path]:
    """Yield the chosen folder, or a temporary one, locked against other Lorakeet processes."""
    with ExitStack() as stack:
        try:
            folder = chosen or Path(stack.enter_context(TemporaryDirectory(prefix="lorakeet-")))
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another Lorakeet process is using the state folder {chosen}"
            ) from None
        except OSError as error:
            raise SetupError(f"cannot use the state folder: {error}") from None
        yield folder.absolute()


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # There is no container, or its quota is "max".
        quota, period = map(int, CGROUP_QUOTA.read_text().split())
        cores = min(cores, quota // period)
    return max(cores, 1)


def share_cores(cores: int, agents: int) -> list[int]:
    """Return each agent's threads. More threads than cores would slow all several times over."""
    each, extra = divmod(cores, agents)
    return [max(each + 1 if index < extra else each, 1) for index in range(agents)]
