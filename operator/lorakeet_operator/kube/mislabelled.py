"""Finds Secrets that seem meant for Lorakeet, but whose label keeps them from being read.

Only metadata is asked for, and only of Secrets that have a label of ours. Of any others, only the
names are listed, since `kubectl apply` copies a Secret's data into an annotation.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from typing import Any, TypeVar

import msgspec

from lorakeet_core.catalog.api_keys import API_KEY, SELECTOR
from lorakeet_core.config.secrets import LABEL, SOURCE
from lorakeet_core.errors import Unreachable, quoted
from lorakeet_core.names import EVERY_TENANT, namespace_of
from lorakeet_core.protocol.catalog import Problem
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.kube.client import SECRETS, Api
from lorakeet_operator.local.key_hints import is_named_for_keys
from lorakeet_operator.reconciler import Reconciler

# A selector cannot match part of a label's key, so the likely slips are listed.
WRONG_KEYS = (
    "lorakeet.dev/secrets",
    "lorakeet.dev/api-key",
    "lorakeet.io/secret",
    "lorakeet/secret",
)
# Each namespace costs a call, and no tenant's Secrets may fill the catalog.
MAX_NAMESPACES = 100
MAX_PROBLEMS_EACH = 3
_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Metadata(msgspec.Struct):
    namespace: str
    name: str
    labels: dict[str, str]


class _Item(msgspec.Struct):
    metadata: _Metadata


class _MetadataList(msgspec.Struct):
    items: list[_Item] | None = None


class _Row(msgspec.Struct):
    cells: list[Any]


class _Table(msgspec.Struct):
    rows: list[_Row] | None = None


async def report_mislabelled(api: Api, reconciler: Reconciler, seconds: float) -> None:
    """Keep the reconciler's problems up to date with such Secrets, until cancelled."""
    outage = OutageLog(log, "looking for mislabelled Secrets")
    inputs = reconciler.inputs
    while True:
        try:
            problems = await find_mislabelled(api, _keyless_tenants(reconciler))
        except Unreachable as error:
            outage.begins(error)
        else:
            outage.ends()
            for problem in set(problems).difference(inputs.problems):
                log.warning("%s: %s", problem.where, problem.message)
            if problems != inputs.problems:
                inputs.problems = problems
                reconciler.enqueue()
        await asyncio.sleep(seconds)


async def find_mislabelled(api: Api, keyless: Iterable[str]) -> list[Problem]:
    """Look for wrong labels everywhere, and for telling names in the namespaces `keyless`."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    async for secret, key in _wrongly_labelled(api):
        found[secret.namespace][secret.name] = (
            f"it is not read, since its label {key}={quoted(secret.labels[key])} should be "
            f"{SELECTOR} or {LABEL}={SOURCE}"
        )
    for namespace in keyless:
        for name in filter(is_named_for_keys, await _unlabelled_names(api, namespace)):
            hint = (
                f"namespace {namespace} has no API key. If this Secret holds some, give it the "
                f"label {SELECTOR}: an annotation or another spelling does not count"
            )
            found[namespace].setdefault(name, hint)
    return [
        Problem(f"the Secret {namespace}/{name}", message)
        for namespace, own in sorted(found.items())[:MAX_NAMESPACES]
        for name, message in sorted(own.items())[:MAX_PROBLEMS_EACH]
    ]


def _keyless_tenants(reconciler: Reconciler) -> list[str]:
    """Return the namespaces that use Lorakeet, and need a key that they do not have."""
    settings = reconciler.settings
    if not settings.auth.require_keys:
        return []
    tenants = {*map(namespace_of, reconciler.inputs.adapters), *settings.tenants} - {EVERY_TENANT}
    return sorted(tenants.difference(map(namespace_of, reconciler.inputs.keys)))[:MAX_NAMESPACES]


async def _wrongly_labelled(api: Api) -> AsyncIterator[tuple[_Metadata, str]]:
    for key in (LABEL, *WRONG_KEYS):
        query = {"labelSelector": f"{key},{LABEL} notin ({API_KEY},{SOURCE})"}
        listed = await _list(api, _MetadataList, _METADATA, None, query)
        for item in listed.items or ():
            yield item.metadata, key


async def _unlabelled_names(api: Api, namespace: str) -> list[str]:
    query = {"labelSelector": f"!{LABEL}", "fieldSelector": "type=Opaque", "includeObject": "None"}
    table = await _list(api, _Table, _TABLE, namespace, query)
    return [row.cells[0] for row in table.rows or ()]


async def _list(
    api: Api, kind: type[T], form: str, namespace: str | None, query: dict[str, str]
) -> T:
    # With version 0, the API server answers from its cache and does not search etcd.
    query = query | {"resourceVersion": "0"}
    return await api.call_for(kind, "GET", SECRETS.path(namespace), query=query, accept=form)
