"""An engine that replies at once with the tokens in a file. The agent around it is the real one."""

import asyncio
import os
from array import array
from dataclasses import replace
from pathlib import Path

from lorakeet_core.protocol.generate import Logprobs, Output
from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.engines.base import EngineReport
from support.startup import stand_in_engine

VOCAB_SIZE = 49_280
CONTEXT = 2**18
_RATES = Rates(step=1e-3, decode_token=1e-5, prefill_token=1e-6)


class NativeEngine(stand_in_engine.NativeEngine):
    """Each turn of the agent's event loop is a step, which gives each reply one token."""

    def __init__(self, folder, options):
        super().__init__(folder, options)
        self.info = replace(self.info, vocab_size=VOCAB_SIZE, max_model_len=CONTEXT)
        self._script = Path(os.environ["SWEEP_SCRIPT"])
        self._replies = {}
        self._is_due = False

    def start(self, on_report, on_crash):
        self._on_report = on_report
        self._loop = asyncio.get_running_loop()
        self._beat()

    async def read_adapter(self, folder):
        adapter = await super().read_adapter(folder)
        adapter.vocab_size = VOCAB_SIZE
        return adapter

    def expect(self, request):
        pass

    def submit(self, request):
        tokens = array("I", self._script.read_bytes())
        self._replies[request.id] = _outputs(request, tokens)
        self.wake()

    def abort(self, request_id):
        if request_id in self._replies:
            self._replies[request_id] = iter([Output(finish="abort")])
            self.wake()

    def wake(self):
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._step)

    def _step(self):
        self._is_due = False
        outputs = [(key, out) for key, reply in self._replies.items() if (out := next(reply))]
        for key, output in outputs:
            if output.is_last:
                del self._replies[key]
        if outputs:
            self._on_report(EngineReport(outputs, {}, {}, _RATES))
            self.wake()

    def _beat(self):
        self._on_report(EngineReport([], {}, {}, _RATES))
        self._loop.call_later(1, self._beat)


def _outputs(request, tokens):
    """Yield an output for each token, and None for each step that waits for a grammar's mask."""
    sampling = request.sampling
    wanted = sampling.logits_params.logprobs if sampling.logits_params else None
    scores = _logprobs(sampling.prompt_logprobs) * (len(request.prompt) - 1)
    for count, token in enumerate(tokens, 1):
        if request.masks:
            while request.masks.empty():
                yield None
            request.masks.get()
        finish = "length" if count == sampling.max_tokens else None
        finish = "stop" if count == len(tokens) else finish
        yield Output((token,), finish=finish, logprobs=_logprobs(wanted), prompt_logprobs=scores)
        scores = ()


def _logprobs(count):
    if count is None:
        return ()
    return (Logprobs(-0.123456, tuple((1000 + n, -1.234567 * n) for n in range(count)), 1),)
