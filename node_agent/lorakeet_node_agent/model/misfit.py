"""Refuses an adapter that does not fit the base model, and names both models."""

from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet_core.errors import AdapterRefused, quoted


class Misfit(AdapterRefused):
    """An adapter's modules or shapes are not the base model's."""

    named_base: str | None = None
    """The base model that its config names."""

    def __init__(self, reason: str, fault: str) -> None:
        super().__init__(reason, f"{fault}. Was it trained on another base model?")


@contextmanager
def naming_both_models(pools_model: str) -> Iterator[None]:
    """Add the names to a `Misfit`. The code that reads an adapter knows only the model's shapes."""
    try:
        yield
    except Misfit as misfit:
        named = quoted(misfit.named_base, 200) if misfit.named_base else "none"
        names = f"Its config names {named}, and the pool runs {quoted(pools_model, 200)}"
        raise AdapterRefused(misfit.reason, f"{misfit} {names}") from None
