"""The Adapter resource: what a tenant writes, and the status that the operator reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from lorakeet_core.names import (
    DEFAULT_NAMESPACE,
    DEFAULT_POOL,
    LABEL_PATTERN,
    SUBDOMAIN_PATTERN,
    adapter_name,
    check_label,
    check_object_name,
    check_tenants,
)
from lorakeet_core.protocol.digests import DIGEST_PATTERN, is_digest
from lorakeet_core.validation import Schema

GROUP = "lorakeet.dev"
VERSION = "v1alpha1"
MAX_URI_LENGTH = 4096
LOWEST_PRIORITY = -1000
# The reason of each condition that `spec.suspend` makes false.
SUSPENDED = "Suspended"
_OTHER_METADATA = {
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "labels",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
}


def _text_schema(max_length: int, pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "maxLength": max_length, "pattern": f"^{pattern}$"})


def _check_digest(text: str) -> str:
    if not is_digest(text):
        raise ValueError("should be a whole digest: sha256: and 64 hexadecimal digits")
    return text


Label = Annotated[str, AfterValidator(check_label), _text_schema(63, LABEL_PATTERN)]
Tenants = Annotated[str, AfterValidator(check_tenants), _text_schema(63, rf"(\*|{LABEL_PATTERN})")]
ObjectName = Annotated[str, AfterValidator(check_object_name), _text_schema(253, SUBDOMAIN_PATTERN)]
Digest = Annotated[str, AfterValidator(_check_digest), _text_schema(71, DIGEST_PATTERN)]
Alias = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]
Priority = Annotated[int, Field(ge=LOWEST_PRIORITY, le=1000)]


class SecretRef(Schema):
    name: ObjectName
    """A Secret in the same namespace, with the label lorakeet.dev/secret=source."""


class Source(Schema):
    uri: str = Field(min_length=1, max_length=MAX_URI_LENGTH, pattern=r"^[^\x00-\x1f]*$")
    """What PEFT saved: hf://ORG/REPO, s3://BUCKET/PREFIX, https://HOST/A.tar.gz or file:///PATH."""
    version: str = Field(default="", max_length=256)
    """Free text. Set a new one to read the uri again."""
    digest: Digest | None = None
    """Serve exactly this revision: one in status.history, or else the one that the uri has."""
    secret_ref: SecretRef | None = None
    """Credentials for the uri. Changing them makes no new revision."""


class Canary(Schema):
    source: Source
    """The files to try. To promote them, copy this to spec.source and remove the canary."""
    percent: int = Field(default=0, ge=0, le=100)
    """Its share of conversations. The header x-lorakeet-side: canary always reaches it."""


class AdapterSpec(Schema):
    pool: Label = DEFAULT_POOL
    """The pool whose base model this adapter was trained on."""
    source: Source
    """The files to serve. Changing it makes a new revision, and nothing else does."""
    pinned: bool = False
    """Keep the adapter in a device slot."""
    priority: Priority = 0
    """Higher wins a pin, and is evicted later."""
    replicas: int = Field(default=1, ge=1, le=10_000)
    """Agents that have it checked on disk and, if it is pinned, in a device slot."""
    canary: Canary | None = None
    """A second revision, which takes a share of the traffic."""
    tokenizer: Literal["adapter", "base"] = "adapter"
    """`base` ignores the tokenizer and chat template in the adapter's folder."""
    aliases: list[Alias] = Field(default_factory=list, max_length=32)
    """More model names for it, for callers of this namespace."""
    shared_with: list[Tenants] = Field(default_factory=list, max_length=256)
    """Other namespaces that may call it, as NAMESPACE/NAME, or "*" for all."""
    suspend: bool = False
    """Answer its requests with a 403, and give up its pins. It keeps its revision and history."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.canary.source) if self.canary else (self.source,)

    def with_uris(self, change: Callable[[str], str]) -> "AdapterSpec":
        """Return a copy with `change` applied to each source's uri. Raises ValidationError."""

        def changed(source: Source) -> Source:
            return Source.model_validate(
                source.model_dump(by_alias=True) | {"uri": change(source.uri)}
            )

        canary = self.canary
        if canary:
            canary = canary.model_copy(update={"source": changed(canary.source)})
        return self.model_copy(update={"source": changed(self.source), "canary": canary})


class Metadata(Schema):
    name: ObjectName
    namespace: Label = DEFAULT_NAMESPACE

    @model_validator(mode="before")
    @classmethod
    def _drop_what_kubernetes_owns(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key not in _OTHER_METADATA}

    @property
    def full_name(self) -> str:
        return adapter_name(self.namespace, self.name)


class Adapter(Schema):
    api_version: Literal["lorakeet.dev/v1alpha1"]
    kind: Literal["Adapter"]
    metadata: Metadata
    spec: AdapterSpec
    status: Any = None
    """Present in an exported object, and never read: the operator writes its own."""


@dataclass(frozen=True)
class Condition:
    """A Kubernetes condition, whose status is True if it `holds`."""

    holds: bool
    reason: str
    message: str = ""


@dataclass(frozen=True)
class PastRevision:
    """An entry of an Adapter's history, with the source that its files were read from."""

    digest: str
    uri: str
    version: str = ""
    secret: str | None = None
    time: float = 0.0
    """The Unix time at which the revision first began to serve."""


@dataclass(frozen=True)
class AdapterStatus:
    ready: Condition
    """Holds when the revision that the current spec asks for answers requests."""
    serving: Condition
    """Holds when any revision answers requests, even an earlier one."""
    pinned: Condition
    observed_generation: int = 0
    revision: str | None = None
    agents: tuple[str, ...] = ()
    """The agents that have the revision checked on disk."""
    pinned_replicas: int = 0
    settled: bool = True
    """Whether the adapter is ready or refused, so that waiting will change nothing."""
    priority: int = 0
    """The priority that counts: the spec's, or the namespace's cap if that is lower."""
    pinned_agents: tuple[str, ...] = ()
    canary_revision: str | None = None
    history_copies: tuple[int, ...] = ()
    """For each entry of the history, how many of the adapter's agents have its files."""
    device_bytes: int | None = None
    """What the revision takes of a device, if that is known and its engine counts it."""
    activated: bool = False
    """Whether the revision is an activated adapter."""

    @property
    def is_suspended(self) -> bool:
        return self.serving.reason == SUSPENDED

    @property
    def readiness(self) -> Literal["ready", "suspended", "not_ready"]:
        """A suspended adapter needs no attention, unless its spec cannot be read."""
        if self.ready.holds:
            return "ready"
        return "suspended" if self.ready.reason == SUSPENDED else "not_ready"

    @property
    def conditions(self) -> dict[str, Condition]:
        return {"Ready": self.ready, "Serving": self.serving, "Pinned": self.pinned}

    @property
    def pin_state(self) -> Literal["none", "pinned", "pending", "unmet"]:
        pin = self.pinned
        if pin.holds:
            return "pinned"
        if pin.reason in ("NotRequested", SUSPENDED):
            return "none"
        is_under_way = pin.reason == "Pinning" or (pin.reason == "NoRevision" and not self.settled)
        return "pending" if is_under_way else "unmet"

    @property
    def notes(self) -> str:
        """Say why the adapter is not ready, or else what its owner should know."""
        pin = self.pinned.message if self.ready.holds else ""
        return "; ".join(filter(None, (self.ready.message, pin)))
