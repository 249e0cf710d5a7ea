"""The few names that the connector imports from vLLM. `make test-vllm` has the real ones."""

import sys
from types import ModuleType, SimpleNamespace


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config

    def bind_kv_cache_manager(self, kv_cache_manager):
        self._kv_cache_manager = kv_cache_manager

    def bind_connector_metadata(self, connector_metadata):
        self._connector_metadata = connector_metadata


def install():
    base = ModuleType("vllm.distributed.kv_transfer.kv_connector.v1.base")
    base.KVConnectorBase_V1 = KVConnectorBase_V1
    base.KVConnectorMetadata = type("KVConnectorMetadata", (), {})
    base.SupportsHMA = type("SupportsHMA", (), {})
    sys.modules[base.__name__] = base
    sys.modules["vllm"] = SimpleNamespace(__version__="0.32.0")
