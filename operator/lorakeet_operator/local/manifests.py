"""Reads the Adapters, and the Secrets for sources and API keys, that one YAML file holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorakeet_core.catalog.api_keys import API_KEY, KeySecret, read_keys
from lorakeet_core.config.secrets import LABEL, SOURCE, Secret, read_secret, secret_purpose
from lorakeet_core.config.yaml_files import YamlError, load_document, read_text, split_documents
from lorakeet_core.protocol.adapter import GROUP, MAX_URI_LENGTH, Adapter, AdapterSpec, Metadata
from lorakeet_core.source_uris import absolute_uri, public_uri
from lorakeet_core.validation import explain
from lorakeet_operator.local import key_hints

_RESOURCE_KEYS = ("apiVersion", "kind", "metadata", "spec")


@dataclass(frozen=True)
class Manifest:
    """One Adapter or Secret of a YAML file, or the problem that keeps it from being read."""

    name: str | None
    """Its `namespace/name`, or None if the document is too broken to tell."""
    spec: AdapterSpec | None = None
    problem: str = ""
    parsed: bool = True
    """Whether it is valid YAML. If not, the text may hold more Adapters than the one it names."""
    secret: Secret | None = field(default=None, repr=False)
    """Its values, if it is a Secret for sources."""
    keys: KeySecret | None = None
    """Its API keys, if it is a Secret of keys or seems meant as one."""
    text: str = field(default="", repr=False)
    """The text of its whole YAML document."""


Documents = dict[str, list[Manifest]]
"""The manifests of each of a file's faultless documents, by its text."""


def read_manifests(path: Path, parsed: Documents | None = None) -> list[Manifest]:
    """Read a file. What is in `parsed` is not parsed again, and `parsed` is brought up to date."""
    manifests = _read_documents(path, {} if parsed is None else parsed)
    if key_hints.is_named_for_keys(path.name) and not any(
        m.name or m.keys is not None for m in manifests
    ):
        # A failed export leaves an empty file, and some people list bare keys.
        problem = f"it is named for keys, but has no Secret with the label `{LABEL}: {API_KEY}`"
        return [Manifest(None, problem=problem, keys={})]
    return manifests


def _read_documents(path: Path, parsed: Documents) -> list[Manifest]:
    try:
        text = read_text(path)
    except YamlError as error:
        return [
            Manifest(
                None, problem=str(error), keys={} if key_hints.file_looks_like_keys(path) else None
            )
        ]
    manifests = []
    before = parsed.copy()
    parsed.clear()
    for line, document in split_documents(text):
        found = before.get(document) or _parse_document(document, path.parent, line)
        manifests += found
        if all(map(_follows_from_its_text, found)):
            parsed[document] = found
    return manifests


def _follows_from_its_text(manifest: Manifest) -> bool:
    # A problem names its line, and what looks like a mistyped URI may yet turn out to be a folder.
    sources = manifest.spec.sources if manifest.spec else ()
    return not manifest.problem and all("://" in source.uri for source in sources)


def _parse_document(document: str, folder: Path, line: int) -> list[Manifest]:
    try:
        content = load_document(document, line)
    except YamlError as error:
        return [_unparsed(document, line, error)]
    return [replace(_manifest(item, folder, line), text=document) for item in _resources(content)]


def read_misnamed(path: Path) -> list[Manifest]:
    """Check a file that is not named as YAML for signs that it was meant to give API keys."""
    problem = "it seems to hold API keys, but only files named .yaml or .yml are read"
    return (
        [Manifest(None, problem=problem, keys={})] if key_hints.file_looks_like_keys(path) else []
    )


def _unparsed(document: str, line: int, error: YamlError) -> Manifest:
    document = document.replace("\0", "")  # UTF-16 with no byte order mark is full of them.
    # The parser quotes what it cannot read, which may be a credential.
    is_secret = re.search(r"kind\W+Secret\b|\bstringData\b", document)
    problem = f"not valid YAML: {f'the Secret at line {line}' if is_secret else error}"
    is_for_keys = (is_secret or LABEL in document) and key_hints.text_looks_like_keys(document)
    keys: KeySecret | None = {} if is_for_keys else None
    return Manifest(_salvage_name(document), problem=problem, parsed=False, keys=keys)


def _resources(content: object) -> Iterator[object]:
    """Yield what may be meant for Lorakeet, and pass over other resources and other YAML."""
    items = content if isinstance(content, list) else [content]
    if isinstance(content, dict) and content.get("kind") in ("List", "AdapterList", "SecretList"):
        items = content["items"] if isinstance(content.get("items"), list) else []
    for item in items:
        if not isinstance(item, dict):
            if item is not None and item is content:
                yield item  # A bare word is most likely a file that was cut short.
        elif _is_ours(item) or secret_purpose(item) or key_hints.resource_looks_like_keys(item):
            yield item


def _is_ours(item: dict[Any, Any]) -> bool:
    api_version = item.get("apiVersion")
    kind = item.get("kind")
    if isinstance(api_version, str) and isinstance(kind, str):
        return api_version.startswith(GROUP) or kind == "Adapter"
    return any(key in item for key in _RESOURCE_KEYS)


def _manifest(item: object, folder: Path, line: int) -> Manifest:
    if isinstance(item, dict) and secret_purpose(item):
        return _secret(item, line)
    if isinstance(item, dict) and key_hints.resource_looks_like_keys(item):
        problem = (
            f"the Secret at line {line} seems meant for API keys, which need `kind: Secret` and "
            f"the label `{LABEL}: {API_KEY}` under `metadata.labels`"
        )
        return Manifest(None, problem=problem, keys={})
    try:
        adapter = Adapter.model_validate(item)
        spec = adapter.spec.with_uris(lambda uri: absolute_uri(uri, folder))
    except ValidationError as error:
        name = _full_name(item.get("metadata")) if isinstance(item, dict) else None
        return Manifest(name, problem=f"the document at line {line}: {explain(error)}")
    return Manifest(adapter.metadata.full_name, spec)


def _secret(item: dict[Any, Any], line: int) -> Manifest:
    use = secret_purpose(item)
    name = _full_name(item["metadata"])
    where = f"the Secret at line {line}"
    lost: KeySecret | None = {} if key_hints.resource_looks_like_keys(item) else None
    if use not in (SOURCE, API_KEY):
        problem = f"{where}: its label {LABEL} should be {SOURCE} or {API_KEY}"
        return Manifest(None, problem=problem, keys=lost)
    if name is None:
        return Manifest(None, problem=f"{where} has no valid name", keys=lost)
    if use == API_KEY:
        return Manifest(name, keys=read_keys(item))
    return Manifest(name, secret=read_secret(item))


def _full_name(metadata: object) -> str | None:
    try:
        return Metadata.model_validate(metadata).full_name
    except ValidationError:
        return None


def _salvage_name(document: str) -> str | None:
    """Return the name in a document that does not parse, if its `metadata` does on its own."""
    block = re.search(r"(?m)^metadata:.*\n(?:[ #].*\n?|\n)*", document)
    if not block or not re.search(rf"(?m)^(?:kind:.*Adapter|apiVersion:.*{GROUP})", document):
        return None
    try:
        return _full_name(load_document(block[0])["metadata"])
    except (YamlError, LookupError, TypeError):
        return None


def public_spec(spec: AdapterSpec) -> AdapterSpec:
    """Return the spec as it is saved, with no credential in any uri."""
    if all(public_uri(source.uri) == source.uri for source in spec.sources):
        return spec
    return spec.with_uris(lambda uri: public_uri(uri)[:MAX_URI_LENGTH])
