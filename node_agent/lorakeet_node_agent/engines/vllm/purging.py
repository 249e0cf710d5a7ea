"""Has the plugin evict purged tenants' blocks from vLLM's device."""

from hashlib import sha256

from lorakeet_connector.messages import PURGE
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.purges import Purges, Tenancy
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.vllm.client import completion_body

NO_PLUGIN = (
    "its vLLM lacks the plugin, so blocks on the device stay until they are overwritten or vLLM "
    "restarts. No request can hit them"
)


def tag_of(tenancy: Tenancy) -> str:
    """Return what ends a request's cache salt, which has too little room for a tenant's name."""
    return f"{sha256(tenancy.tenant.encode()).hexdigest()[:24]}-{tenancy.purge}"


def purge_body(model: str, purges: Purges) -> Json:
    """Return a request of one token. The blocks are evicted as it reaches vLLM's scheduler."""
    tags = [tag_of(purges.current(tenant)) for tenant in purges.ids]
    body = completion_body(model, [0], SamplingParams(max_tokens=1), "lorakeet")
    return body | {"vllm_xargs": {PURGE: tags}}
