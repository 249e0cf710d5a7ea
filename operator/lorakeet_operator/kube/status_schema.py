"""An Adapter's `status` in Kubernetes. It is also all that one leader leaves to the next."""

from typing import Literal

from pydantic import AliasChoices, AwareDatetime, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from lorakeet_core.protocol.adapter import SUSPENDED


class Fields(BaseModel):
    """Unknown keys are passed over, since a newer operator may have written them."""

    # With `from_attributes`, a field also accepts the planner's dataclass of the same shape.
    model_config = ConfigDict(
        alias_generator=to_camel,
        frozen=True,
        populate_by_name=True,
        use_attribute_docstrings=True,
        from_attributes=True,
    )


class RefusalFields(Fields):
    reason: str = Field(validation_alias=AliasChoices("reason", "code"))
    """Why, in one stable word."""
    message: str
    """Why, in full."""


class NamedByFields(Fields):
    uri: str
    """The spec's source.uri."""
    version: str = ""
    """The spec's source.version."""


class SourceFields(Fields):
    pool: str
    """The pool that it was checked against."""
    uri: str
    """The source.uri that it was read from. A hash stands for any query."""
    version: str = ""
    """The source.version at the time."""
    own_tokenizer: str | None = None
    """How its tokenizer differs from the base model's, if it does."""
    tokenizer_refusal: RefusalFields | None = None
    """Why its own tokenizer cannot be used, if it cannot."""
    tokenizer: Literal["adapter", "base"] = "base"
    """Whose tokenizer it is served with."""
    base_model: str | None = None
    """The base model that its config names."""
    secret: str | None = None
    """The Secret for reading that uri."""
    named_by: NamedByFields | None = None
    """The source whose digest names it, if one does."""
    has_no_effect: bool | None = None
    """Whether its weights leave the base model's output as it is."""


class CandidateFields(Fields):
    revision: str
    """The digest of its files."""
    source: SourceFields
    """Where it came from."""


class CanaryFields(CandidateFields):
    percent: int = 0
    """Its share of conversations."""
    candidate: CandidateFields | None = None
    """A new canary that is being placed, to take over from this one."""


class WantedByFields(NamedByFields):
    pool: str
    """The spec's pool."""
    digest: str | None = None
    """The spec's source.digest."""


class PastFields(Fields):
    digest: str
    """The digest of its files. Set source.digest to one in the history to roll back."""
    uri: str
    """The source.uri that it was read from."""
    version: str = ""
    """The source.version at the time."""
    secret: str | None = None
    """The Secret for reading that uri."""


class RecallFields(PastFields):
    wanted_by: WantedByFields
    """The spec that asked for it."""


class FirstReadFields(Fields):
    wanted_by: WantedByFields
    """The spec that asked for it."""
    digest: str | None = None
    """The digest of the files. Only these may take traffic under this uri and version."""
    refusal: RefusalFields | None = None
    """Why the files are refused, if they are."""


class HistoryFields(PastFields):
    time: AwareDatetime
    """When it first began to serve."""
    copies: int = 0
    """How many of the adapter's agents have its files. The archive is not counted."""


class ConditionFields(Fields):
    type: str
    """Ready: the current spec answers. Serving: some revision does. Pinned: every replica is."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one stable word."""
    message: str = ""
    """Why, in full."""
    observed_generation: int = 0
    """The generation of the spec that it speaks of."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""


class StatusFields(Fields):
    """What the agents report. Only the operator writes it."""

    observed_generation: int = 0
    """The generation of the spec that this status speaks of."""
    revision: str | None = None
    """The digest of the files that are served."""
    short_revision: str | None = None
    """The start of that digest, for tables."""
    source: SourceFields | None = None
    """Where the served revision came from."""
    device_bytes: int | None = Field(default=None, json_schema_extra={"format": "int64"})
    """What the served revision takes of an agent's device, if its engine counts that."""
    extras_bytes: int | None = Field(default=None, json_schema_extra={"format": "int64"})
    """The part of that which is trained embeddings and other extras."""
    activated: bool | None = None
    """Whether it is an activated adapter."""
    candidate: CandidateFields | None = None
    """A new revision that is being placed, to take over from any served one."""
    first_read: FirstReadFields | None = None
    """What the spec's source held when it was first read, for as long as that cannot serve."""
    recall: RecallFields | None = None
    """A revision that is to take over once it is checked again, such as a promoted canary."""
    canary: CanaryFields | None = None
    """The revision that takes a share of the traffic."""
    canary_candidate: CandidateFields | None = None
    """A canary that is being placed, while there is no other."""
    canary_first_read: FirstReadFields | None = None
    """As firstRead, for the canary's source."""
    history: list[HistoryFields] = Field(default_factory=list)
    """The revisions that it has served, the present one first."""
    priority: int = 0
    """The priority in force: the spec's, or the namespace's cap."""
    agents: list[str] = Field(default_factory=list)
    """The agents that keep a checked copy. There are two or more if the pool has two."""
    replicas: int = 0
    """How many of the spec's replicas have a checked copy."""
    pinned_agents: list[str] = Field(default_factory=list)
    """The agents that have it pinned in a device slot."""
    pinned_replicas: int = 0
    """How many of the spec's replicas are pinned."""
    outranked_by: str | None = None
    """The Adapter, as namespace/name, that it lost a pin to."""
    conditions: list[ConditionFields] = Field(default_factory=list)
    """Ready, Serving and Pinned."""

    @property
    def candidate_digests(self) -> tuple[str, ...]:
        next_canary = self.canary.candidate if self.canary else None
        candidates = self.candidate, self.canary_candidate, next_canary
        return tuple(candidate.revision for candidate in candidates if candidate)

    @property
    def is_suspended(self) -> bool:
        serving = self.condition("Serving")
        return serving is not None and serving.reason == SUSPENDED

    def condition(self, kind: str) -> ConditionFields | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: str) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"
