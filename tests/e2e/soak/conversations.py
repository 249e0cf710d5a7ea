"""What one client asks for, turn by turn."""

from e2e.soak.adapters import BASE, PINS, SHARED, UNPINNED
from support.kube.release import tenant_of
from support.models import CORPUS, VOCABULARY, random_prompt

MODELS = [BASE, *PINS, *UNPINNED]
CONTEXT = 1024
LONGEST_PROMPT = 600
WORDS = " ".join(CORPUS).split()
# Every model and tenant gets the same openings, so KV that crossed between them would be used.
OPENINGS = [random_prompt(96, seed) for seed in range(2)]


class Conversation:
    def __init__(self, rng, base, models=MODELS):
        self.model = rng.choice(models)
        is_open_to_all = self.model in (BASE, SHARED)
        self.tenant = rng.choice(["team-a", "team-b"]) if is_open_to_all else tenant_of(self.model)
        self.is_chat = rng.random() < 0.3
        self.prompt = [] if self.is_chat else rng.choice(OPENINGS)
        self._messages = [{"role": "system", "content": " ".join(CORPUS[:2])}]
        self._rng = rng
        self._base = base

    def next_turn(self):
        """Return the next request's prompt or messages, and set `prompt` to their tokens."""
        rng = self._rng
        if not self.is_chat:
            self.prompt = self.prompt + rng.choices(range(2, VOCABULARY), k=rng.randint(1, 120))
            return {"prompt": self.prompt}
        question = " ".join(rng.choices(WORDS, k=rng.randint(1, 24)))
        self._messages.append({"role": "user", "content": question})
        self.prompt = self._base.chat_prompt(self._messages)
        return {"messages": self._messages}

    def add_reply(self, text, tokens):
        self._messages.append({"role": "assistant", "content": text[:80]})
        self.prompt = self.prompt + tokens

    @property
    def is_over(self):
        return len(self.prompt) > LONGEST_PROMPT - 200
