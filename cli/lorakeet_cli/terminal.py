"""Text for a terminal."""


def one_line(text: str) -> str:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def say(text: str) -> None:
    print(one_line(text), flush=True)
