"""Probes vLLM from inside its container, since the kubelet cannot reach a pod's loopback.

Usage: URL [HANG_FILE COMPILE_FOLDER COMPILE_SECONDS]
"""

import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

QUIET_SECONDS = 300


def is_newer(path: Path, seconds: float) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.lstat().st_mtime < seconds
    return True  # It was removed just now.


def has_hung(mark: Path, folder: Path, compile_seconds: float) -> bool:
    """Believe the agent's mark, unless a compiler is writing files and still has time."""
    if not mark.exists():
        return False
    is_compiling = any(is_newer(path, QUIET_SECONDS) for path in [folder, *folder.rglob("*")])
    return not (is_compiling and is_newer(mark, compile_seconds))


url, *hang = sys.argv[1:]
urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5)
if hang and has_hung(Path(hang[0]), Path(hang[1]), float(hang[2])):
    sys.exit("vLLM answers /health, but its agent says that it does no work")
