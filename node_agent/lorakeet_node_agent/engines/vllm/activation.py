"""Tells vLLM's plugin where a request's adapter comes on, and reads that back from KV events."""

from lorakeet_connector.messages import ACTIVATION
from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.types import Json


def activation_fields(activation: Activation | None) -> Json:
    """Return the fields to add to a request's body."""
    if activation is None:
        return {}
    revision = activation.revision
    return {"vllm_xargs": {ACTIVATION: [activation.position, revision.name, revision.digest]}}


def find_fork(event: Json) -> tuple[Activation | None, int]:
    """Return the activation that starts in a BlockStored event, and in which of its blocks."""
    for block, extra_keys in enumerate(event.get("extra_keys") or ()):
        for key in extra_keys or ():
            if isinstance(key, list) and key[:1] == [ACTIVATION]:
                _, position, name, digest = key
                return Activation(RevisionId(name, digest), position), block
    return None, 0
