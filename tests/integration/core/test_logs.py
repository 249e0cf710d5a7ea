"""The log's two formats. Each test has a process of its own, since they change all of it."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from support.cluster import failure

PRELUDE = """
import logging, sys, threading, warnings
from lorakeet_core.telemetry.logs import log_as_service, log_to_terminal
log, library = logging.getLogger("lorakeet_router.part"), logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.propagate = False
"""
EACH_LEVEL = """
for logger in (log, logging.getLogger("httpx")):
    for level in (logging.DEBUG, logging.INFO, logging.WARNING):
        logger.log(level, "said")
"""


def logged(script, **variables):
    env = os.environ | {f"LORAKEET_LOG_{name}": value for name, value in variables.items()}
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.run(command, capture_output=True, text=True, env=env).stderr.splitlines()


def test_all_that_a_service_says_is_one_object_a_line():
    script = """
log_as_service("router")
log.info("two\\nlines \\udc80", extra={"request_id": "r", "trace_id": "t"})
log.info("untraced", extra={"request_id": "r", "trace_id": None})
library.warning("by its own handler")
warnings.warn("old")
print("printed", "in parts", file=sys.stderr)
thread = threading.Thread(target=lambda: 1 / 0)
thread.start(), thread.join()
log.info("%d", "a call that is wrong")
raise KeyError("uncaught")
"""
    first, untraced, library, warning, printed, thread, *_, last = map(json.loads, logged(script))
    assert datetime.fromisoformat(first.pop("time")).tzinfo == UTC
    assert first == {
        "level": "info",
        "service": "router",
        "logger": "lorakeet_router.part",
        "message": "two\nlines \udc80",
        "requestId": "r",
        "traceId": "t",
    }
    assert "traceId" not in untraced and "UserWarning: old" in warning["message"]
    assert (library["logger"], printed["message"]) == ("library", "printed in parts")
    assert "ZeroDivisionError" in thread["exception"]
    assert last["level"] == "critical" and last["exception"].endswith("KeyError: 'uncaught'")


@pytest.mark.parametrize(
    ("start", "level", "ours", "libraries"),
    [
        ("log_as_service", "", 2, 1),
        ("log_as_service", "DEBUG", 3, 1),
        ("log_as_service", "error", 0, 0),
        ("log_to_terminal", "", 1, 1),
    ],
)
def test_the_level_never_opens_libraries_debugging(start, level, ours, libraries):
    lines = logged(f"{start}('router'){EACH_LEVEL}", LEVEL=level, FORMAT="json")
    loggers = [json.loads(line)["logger"] for line in lines]
    assert loggers == ["lorakeet_router.part"] * ours + ["httpx"] * libraries


def test_text_is_one_harmless_line():
    say = "; log.warning('a\\nb\\x1b[2J', extra={'request_id': 'r'})"
    assert logged("log_to_terminal('agent', '5%s')" + say) == ["5%s: a b?[2J requestId=r"]
    (line,) = logged("log_as_service('agent')" + say, FORMAT="text")
    assert line.endswith(" WARNING a b?[2J requestId=r")


def test_a_service_that_cannot_start_logs_why_unless_the_log_is_what_is_wrong(tmp_path):
    agent = ["agent", f"--config={tmp_path}/settings", "--name=me", f"--state-dir={tmp_path}"]
    line = json.loads(failure(*agent))
    assert (line["level"], line["service"]) == ("critical", "agent")
    assert f"{tmp_path}/settings" in line["message"]
    (tmp_path / "settings").write_text("pools: {default: {model: any}}")
    assert failure(*agent, env={"LORAKEET_LOG_LEVEL": "loud"}) == (
        "lorakeet: LORAKEET_LOG_LEVEL should be one of debug, info, warning, error, not 'loud'"
    )


def test_a_tls_peer_that_leaves_during_a_write_is_no_error():
    script = """
import asyncio, socket, uvloop
log_as_service("operator")
async def main():
    loop = asyncio.get_running_loop()
    transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, socket.socketpair()[0])
    transport.abort()
    await asyncio.sleep(0)
    try:
        transport.write(b"late")
    except RuntimeError as error:
        for message in ("Fatal error on SSL protocol", "Exception in callback"):
            loop.call_exception_handler({"message": message, "exception": error})
    loop.call_exception_handler({"message": "Fatal error on SSL protocol", "exception": KeyError()})
uvloop.run(main())
"""
    callback, other = map(json.loads, logged(script))
    assert callback["message"] == "Exception in callback"
    assert other["exception"] == "KeyError"
