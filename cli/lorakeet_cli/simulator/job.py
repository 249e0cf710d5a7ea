"""One request, on its way through the simulation."""

from dataclasses import dataclass, field

from lorakeet_cli.traffic.trace import Request
from lorakeet_core.block_keys import RevisionId, root_key
from lorakeet_core.names import DEFAULT_NAMESPACE
from lorakeet_core.wire import Sampling
from lorakeet_node_agent.engine.interface import EngineRequest

MODEL_IDENTITY, TENANT = "model", DEFAULT_NAMESPACE
# As for a chat, nobody is told how long the reply will be.
OPEN_ENDED = Sampling(2**30, stop_tokens=(-1,))
_FIRST_REPLY_TOKEN = 2**31


@dataclass(eq=False)
class Job:
    number: int
    request: Request
    revision: RevisionId | None
    sent_at: float
    expected_hit_tokens: int = 0
    generated: int = 0
    """Real tokens, as are the hits below. The router's expectation is in simulated ones."""
    hit_tokens: dict[str, int] = field(default_factory=dict)
    first_token_at: float = 0.0

    @property
    def reply_token(self) -> int:
        """No prompt has it, since a trace does not say which ones repeat a reply."""
        return _FIRST_REPLY_TOKEN + self.number

    def engine_request(self, trace_block_tokens: int, grain: int) -> EngineRequest:
        prompt: list[int] = []
        for block in self.request.blocks:
            prompt += [block] * (trace_block_tokens // grain)
        del prompt[-(-self.request.input_length // grain) :]
        root = root_key(MODEL_IDENTITY, self.revision, TENANT)
        return EngineRequest(
            str(self.number), prompt, OPEN_ENDED, root, None, self.revision, TENANT
        )
