"""Where one installation's parts are, and what it is known by."""

import asyncio
import logging
from dataclasses import dataclass

from lorakeet_core.adapter import GROUP
from lorakeet_core.errors import Unreachable
from lorakeet_core.outage import Outage
from lorakeet_operator.kube.api import Api, Kind

CRDS = Kind("apiextensions.k8s.io", "v1", "customresourcedefinitions")
RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)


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


async def read_installation_id(api: Api) -> str:
    """The CRD's uid, which lasts exactly as long as the Adapters do. It tries until it has it."""
    outage = Outage(log, "reading the CRD")
    while True:
        try:
            crd = await api.call("GET", CRDS.path(None, f"adapters.{GROUP}"))
        except Unreachable as error:
            outage.begins(error)
            await asyncio.sleep(RETRY_SECONDS)
        else:
            outage.ends()
            return str(crd["metadata"]["uid"])
