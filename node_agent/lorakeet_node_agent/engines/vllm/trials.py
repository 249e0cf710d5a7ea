"""Small requests and adapters that show what a vLLM really does."""

import asyncio
import math
import secrets
import shutil
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.protocol.generate import LogitsParams, Output, SamplingParams
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.vllm.activation import activation_fields
from lorakeet_node_agent.engines.vllm.adapters import plain_lora
from lorakeet_node_agent.engines.vllm.client import (
    VllmClient,
    VllmError,
    completion_body,
    generate,
    whole_reply,
)
from lorakeet_node_agent.engines.vllm.kv_events import KvEvents
from lorakeet_node_agent.model.config import ModelShapes
from lorakeet_node_agent.model.layout import module_name
from lorakeet_node_agent.model.peft.adapter import Lora

EVENT_TRIES = 10
EVENT_SECONDS = 0.5
_PROMPT = list(range(8))
_SALT = "lorakeet"
_LONG_REPLY = 500
_SCORED = SamplingParams(max_tokens=1, logits_params=LogitsParams(logprobs=5))
_LEAST_EFFECT = 0.02
# In bfloat16, rounding moves a real model's scores as much as a weak adapter on one token does.
_ACTIVATED_STRENGTH = 4.0


@dataclass(eq=False)
class Trials:
    _client: VllmClient
    _base: str
    _shapes: ModelShapes
    _folder: Path

    async def load_rank(self, rank: int) -> None:
        """Load and run an adapter of this rank, or raise `VllmError`."""
        async with self._adapter("rank", ["q_proj"], rank, layers=1) as name:
            await self._scores(name)

    async def applied_modules(self) -> frozenset[str]:
        """Return the modules where LoRA has an effect. vLLM loads it on others, and ignores it."""
        unadapted = await self._scores(self._base)
        applied = set()
        layout = self._shapes.layout
        for module in dict.fromkeys(map(module_name, layout.modules)):
            with suppress(VllmError):
                async with self._adapter(module, [module]) as name:
                    if await self._scores(name) != unadapted:
                        applied.add(module)
        if not applied:
            raise SetupError(
                "it loads adapters and applies none: start it with --config-format=hf, "
                "and with no override of the model's architecture"
            )
        return frozenset(applied)

    async def reports_cached_tokens(self) -> bool:
        sampling = SamplingParams(max_tokens=2, temperature=1.0, top_p=0.9)
        body = completion_body(self._base, _PROMPT, sampling, _SALT)
        events = [event async for event in self._client.complete(body)]
        return "prompt_tokens_details" in events[-1]["usage"]

    async def can_mix(self, slots: int, max_model_len: int) -> bool:
        """Return whether the base model may share a batch with adapters.

        Without the plugin, the CPU build gives it the adapter of the last slot,
        so every slot is given the same one.
        """
        unadapted = await self._scores(self._base)
        async with AsyncExitStack() as loaded:
            for slot in range(slots):
                adapter = self._adapter(f"slot-{slot}", ["q_proj"], strength=1.0)
                name = await loaded.enter_async_context(adapter)
            adapted = await self._scores(name)
            sampling = SamplingParams(min(_LONG_REPLY, max_model_len - len(_PROMPT)))
            body = completion_body(name, _PROMPT, sampling, _SALT)
            async with aclosing(generate(self._client, body)) as outputs:
                await anext(outputs)
                ending = asyncio.create_task(_read_out(outputs))
                try:
                    mixed = await self._scores(self._base)
                    has_shared = not ending.done()
                finally:
                    ending.cancel()
                    await asyncio.wait([ending])
            await self._scores(name)  # By now the other has been dropped, and its files may go.
        return has_shared and math.dist(mixed, adapted) >= math.dist(unadapted, adapted) / 3

    async def activation_fault(
        self, modules: Collection[str], block_tokens: int, *, can_mix: bool
    ) -> str | None:
        """Return why this vLLM cannot run activated adapters, or None if it is shown to."""
        # LoRA on the values shows in the KV, but one token's are lost among a long block's.
        # On the output, it shows in that token's own scores.
        chosen = {"v_proj", "o_proj"}.intersection(modules) or modules
        async with self._adapter("activated", chosen, strength=_ACTIVATED_STRENGTH) as name:
            try:
                fault = await self._misplacement(name, block_tokens)
            except VllmError as refusal:
                # Plain adapters can still be served.
                return f"in a trial, vLLM answered {refusal.status}: {refusal}"
        if not (fault or can_mix):
            fault = "did not show that it keeps an adapter off a batch's other tokens"
        return fault and (
            f"in a trial, vLLM {fault}: it needs the plugin that `lorakeet connector` writes, "
            "and a release that the plugin fits"
        )

    async def _misplacement(self, adapter: str, block_tokens: int) -> str | None:
        """Run a block and one more token with the adapter on from several positions, or off."""
        prompt = [_PROMPT[at % len(_PROMPT)] for at in range(block_tokens + 1)]
        session = secrets.token_hex(8)

        async def run(salt: str, position: int | None) -> Output:
            model = self._base if position is None else adapter
            body = completion_body(model, prompt, _SCORED, f"{_SALT}-{salt}.{session}")
            if position is not None:
                body |= activation_fields(Activation(RevisionId("trial", "trial"), position))
            (output,) = await whole_reply(self._client, body)
            return output

        base = await run("base", None)
        if not (effect := _distance(base, await run("last", block_tokens))) > _LEAST_EFFECT:
            return "did not apply an adapter from its position on"
        pairs = [(await run("never", len(prompt)), base)]
        # Each kind of request now runs on the block that each kind has cached. A hit is compared
        # only with a hit, since in bfloat16 a whole prompt may round quite differently.
        for position in (None, block_tokens):
            pairs.append((await run("base", position), await run("last", position)))
        if not all(_distance(*pair) < effect / 3 for pair in pairs):
            return "applied an adapter before its position"
        if any([(await run("base", position)).cached_tokens for position in (1, 2)]):
            return "reused a block in which an adapter came on elsewhere"
        return None

    async def stored_event(self, events: KvEvents, block_tokens: int) -> Json | None:
        """Cause and return a BlockStored event. Tries before the subscription arrives are lost."""
        # Gemma 4's layers differ in their bytes for a token, so some get blocks twice as long.
        blocks = 2 if self._shapes.layout.model_type.startswith("gemma4") else 1
        prompt = [0] * (blocks * block_tokens + 1)
        async with aclosing(events.batches()) as batches:
            stored = asyncio.create_task(_first_stored(batches))
            try:
                for _ in range(EVENT_TRIES):
                    salt = f"{_SALT}.{secrets.token_hex(8)}"
                    body = completion_body(self._base, prompt, SamplingParams(max_tokens=1), salt)
                    await whole_reply(self._client, body)
                    if (await asyncio.wait([stored], timeout=EVENT_SECONDS))[0]:
                        return stored.result()
            finally:
                stored.cancel()
                await asyncio.wait([stored])
        return None

    @asynccontextmanager
    async def _adapter(
        self,
        label: str,
        modules: Collection[str],
        rank: int = 1,
        layers: int | None = None,
        strength: float = 0.05,
    ) -> AsyncIterator[str]:
        """Load a random adapter on these modules, or on the first `layers`, and yield its name."""
        layout = self._shapes.layout
        shapes = layout.modules
        loras = {}
        for path in [path for path in shapes if module_name(path) in modules][:layers]:
            outputs, inputs = shapes[path]
            experts = layout.experts.get(path.rpartition(".")[0])
            stack = (experts.number,) if experts else ()
            noise = torch.Generator().manual_seed(0)
            a = torch.randn(*stack, rank, inputs, generator=noise) / inputs**0.5
            # A gate has few outputs, and rounding to 16 bits would hide a weak change in them.
            size = strength * max(1, 8 / outputs**0.5) / rank**0.5
            b = torch.randn(*stack, outputs, rank, generator=noise) * size
            loras[path] = Lora(a, b, 1.0, None, None)
        adapter = await asyncio.to_thread(plain_lora, f"trial:{label}", loras, self._shapes)
        folder = self._folder / adapter.name
        await asyncio.to_thread(adapter.write, folder)
        try:
            await self._client.load(adapter.name, folder)
            yield adapter.name
            await self._client.unload(adapter.name)
        finally:
            await asyncio.to_thread(shutil.rmtree, folder)

    async def _scores(self, model: str) -> list[float]:
        (output,) = await whole_reply(self._client, completion_body(model, _PROMPT, _SCORED, _SALT))
        return [value for _, value in output.logprobs[0].top]


def _distance(one: Output, other: Output) -> float:
    """Compare the scores token by token. One that a reply does not list counts as its lowest."""
    tops = [dict(output.logprobs[0].top) for output in (one, other)]
    tokens = tops[0] | tops[1]
    return math.dist(*([top.get(token, min(top.values())) for token in tokens] for top in tops))


async def _read_out(outputs: AsyncIterator[object]) -> None:
    async for _ in outputs:
        pass


async def _first_stored(batches: AsyncIterator[list[Json] | None]) -> Json:
    while True:
        batch = await anext(batches) or ()
        if stored := [e for e in batch if e["type"] == "BlockStored" and e["block_size"]]:
            # A sliding window drops blocks that a hit does not need, so it is followed last.
            return min(stored, key=lambda e: e.get("kv_cache_spec_kind") != "full_attention")
