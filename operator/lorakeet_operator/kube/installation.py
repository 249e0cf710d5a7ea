"""Where one installation's parts are."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Installation:
    identity: str
    """The operator's own pod."""
    namespace: str
    selector: str
    lease: str
    secret: str | None
    resync_seconds: float
    reads_secrets: bool = False
    """Whether it may list the Secrets that are labelled for sources, in every namespace."""
    overrides: str | None = None
    """The ConfigMap that keeps them."""
