"""The few names that the connector imports from vLLM. `make test-vllm` has the real ones."""

import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace


class KVConnectorBase_V1:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config = vllm_config
        self._kv_cache_config = kv_cache_config

    def bind_connector_metadata(self, connector_metadata):
        self._connector_metadata = connector_metadata


@dataclass
class Spec:
    block_size: int


SPECS = {
    name: type(name, (Spec,), {})
    for name in ("FullAttentionSpec", "MambaSpec", "SlidingWindowSpec")
}


def install():
    def empty(*names):
        return {name: type(name, (), {}) for name in names}

    hooks = empty("KVConnectorMetadata", "KVConnectorRole", "SupportsHMA")
    specs = SPECS | empty("KVCacheConfig") | {"iter_layer_specs": lambda spec: (spec,)}
    statuses = SimpleNamespace(FINISHED_ERROR="error")
    modules = {
        "vllm": {"__version__": "0.32.0"},
        "vllm.config": empty("VllmConfig"),
        "vllm.distributed.kv_transfer.kv_connector.v1.base": hooks
        | {"KVConnectorBase_V1": KVConnectorBase_V1},
        "vllm.v1.core.kv_cache_manager": empty("KVCacheBlocks"),
        "vllm.v1.kv_cache_interface": specs,
        "vllm.v1.outputs": empty("KVConnectorOutput"),
        "vllm.v1.request": empty("Request") | {"RequestStatus": statuses},
    }
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
