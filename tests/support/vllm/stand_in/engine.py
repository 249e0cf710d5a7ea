"""Calls the connector's hooks as vLLM's scheduler and ranks do, over a model that only hashes.

A token's KV is a hash of its prefix and its adapter. A score is a hash of all the KV, so one wrong
byte shows.
"""

import asyncio
import pickle
import uuid
import zlib
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace

import numpy
import torch

from lorakeet_connector.activation import TokenMask, activation_of, block_extra_keys
from lorakeet_connector.connector import LorakeetConnector
from lorakeet_connector.purging import BlockTags
from support.vllm.stand_in import BLOCK_BYTES, BLOCK_TOKENS, BLOCKS

LAYERS = ["first", "second"]
Status = Enum("Status", "waiting loading running finished")


@dataclass
class Shape:
    ranks: int = 2
    order: str = "LBHNC"
    """The order in memory of layer, block, head, token and content."""
    kernel_blocks: int = 1
    """How many of its own blocks a kernel makes of each."""
    managers: tuple[str, ...] = ("FullAttentionManager",)
    backend: str = "ONE"
    rope: str = "default"
    max_model_len: int = 512
    on_failure: str = "recompute"
    hides_a_layer: bool = False
    """Whether the model keeps some of its KV where the connector does not see it."""
    has_connector: bool = True


@dataclass(eq=False)
class Request:
    request_id: str
    tokens: list[int]
    salt: str
    max_tokens: int
    kv_transfer_params: dict | None
    outputs: asyncio.Queue = field(default_factory=asyncio.Queue)
    output_token_ids: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    status: Status = Status.waiting
    cached: int = 0
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0
    num_preemptions: int = 0
    reply_params: dict | None = None
    adapter: int = 0
    sampling_params: SimpleNamespace = field(default_factory=SimpleNamespace)

    @property
    def req_id(self):
        return self.request_id

    @property
    def cache_salt(self):
        return self.salt

    @property
    def num_tokens(self):
        return len(self.tokens)

    @property
    def num_prompt_tokens(self):
        return self.num_tokens - self.num_output_tokens

    @property
    def num_output_tokens(self):
        return len(self.output_token_ids)

    def block_hash(self, index):
        end = (index + 1) * BLOCK_TOKENS
        keys = (("lora", self.adapter),) if self.adapter else None
        if activation := activation_of(self):
            keys = block_extra_keys(keys, activation, 0, end)
        return self.salt, keys, tuple(self.tokens[:end])

    def adapters_of_step(self):
        mask = TokenMask()
        none = SimpleNamespace(req_ids=[], num_computed_tokens=[])
        step = {"finished_req_ids": [], "scheduled_new_reqs": [self], "scheduled_cached_reqs": none}
        mask.begin_step(SimpleNamespace(**step))
        count = self.num_tokens - self.num_computed_tokens
        return mask.apply((self.adapter,) * count, [self.req_id], [count])


class Engine:
    def __init__(self, shape, sockets):
        self.shape = shape
        self.requests = {}
        self.loads = 0
        self._id = uuid.uuid4().hex
        self._users = Counter()
        self._free = list(range(BLOCKS))
        self._cached = {}
        self._tags = BlockTags()
        self._reports = Counter()
        self._memories = [self._allocate() for _ in range(shape.ranks)]
        self._scheduler = self._connector(sockets, 0)
        managers = [type(name, (), {"block_size": BLOCK_TOKENS})() for name in shape.managers]
        coordinator = SimpleNamespace(single_type_managers=managers)
        self._scheduler.bind_kv_cache_manager(SimpleNamespace(coordinator=coordinator))
        self._ranks = [self._connector(sockets, rank) for rank in range(shape.ranks)]
        for connector, memory in zip(self._ranks, self._memories, strict=True):
            connector.register_kv_caches(dict(zip(LAYERS, memory, strict=True)))

    @property
    def usage(self):
        return 1 - len(self._free) / BLOCKS

    def add(self, request):
        self._evict(self._tags.note_arrival(request, self.requests.values()))
        self.requests[request.request_id] = request

    def step(self):
        for request in list(self.requests.values()):
            if request.status == Status.waiting:
                self._admit(request)
        metadata = pickle.dumps(self._scheduler.build_connector_meta(None))
        for rank in self._ranks:
            rank.bind_connector_metadata(pickle.loads(metadata))
        for request in list(self.requests.values()):
            if request.status == Status.running:
                self._run(request)
        for rank in self._ranks:
            self._take_results(rank)

    def finish(self, request):
        if request.status == Status.finished:
            return
        is_loading = request.status == Status.loading
        request.status = Status.finished
        holds, params = self._scheduler.request_finished_all_groups(request, (request.blocks,))
        assert not (holds and is_loading), "vLLM would free its blocks twice"
        request.reply_params = params if self.shape.has_connector else None
        if not (holds or is_loading):
            self._remove(request)

    def _evict(self, blocks):
        self._cached = {key: b for key, b in self._cached.items() if b not in blocks}

    def _allocate(self):
        split = self.shape.kernel_blocks
        content = BLOCK_BYTES // (len(LAYERS) * 2 * BLOCK_TOKENS * 4 * self.shape.ranks)
        sizes = (len(LAYERS), BLOCKS * split, 2, BLOCK_TOKENS // split, content)
        order = ["LBHNC".index(axis) for axis in self.shape.order]
        return torch.empty_permuted(sizes, order, dtype=torch.int32).zero_()

    def _connector(self, sockets, rank):
        shape = self.shape
        backend = SimpleNamespace(get_name=lambda: shape.backend)
        layer = SimpleNamespace(get_attn_backend=lambda: backend)
        config = SimpleNamespace(
            kv_transfer_config=SimpleNamespace(
                kv_connector_extra_config={"sockets": sockets},
                engine_id=self._id,
                kv_role="kv_both",
                kv_load_failure_policy=shape.on_failure,
            ),
            parallel_config=SimpleNamespace(
                world_size=shape.ranks,
                rank=rank,
                decode_context_parallel_size=1,
                prefill_context_parallel_size=1,
            ),
            model_config=SimpleNamespace(
                dtype="float32",
                quantization=None,
                hf_overrides={},
                hf_text_config=SimpleNamespace(rope_parameters={"rope_type": shape.rope}),
                max_model_len=shape.max_model_len,
            ),
            cache_config=SimpleNamespace(cache_dtype="auto"),
            compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(LAYERS, layer)),
        )
        seen = LAYERS[: 1 if shape.hides_a_layer else None]
        stride = self._memories[0].stride(0) * 4
        cache = SimpleNamespace(
            num_blocks=BLOCKS,
            kv_cache_layout=shape.order,
            kv_cache_tensors=[SimpleNamespace(layers=seen, layer_stride=stride)],
            kv_cache_groups=[SimpleNamespace(layer_names=LAYERS)],
        )
        return LorakeetConnector(config, None, cache)

    def _admit(self, request):
        hits = []
        for index in range((request.num_tokens - 1) // BLOCK_TOKENS):
            if (block := self._cached.get(request.block_hash(index))) is None:
                break
            hits.append(block)
        local = len(hits) * BLOCK_TOKENS
        external, is_async = self._scheduler.get_num_new_matched_tokens(request, local)
        assert is_async == bool(external)
        spare = [block for block in self._free if block not in hits]
        fresh = -(-(request.num_tokens + request.max_tokens) // BLOCK_TOKENS) - len(hits)
        if fresh > len(spare):
            return
        request.blocks = hits + spare[:fresh]
        self._free = spare[fresh:]
        self._evict(spare[:fresh])
        self._users.update(request.blocks)
        blocks = SimpleNamespace(get_block_ids=lambda: (request.blocks,))
        self._scheduler.update_state_after_alloc(request, blocks, external)
        assert local + external < request.num_tokens
        self.loads += is_async
        request.cached = local + external
        request.num_computed_tokens = request.cached
        request.status = Status.loading if is_async else Status.running

    def _run(self, request):
        prefix = numpy.array(request.tokens, numpy.int32).cumsum()
        tokens = numpy.arange(request.num_tokens)
        kernel_tokens = BLOCK_TOKENS // self.shape.kernel_blocks
        slots = numpy.array(request.blocks)[tokens // BLOCK_TOKENS] * BLOCK_TOKENS
        blocks, offsets = divmod(slots + tokens % BLOCK_TOKENS, kernel_tokens)
        new = slice(request.num_computed_tokens, None)
        prefix[new] += request.adapters_of_step()
        score = 0
        for rank, memory in enumerate(self._memories):
            by_token = memory.numpy().transpose(1, 3, 0, 2, 4)
            places = numpy.arange(by_token[0, 0].size).reshape(by_token.shape[2:])
            values = prefix[new, None, None, None] * (rank + 2) + places
            by_token[blocks[new], offsets[new]] = values
            score = zlib.crc32(by_token[blocks, offsets].tobytes(), score)
        request.num_computed_tokens = request.num_tokens
        for index in range(request.num_tokens // BLOCK_TOKENS):
            self._cached.setdefault(request.block_hash(index), request.blocks[index])
        full = request.blocks[: request.num_tokens // BLOCK_TOKENS]
        self._evict(self._tags.note_cached(request, full))
        token = 2 + score % 250
        request.tokens.append(token)
        request.output_token_ids.append(token)
        if request.num_output_tokens == request.max_tokens:
            self.finish(request)
        request.outputs.put_nowait((token, -score / 2**22))

    def _take_results(self, rank):
        saved, loaded = rank.get_finished(set())
        invalid = rank.get_block_ids_with_load_errors()
        for request in self.requests.values():
            bad = [at * BLOCK_TOKENS for at, b in enumerate(request.blocks) if b in invalid]
            if bad and request.status == Status.loading:
                request.num_computed_tokens = min(request.num_computed_tokens, *bad)
        for name in (*saved, *loaded):
            request = self.requests[name]  # An unknown one ends vLLM's engine too.
            self._reports[name] += 1
            if self._reports[name] < len(self._ranks):
                continue
            del self._reports[name]
            self._scheduler.update_connector_output(
                SimpleNamespace(finished_sending=saved & {name})
            )
            if request.status == Status.finished:
                self._remove(request)
            elif request.num_computed_tokens:
                request.status = Status.running
            else:
                self._release(request)
                request.status = Status.waiting

    def _release(self, request):
        self._users.subtract(request.blocks)
        self._free += [block for block in reversed(request.blocks) if not self._users[block]]
        request.blocks = []

    def _remove(self, request):
        self._release(request)
        del self.requests[request.request_id]
