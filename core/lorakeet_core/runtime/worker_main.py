"""The child's side of a `Worker`: it serves one object's methods until its parent hangs up."""

import os
import pickle
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakeet_core.errors import LorakeetError

HEADER_BYTES = 8
OUT_OF_MEMORY = 3


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER_BYTES) + data


def limit_cpu(seconds: float) -> None:
    """Allow this process so much more CPU time, or any amount if 0."""
    signal.setitimer(signal.ITIMER_PROF, seconds)  # It kills us: no handler runs inside C code.


def _serve(parent: socket.socket) -> None:
    incoming = parent.makefile("rb")
    service: Any = None
    while size := int.from_bytes(incoming.read(HEADER_BYTES)):
        seconds, method, arguments = pickle.loads(incoming.read(size))
        limit_cpu(seconds)
        result = None
        failure: Exception | None = None
        try:
            if service is None:
                service = method(*arguments)
            else:
                result = getattr(service, method)(*arguments)
        except MemoryError:
            os._exit(OUT_OF_MEMORY)
        except LorakeetError as error:
            failure = error
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            plain = type(error) in (ValueError, Exception)
            failure = ValueError((str(error) if plain else repr(error))[:400])
        limit_cpu(0)
        parent.sendall(frame((result, failure)))


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    wanted = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_AS, (wanted if most < 0 else min(wanted, most), most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If memory runs out all the same, Linux should kill this process, and not its parent.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    _serve(socket.socket(fileno=0))
