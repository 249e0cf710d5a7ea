"""Writes the Adapter resource of one imported adapter."""

from dataclasses import dataclass

from lorakeet_cli.importing.yaml_text import yaml_text
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol.adapter import GROUP, VERSION, Adapter
from lorakeet_core.source_uris import S3
from lorakeet_core.storage.s3 import split_bucket_uri
from lorakeet_core.types import Json
from lorakeet_operator.local.old_names import Naming


@dataclass(frozen=True)
class Destination:
    """What all the Adapters of one import have in common."""

    namespace: str | None
    pool: str
    tokenizer: str


def adapter_document(
    naming: Naming, uri: str, version: str, secret: str | None, destination: Destination
) -> str:
    """Return one YAML document. Raises ValidationError or AdapterRefused for an unusable uri."""
    if uri.startswith(S3):
        split_bucket_uri(uri)
    metadata = {"name": naming.name}
    if destination.namespace:
        metadata["namespace"] = destination.namespace
    spec: Json = {"source": {"uri": uri, "version": version}}
    if secret and not uri.startswith("file:"):
        spec["source"]["secretRef"] = {"name": secret}
    if naming.aliases:
        spec["aliases"] = naming.aliases
    if destination.pool != DEFAULT_POOL:
        spec["pool"] = destination.pool
    if destination.tokenizer == "base":
        spec["tokenizer"] = "base"
    resource = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Adapter"}
    document = resource | {"metadata": metadata, "spec": spec}
    Adapter.model_validate(document)
    return f"---\n{yaml_text(document)}"
