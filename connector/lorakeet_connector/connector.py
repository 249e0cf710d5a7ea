"""vLLM's hooks. Its scheduler has one instance of the connector, and each of its ranks another.

The agent looks a prompt up before it sends it, so the scheduler waits for nobody. It only passes
each load and save to the ranks, which announce them to the agent and copy what it says.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from lorakeet_connector import layout
from lorakeet_connector.copier import Copier
from lorakeet_connector.link import AgentLink
from lorakeet_connector.messages import SOCKETS, STORED_TOKENS, TICKET, VERSION, Hello, Load, Save


@dataclass
class Transfers(KVConnectorMetadata):
    transfers: list[Load | Save]


class LorakeetConnector(KVConnectorBase_V1, SupportsHMA):
    """With `SupportsHMA`, a model whose cache the tiers cannot hold runs as it would without."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        folder = Path(vllm_config.kv_transfer_config.kv_connector_extra_config["sockets"])
        ranks = range(vllm_config.parallel_config.world_size)
        self._sockets = [folder.absolute() / f"kv-{rank}" for rank in ranks]
        self._transfers: list[Load | Save] = []
        self._loaded: set[str] = set()
        self._saving: set[str] = set()
        self._unfilled_blocks: set[int] = set()
        self._link: AgentLink

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    # The scheduler calls these.

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        # vLLM asks again after a load that failed, and a second offer would make that a loop.
        if request.request_id in self._loaded or request.num_preemptions:
            return 0, False
        tokens = _stored_tokens(request) - num_computed_tokens
        # A load takes a step or two, which a part of one block is not worth.
        return (tokens, True) if tokens >= self._block_tokens else (0, False)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            stored = _stored_tokens(request)
            start = (stored - num_external_tokens) // self._block_tokens
            end = -(-stored // self._block_tokens)
            targets = blocks.get_block_ids()[0][start:end]
            ticket = request.kv_transfer_params[TICKET]
            self._transfers.append(Load(request.request_id, ticket, targets, start))
            self._loaded.add(request.request_id)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._loaded.discard(request.request_id)
        params = request.kv_transfer_params or {}
        if SOCKETS in params:
            return False, {SOCKETS: list(map(str, self._sockets))}
        # A request with no token yet may still be loading, and vLLM frees it when that ends.
        if TICKET not in params or not request.num_output_tokens:
            return False, None
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        if request.status == RequestStatus.FINISHED_ERROR:
            computed = 0
        full = max(min(computed, request.num_tokens - 1), 0) // self._block_tokens
        reply = list(request.output_token_ids)
        self._transfers.append(Save(request.request_id, params[TICKET], block_ids[0][:full], reply))
        self._saving.add(request.request_id)
        return True, None

    def build_connector_meta(self, scheduler_output: object) -> Transfers:
        transfers = self._transfers
        self._transfers = []
        return Transfers(transfers)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._saving.difference_update(connector_output.finished_sending or ())

    def has_pending_block_frees(self) -> bool:
        """Return whether a save will free blocks soon, in which case vLLM preempts nothing."""
        return bool(self._saving)

    @property
    def _block_tokens(self) -> int:
        return int(self._kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size)

    # Each rank calls these.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config = self._vllm_config
        cache = self._kv_cache_config
        try:
            layout.check(config, cache)
            views = layout.block_views(cache, kv_caches)
            copier = Copier(views)
            identity = layout.describe(config, cache, views)
            hello = Hello(VERSION, self._block_tokens, copier.block_bytes, identity)
        except Exception as error:  # vLLM serves all the same, and the agent reports the cause.
            is_known = isinstance(error, layout.UnsupportedCache)
            fault = str(error) if is_known else f"the connector does not fit this vLLM: {error!r}"
            copier = Copier([])
            hello = Hello(VERSION, fault=fault)
        self._link = AgentLink(self._sockets[config.parallel_config.rank], hello, copier)

    def bind_connector_metadata(self, connector_metadata: Transfers) -> None:
        super().bind_connector_metadata(connector_metadata)
        # `start_load_kv` comes after the forward pass, which the copies can overlap from here.
        if connector_metadata.transfers:
            self._link.announce(connector_metadata.transfers)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        saved: set[str] = set()
        loaded: set[str] = set()
        while self._link.ended:
            transfer, filled = self._link.ended.popleft()
            if isinstance(transfer, Load):
                loaded.add(transfer.request)
                self._unfilled_blocks.update(transfer.blocks[filled:])
            else:
                saved.add(transfer.request)
        return saved, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        unfilled = self._unfilled_blocks
        self._unfilled_blocks = set()
        return unfilled

    def start_load_kv(self, *args: object, **kwargs: object) -> None:
        """Do nothing here or in the next three hooks, since no copy is part of a step."""

    def wait_for_layer_load(self, *args: object, **kwargs: object) -> None:
        pass

    def save_kv_layer(self, *args: object, **kwargs: object) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


def _stored_tokens(request: Request) -> int:
    return int((request.kv_transfer_params or {}).get(STORED_TOKENS, 0))
