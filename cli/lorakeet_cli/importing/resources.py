"""Writes Adapter resources as YAML that `lorakeet up` and kubectl read alike."""

import math
from dataclasses import dataclass

import yaml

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


class _Quoted(str):
    """kubectl would read a bare `1e5` or `y` as a number or a boolean, though PyYAML does not."""


class _Dumper(yaml.SafeDumper):
    def represent_quoted(self, text: _Quoted) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style='"')


_Dumper.add_representer(_Quoted, _Dumper.represent_quoted)


def adapter_document(
    naming: Naming, uri: str, version: str, secret: str | None, destination: Destination
) -> str:
    """Return one YAML document. Raises ValidationError or AdapterRefused for an unusable uri."""
    if uri.startswith(S3):
        split_bucket_uri(uri)
    metadata = {"name": _Quoted(naming.name)}
    if destination.namespace:
        metadata["namespace"] = _Quoted(destination.namespace)
    spec: Json = {"source": {"uri": _Quoted(uri), "version": _Quoted(version)}}
    if secret and not uri.startswith("file:"):
        spec["source"]["secretRef"] = {"name": _Quoted(secret)}
    if naming.aliases:
        spec["aliases"] = list(map(_Quoted, naming.aliases))
    if destination.pool != DEFAULT_POOL:
        spec["pool"] = _Quoted(destination.pool)
    if destination.tokenizer == "base":
        spec["tokenizer"] = "base"
    resource = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Adapter"}
    document = resource | {"metadata": metadata, "spec": spec}
    Adapter.model_validate(document)
    return yaml.dump(
        document,
        Dumper=_Dumper,
        allow_unicode=True,
        explicit_start=True,
        sort_keys=False,
        width=math.inf,
    )
