"""What the three services share: logging, and credentials from the environment."""

import asyncio
import logging
import os
import signal

from lorakeet_cli.host import allow_many_connections
from lorakeet_cli.terminal import one_line
from lorakeet_core.errors import SetupError

# Not flags, since arguments are there for all to see.
TOKEN, ADMIN_TOKEN = "LORAKEET_TOKEN", "LORAKEET_ADMIN_TOKEN"


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))


def prepare_process() -> None:
    # A container's first process ignores a signal that has no handler. This one serves until a
    # service has started, and puts its own in place.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    allow_many_connections()
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    for package in ("cli", "core", "node_agent", "operator", "router"):
        logging.getLogger(f"lorakeet_{package}").setLevel(logging.INFO)


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def required(variable: str) -> str:
    # A Secret made from a file or by `echo` ends in a newline.
    if not (value := os.environ.get(variable, "").strip()):
        raise SetupError(f"{variable} is not set")
    if not (value.isascii() and value.isprintable()):
        raise SetupError(f"{variable} should be one line of ASCII")
    return value


def admin_token() -> str | None:
    """One that is set but empty is an error, and does not leave the port open."""
    return required(ADMIN_TOKEN) if ADMIN_TOKEN in os.environ else None


def optional(variable: str) -> str | None:
    value = os.environ.get(variable)
    return value and value.rstrip("\r\n")
