"""Clients that call the routers as a Service would spread them, and check each reply."""

import functools
import json
import random
import threading
import time

import httpx

from e2e.soak.adapters import GREEDY, TIMEOUT_SECONDS
from e2e.soak.conversations import CONTEXT, LONGEST_PROMPT, Conversation
from e2e.soak.history import Request
from e2e.soak.tokens import Reply, WrongReply, check_reply
from support.cluster import eventually
from support.kube.release import key_of

CLIENTS = 6
CONVERSATIONS_EACH = 8
GREEDY_CLIENTS = 10
BURST_SECONDS = 5


class Traffic:
    def __init__(self, release, adapters, history, seed):
        self.streaming = {}
        """The long stream that each client is in the middle of."""
        self._release = release
        self._adapters = adapters
        self._history = history
        self._checking = threading.Lock()
        self.loops = [functools.partial(self._converse, n, seed) for n in range(CLIENTS)]
        self.loops += [functools.partial(self._hog, n, seed) for n in range(GREEDY_CLIENTS)]

    def _converse(self, client, seed, stop):
        rng = random.Random(f"{seed} client {client}")
        begin = functools.partial(Conversation, rng, self._adapters.base)
        conversations = [begin() for _ in range(CONVERSATIONS_EACH)]
        with httpx.Client(trust_env=False) as http:
            while not stop.wait(rng.uniform(0, 0.2)):
                # Most return soon, to the device or RAM, and some only once they are on a disk.
                conversation = conversations.pop(int(CONVERSATIONS_EACH * rng.random() ** 2))
                self._take_turn(client, http, conversation, rng)
                conversations.insert(0, begin() if conversation.is_over else conversation)

    def _hog(self, client, seed, stop):
        """Send bursts that, with the other greedy clients, overfill the batch, slots and KV."""
        rng = random.Random(f"{seed} greedy client {client}")
        with httpx.Client(trust_env=False) as http:
            while not stop.wait(-time.monotonic() % BURST_SECONDS):
                self._take_turn(None, http, Conversation(rng, self._adapters.base, GREEDY), rng)

    def _take_turn(self, client, http, conversation, rng):
        # One client's replies are long, so that faults land in the middle of one.
        is_greedy = client is None
        is_long = is_greedy or client == 0
        count = rng.randint(200, CONTEXT - LONGEST_PROMPT) if is_long else rng.randint(1, 24)
        streams = client == 0 or rng.random() < (0.2 if is_greedy else 0.5)
        hangs_up = rng.random() < 0.1
        body = conversation.next_turn() | {"model": conversation.model, "max_tokens": count}
        body |= {"temperature": 0, "ignore_eos": True, "stream": streams}
        body |= {"stream_options": {"include_usage": True}} if streams else {}
        # These name the tokens, but take another path through the engine, so some go without.
        if is_long or rng.random() < 0.8:
            body["logprobs"] = True if conversation.is_chat else 0
        # It leaves after so many events of a stream, or so many seconds of any other reply.
        events = rng.randint(0, count // 4) if hangs_up and streams else None
        seconds = rng.uniform(0.005, 0.05) if hangs_up and not streams else TIMEOUT_SECONDS
        choice = rng.random()
        routers = eventually(self._endpoints, TIMEOUT_SECONDS)
        ip, pid = routers[int(choice * len(routers))]
        request = Request(conversation.model, pid, time.monotonic())
        reply = Reply()
        try:
            with http.stream(
                "POST",
                f"http://{ip}:8000/v1/{'chat/' if conversation.is_chat else ''}completions",
                json=body,
                headers={"Authorization": f"Bearer {key_of(conversation.tenant)}"},
                timeout=httpx.Timeout(TIMEOUT_SECONDS, read=seconds),
            ) as response:
                if client == 0:
                    self.streaming[client] = request
                _read(response, request, reply, events)
        except httpx.ReadTimeout:
            request.has_hung_up = seconds < TIMEOUT_SECONDS
            request.error = "" if request.has_hung_up else "timeout"
        except httpx.TransportError as error:
            request.error = "connection"
            request.detail = repr(error)
        request.ended = time.monotonic()
        self.streaming.pop(client, None)
        self._check(conversation, count, request, reply)
        self._history.requests.append(request)

    def _endpoints(self):
        # The pid comes first: a restart makes a pod unready before it changes that.
        pods = [(pod, pod.process.pid) for pod in self._release.kubelet.pods("router")]
        return [(pod.ip, pid) for pod, pid in pods if pod.ready]

    def _check(self, conversation, count, request, reply):
        is_whole = not (request.error or request.has_hung_up)
        if not (is_whole or reply.text or reply.spellings):
            return
        tokenizer = self._adapters.base.tokenizer
        try:
            if not (reference := self._adapters.references.get(request.revision)):
                raise WrongReply(f"no adapter ever had the revision {request.revision}")
            with self._checking:
                tokens, request.near_ties = check_reply(
                    reference, tokenizer, conversation.prompt, count, reply, is_whole=is_whole
                )
        except WrongReply as wrong:
            request.wrong = str(wrong)
            return
        request.tokens = len(tokens if is_whole else reply.spellings)
        conversation.add_reply(reply.text, tokens)


def _read(response, request, reply, hang_up_after):
    request.status = response.status_code
    headers = response.headers
    request.id = headers["x-request-id"]
    request.agent = headers.get("x-lorakeet-agent", "")
    request.revision = headers.get("x-lorakeet-revision")
    if "event-stream" not in headers["content-type"]:
        _take(json.loads(response.read()), request, reply)
        return
    # `iter_lines` would also split at the Unicode line breaks that a random model says.
    unread = b""
    events = 0
    for chunk in response.iter_bytes():
        *lines, unread = (unread + chunk).split(b"\n")
        for line in lines:
            if line == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                if events == hang_up_after:
                    request.has_hung_up = True
                    return
                _take(json.loads(line.removeprefix(b"data: ")), request, reply)
                events += 1
    request.error = request.error or "no [DONE]"


def _take(body, request, reply):
    if error := body.get("error"):
        request.error = error["code"]
        request.detail = error["message"]
    reply.usage = body.get("usage") or reply.usage
    for choice in body.get("choices", ()):
        message = choice.get("message") or choice.get("delta")
        reply.text += (message["content"] if message else choice["text"]) or ""
        reply.finish = choice["finish_reason"] or reply.finish
        scores = choice["logprobs"] or {}
        reply.spellings += scores.get("tokens") or [s["token"] for s in scores.get("content", ())]
        reply.logprobs += scores.get("token_logprobs") or [
            s["logprob"] for s in scores.get("content", ())
        ]
