"""vLLM's hooks. Its scheduler has one instance of the connector, and each of its ranks another.

The agent looks a prompt up before it sends it, so the scheduler waits for nobody. It only passes
each load and save to the ranks, which announce them to the agent and copy what it says.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from lorakeet_connector import layout
from lorakeet_connector.copier import Copier
from lorakeet_connector.link import AgentLink
from lorakeet_connector.messages import (
    DESCRIBE,
    STORED_TOKENS,
    TICKET,
    VERSION,
    Description,
    Hello,
    Load,
    Save,
)

# A name that a later vLLM moves would otherwise keep it from starting.
if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request


@dataclass
class Transfers(KVConnectorMetadata):
    transfers: list[Load | Save]


class LorakeetConnector(KVConnectorBase_V1, SupportsHMA):
    """With `SupportsHMA`, a model whose cache the tiers cannot hold runs as it would without."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        folder = Path(transfer.kv_connector_extra_config["sockets"]).absolute()
        ranks = range(vllm_config.parallel_config.world_size)
        # Several servers on one machine may share the folder.
        self._sockets = [folder / f"kv-{transfer.engine_id[:8]}-{rank}" for rank in ranks]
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
        tokens = self._stored_tokens(request) - num_computed_tokens
        # A load takes a step or two, which a part of one block is not worth.
        return (tokens, True) if tokens >= max(self._block_tokens, 1) else (0, False)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            stored = self._stored_tokens(request)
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
        if DESCRIBE in params:
            return False, {DESCRIBE: msgspec.to_builtins(self._description)}
        # A request with no token yet may still be loading, and vLLM frees it when that ends.
        if not self._has_ticket(request) or not request.num_output_tokens:
            return False, None
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        if request.status.name == "FINISHED_ERROR":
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
        return self._description.block_tokens

    @cached_property
    def _description(self) -> Description:
        try:
            managers = self._kv_cache_manager.coordinator.single_type_managers
            layout.check(self._vllm_config, managers)
            return Description(list(map(str, self._sockets)), managers[0].block_size)
        except Exception as error:  # vLLM serves all the same, and the agent reports the cause.
            return Description(fault=layout.cause_of(error))

    def _has_ticket(self, request: Request) -> bool:
        ticket = (request.kv_transfer_params or {}).get(TICKET)
        return isinstance(ticket, str) and not self._description.fault

    def _stored_tokens(self, request: Request) -> int:
        """Return the request's claim, or 0 for one that would fail an assertion of vLLM's."""
        tokens = self._has_ticket(request) and request.kv_transfer_params.get(STORED_TOKENS)
        return tokens if type(tokens) is int and tokens < request.num_prompt_tokens else 0

    # Each rank calls these.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config = self._vllm_config
        cache = self._kv_cache_config
        try:
            views = layout.block_views(cache, kv_caches)
            copier = Copier(views)
            identity = layout.describe(config, cache, views)
            hello = Hello(VERSION, copier.block_bytes, identity)
        except Exception as error:
            copier = Copier([])
            hello = Hello(VERSION, fault=layout.cause_of(error))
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
