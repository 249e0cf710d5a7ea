"""What the three services share: signals, logging, and credentials from the environment."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from lorakeet_cli.host import allow_many_connections
from lorakeet_core.errors import SetupError
from lorakeet_core.telemetry.logs import log_as_service, one_line

# Tokens are not flags, since any process can read another's arguments.
TOKEN = "LORAKEET_TOKEN"
ADMIN_TOKEN = "LORAKEET_ADMIN_TOKEN"
READ_TOKEN = "LORAKEET_READ_TOKEN"
_SERVICES = ("operator", "router", "agent")

log = logging.getLogger(__name__)


def prepare_process() -> None:
    # A container's first process ignores a signal that has no handler. This one serves until a
    # service has started, and puts its own in place.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    allow_many_connections()
    log_as_service(_subcommand())


def exit_with(failure: BaseException) -> NoReturn:
    """Exit with status 1. A service logs the failure, even if its log has not been set up yet."""
    if _subcommand() in _SERVICES:
        with suppress(SetupError):
            log_as_service(_subcommand())
            log.critical("%s", failure)
            sys.exit(1)
    sys.exit(f"lorakeet: {one_line(str(failure))}")


def _subcommand() -> str:
    return sys.argv[1] if sys.argv[1:] else ""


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
    """Return the admin token, if set. An empty one is an error, so that it opens no port."""
    return required(ADMIN_TOKEN) if ADMIN_TOKEN in os.environ else None


def read_token() -> str | None:
    return required(READ_TOKEN) if READ_TOKEN in os.environ else None


def optional(variable: str) -> str | None:
    return os.environ[variable].rstrip("\r\n") if variable in os.environ else None
