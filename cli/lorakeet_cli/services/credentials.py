"""The cluster token and certificates, from mounted Secrets that may change while a service runs."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from lorakeet_cli.services import environment
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.auth import PREVIOUS_TOKEN_KEY, TOKEN_KEY, ClusterToken
from lorakeet_core.transport.tls import AUTHORITIES, CERTIFICATE, KEY, Tls

TOKEN_DIR = "LORAKEET_TOKEN_DIR"
TLS_DIR = "LORAKEET_TLS_DIR"
TLS_NAME = "LORAKEET_TLS_NAME"
CLIENT_TLS_DIR = "LORAKEET_CLIENT_TLS_DIR"
ADMIN_TLS_DIR = "LORAKEET_ADMIN_TLS_DIR"
POLL_SECONDS = 1.0
# Files that have not changed are judged again this often, since a certificate expires.
RECHECK_SECONDS = 60.0


class Mounts:
    """Reads the Secrets that the environment names, and follows each on a thread."""

    def __init__(self) -> None:
        self._loaded: list[threading.Event] = []
        self._is_closed = threading.Event()

    def close(self) -> None:
        self._is_closed.set()

    def token(self) -> ClusterToken:
        if TOKEN_DIR not in os.environ:
            return ClusterToken(environment.required(environment.TOKEN))
        token = ClusterToken()
        self._follow(_folder(TOKEN_DIR), (TOKEN_KEY, PREVIOUS_TOKEN_KEY), token.load)
        return token

    def cluster_tls(self) -> Tls | None:
        """Return the certificate of the pods. Either of its variables turns TLS on."""
        if not os.environ.keys() & {TLS_DIR, TLS_NAME}:
            return None
        return self._tls(_folder(TLS_DIR), environment.required(TLS_NAME))

    def port_tls(self, variable: str) -> Tls | None:
        return self._tls(_folder(variable), None) if variable in os.environ else None

    def wait(self) -> None:
        """Wait until each has been usable once. On a first install they start out empty."""
        for loaded in self._loaded:
            loaded.wait()

    def _tls(self, folder: Path, name: str | None) -> Tls:
        tls = Tls(str(folder), name)
        self._follow(folder, (CERTIFICATE, KEY, AUTHORITIES), tls.load)
        return tls

    def _follow(
        self, folder: Path, names: tuple[str, ...], load: Callable[[Mapping[str, bytes]], bool]
    ) -> None:
        def follow(last: Mapping[str, bytes]) -> None:
            checked_at = time.monotonic()
            while not self._is_closed.wait(POLL_SECONDS):
                files = read_secret_folder(folder, names)
                if files != last or time.monotonic() - checked_at > RECHECK_SECONDS:
                    last = files
                    checked_at = time.monotonic()
                    if load(files):
                        loaded.set()

        loaded = threading.Event()
        self._loaded.append(loaded)
        first = read_secret_folder(folder, names)
        if load(first):
            loaded.set()
        threading.Thread(target=follow, args=(first,), daemon=True).start()


def read_secret_folder(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Return those of the files that can be read, all from one version of the Secret."""
    # A kubelet writes each version to a new folder, and then points this link at it.
    link = folder / "..data"
    while True:
        version = os.path.realpath(link)
        files = {name: data for name in names if (data := _read(folder / name))}
        if os.path.realpath(link) == version:
            return files


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _folder(variable: str) -> Path:
    if not (folder := Path(environment.required(variable))).is_dir():
        raise SetupError(f"{variable} should name a folder, and {folder} is none")
    return folder
