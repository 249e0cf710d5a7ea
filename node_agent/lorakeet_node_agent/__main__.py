"""Runs an agent as a child of `lorakeet up`, until its standard input closes."""

import logging
import os
import sys
import threading

from lorakeet_core.errors import EngineLost, SetupError
from lorakeet_core.runtime.gc import gc_paused
from lorakeet_core.telemetry.logs import log_to_terminal
from lorakeet_core.validation import validator
from lorakeet_node_agent.launch import Launch, Launched


def main() -> None:
    launch = validator(Launch).validate_json(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    log_to_terminal("agent", launch.name)
    # Standard output is kept for the answer: what libraries print goes to standard error.
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(launched: Launched) -> None:
        os.write(answers, validator(Launched).dump_json(launched) + b"\n")

    # The import comes only now, since torch takes seconds in which the parent may die.
    with gc_paused():
        from lorakeet_node_agent.main import serve

    try:
        serve(launch, lambda url: answer(Launched(url)))
    except (SetupError, OSError) as error:
        answer(Launched(error=str(error)))
        sys.exit(1)
    except EngineLost as error:
        logging.getLogger(__package__).error("%s", error)
        sys.exit(1)


def _exit_with_parent() -> None:
    """Exit when the pipe closes, as it does even on SIGKILL. All our files are crash-safe."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
