"""Steady requests, spread over the routers as a Service would spread them."""

import itertools
import threading
import time

from support.cluster import eventually
from support.models import random_prompt

PROMPT = random_prompt(40)
TOKENS = 12


class Traffic:
    """One client for each model. Leaving the block fails the test if any request failed."""

    def __init__(self, release, references):
        """`references` maps each model to the references that its replies may equal."""
        self.failures = []
        self.replies = []
        self._release = release
        self._stop = threading.Event()
        self._right = {
            model: {reference.text(PROMPT, TOKENS) for reference in allowed}
            for model, allowed in references.items()
        }
        self._threads = [threading.Thread(target=self._call, args=(m,)) for m in references]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.wait_for_replies()
        finally:
            self._stop.set()
            for thread in self._threads:
                thread.join()
        assert self.failures == []

    def wait_for_replies(self, replies=10):
        wanted = len(self.replies) + replies
        eventually(lambda: self.failures or len(self.replies) >= wanted)

    def _call(self, model):
        for turn in itertools.count():
            if self._stop.wait(0.1):
                return
            try:
                routers = self._release.kubelet.endpoints()
                router = routers[turn % len(routers)]
                reply = self._release.complete(model, PROMPT, TOKENS, router=router)
                assert reply.text in self._right[model], "the reply is not the reference's"
                self.replies.append(reply)
            except Exception as error:
                self.failures.append((time.strftime("%X"), model, repr(error)))
