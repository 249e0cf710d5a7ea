"""Runs a command, and ends it and its children once standard input closes.

The pipe closes however the agent ends, and a vLLM that outlived it would keep the GPU.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 5.0


def main() -> None:
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0)

    def signal_all(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, number)

    def end_with_parent() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        signal_all(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
        signal_all(signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    code = server.wait()
    signal_all(signal.SIGKILL)
    os._exit(128 - code if code < 0 else code)


if __name__ == "__main__":
    main()
