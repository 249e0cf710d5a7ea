"""The least time that the model's work can take at the machine's limits.

The limits are the best float32 rate and read bandwidth that each round measures. On two Zen 4
cores, they are about 225 GFLOP/s and 34 GB/s.

Products are in float32. Weights are stored in 16 bits, and KV and adapters in 32. A pass over the
model takes the longer of its arithmetic and its reads, and only products and attention count.
"""

from pathlib import Path

from transformers import AutoConfig

from limits import Limits
from workload import RANK, Request


class Roofline:
    def __init__(self, model: Path) -> None:
        config = AutoConfig.from_pretrained(model)
        hidden = config.hidden_size
        inner = config.intermediate_size
        layers = config.num_hidden_layers
        query = config.num_attention_heads * config.head_dim
        key = config.num_key_value_heads * config.head_dim
        shapes = [(hidden, width) for width in (query, key, key, query, inner, inner, inner)]
        self._layer_weights = layers * sum(rows * columns for rows, columns in shapes)
        self._adapter_weights = layers * RANK * sum(map(sum, shapes))
        self._head_weights = hidden * config.vocab_size
        self._operations_to_attend = layers * 4 * query
        self._token_kv_bytes = layers * 2 * key * 4

    def prefill(self, limits: Limits, requests: list[Request]) -> float:
        return self._pass(limits, [(r.adapter, 0, len(r.prompt)) for r in requests])

    def cached_prefill(self, limits: Limits, requests: list[Request]) -> float:
        """The last token must still be run, for its logits."""
        return self._pass(limits, [(r.adapter, len(r.prompt) - 1, 1) for r in requests])

    def decoding(self, limits: Limits, requests: list[Request]) -> float:
        """From the first token to the last, in one batch."""
        return sum(
            self._pass(limits, [(r.adapter, len(r.prompt) + step, 1) for r in requests])
            for step in range(requests[0].count - 1)
        )

    def _pass(self, limits: Limits, sequences: list[tuple[str | None, int, int]]) -> float:
        """Each sequence is its adapter, the tokens that have KV, and the new ones."""
        adapters = {adapter for adapter, _, _ in sequences if adapter}
        read = 2 * (self._layer_weights + self._head_weights)
        read += 4 * self._adapter_weights * len(adapters)
        operations = 0
        for adapter, past, new in sequences:
            weights = self._layer_weights + (self._adapter_weights if adapter else 0)
            operations += 2 * (new * weights + self._head_weights)
            operations += self._operations_to_attend * (new * past + new * (new + 1) // 2)
            read += past * self._token_kv_bytes
        return limits.seconds(operations, read)
