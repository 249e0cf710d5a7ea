"""Text for a terminal."""

from lorakeet_core.logs import one_line


def say(text: str) -> None:
    print(one_line(text), flush=True)
