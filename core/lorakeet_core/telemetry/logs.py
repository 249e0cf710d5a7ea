"""The log of a process, on standard error: one JSON object a line, or text.

A line about a request is logged with `extra={"request_id": …, "trace_id": …}`.
"""

import io
import json
import logging
import os
import sys
import threading
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, TextIO

from lorakeet_core.errors import SetupError, quoted

FORMAT_VARIABLE = "LORAKEET_LOG_FORMAT"
LEVEL_VARIABLE = "LORAKEET_LOG_LEVEL"
_FORMATS = ("json", "text")
_LEVELS = ("debug", "info", "warning", "error")
_PACKAGES = ("cli", "core", "node_agent", "operator", "router")

log = logging.getLogger(__name__)


def log_as_service(service: str) -> None:
    _start({"service": service}, "json", "info", "%(asctime)s %(levelname)s %(message)s")


def log_to_terminal(service: str, instance: str | None = None) -> None:
    """Set up the log of `lorakeet up` and its agents, which by default shows warnings as text."""
    who = instance.replace("%", "%%") if instance else "%(name)s"
    _start({"service": service, "instance": instance}, "text", "warning", f"{who}: %(message)s")


def one_line(text: str) -> str:
    """Make text safe for a terminal, since messages quote users' files and their control codes."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


class LoggedStream(io.TextIOBase):
    """Stands in for the stream `original`, and logs each line that is printed to it."""

    def __init__(self, original: TextIO, logger: logging.Logger, level: int) -> None:
        self._original = original
        self._logger = logger
        self._level = level
        self._thread = threading.local()

    def fileno(self) -> int:
        return self._original.fileno()

    def write(self, text: str) -> int:
        thread = self._thread
        # When logging fails, it says so on standard error.
        if getattr(thread, "is_logging", False):
            return len(text)
        *lines, thread.rest = (getattr(thread, "rest", "") + text).replace("\r", "\n").split("\n")
        thread.is_logging = True
        try:
            for line in filter(str.strip, lines):
                self._logger.log(self._level, "%s", line)
        finally:
            thread.is_logging = False
        return len(text)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={value}" for name, value in _ids(record).items())
        return one_line(super().formatMessage(record) + ids)


class _JsonFormatter(logging.Formatter):
    def __init__(self, source: dict[str, str | None]) -> None:
        super().__init__()
        self._source = {name: value for name, value in source.items() if value}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            **self._source,
            "logger": record.name,
            "message": record.getMessage().rstrip(),
            **_ids(record),
        }
        if record.exc_info and record.exc_info[0]:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, separators=(",", ":"))


def _ids(record: logging.LogRecord) -> dict[str, str]:
    names = {"requestId": "request_id", "traceId": "trace_id"}
    return {shown: str(value) for shown, name in names.items() if (value := vars(record).get(name))}


def _start(source: dict[str, str | None], form: str, level: str, layout: str) -> None:
    is_json = _choice(FORMAT_VARIABLE, _FORMATS, form) == "json"
    least = logging.getLevelNamesMapping()[_choice(LEVEL_VARIABLE, _LEVELS, level).upper()]
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_JsonFormatter(source) if is_json else _TextFormatter(layout))
    # Below warnings, libraries log URLs, headers and bodies.
    logging.basicConfig(handlers=[handler], level=max(least, logging.WARNING), force=True)
    for package in _PACKAGES:
        logging.getLogger(f"lorakeet_{package}").setLevel(least)
    logging.getLogger("asyncio").addFilter(_is_worth_logging)
    if is_json:
        _capture_stderr()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Return False for uvloop's traceback about a TLS peer that hung up during a write.

    The code that was writing sees the connection close, and handles that itself.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_closed = isinstance(error, RuntimeError) and "the handler is closed" in str(error)
    return not (is_closed and record.getMessage().startswith("Fatal error on SSL protocol"))


def _choice(variable: str, choices: Collection[str], default: str) -> str:
    choice = os.environ.get(variable, "").strip().lower() or default
    if choice not in choices:
        raise SetupError(f"{variable} should be one of {', '.join(choices)}, not {quoted(choice)}")
    return choice


def _capture_stderr() -> None:
    """Log whatever Python code would write to standard error. Native code is out of reach."""
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = _log_uncaught_in_thread
    for library in list(logging.root.manager.loggerDict.values()):
        if isinstance(library, logging.Logger) and library.handlers:
            library.handlers = []
            library.propagate = True
    printed = logging.getLogger("stderr")
    printed.setLevel(
        logging.WARNING
    )  # These are logged at any level, since they may explain a crash.
    sys.stderr = LoggedStream(sys.stderr, printed, logging.WARNING)


def _log_uncaught(*exc_info: Any) -> None:
    log.critical("the process is ending on an error", exc_info=exc_info)


def _log_uncaught_in_thread(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        log.error("a thread has ended on an error", exc_info=failure.exc_value)


class OutageLog:
    """Logs an outage once when it begins and once when it ends, however many calls fail."""

    def __init__(self, log: logging.Logger, what: str) -> None:
        self.is_on = False
        self._log = log
        self._what = what

    def begins(self, error: Exception) -> None:
        if not self.is_on:
            self._log.warning("%s failed, and will be tried again: %s", self._what, error)
        self.is_on = True

    def ends(self) -> None:
        if self.is_on:
            self._log.info("%s works again", self._what)
        self.is_on = False
