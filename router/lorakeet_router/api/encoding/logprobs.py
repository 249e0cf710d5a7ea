"""Writes log-probabilities in the shapes of OpenAI and vLLM."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from lorakeet_core.protocol.generate import Logprobs
from lorakeet_core.types import Json
from lorakeet_router.replies.parts import TokenLogprobs
from lorakeet_router.text.vocabulary import Vocabulary

# JSON has no infinity, so OpenAI gives this to a token that cannot be chosen.
LOWEST_LOGPROB = -9999.0
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class LogprobsWriter:
    """Writes one reply's log-probabilities. With `as_ids`, a token is named `token_id:N`."""

    def __init__(self, vocabulary: Vocabulary, *, as_ids: bool = False) -> None:
        self._vocabulary = vocabulary
        self._as_ids = as_ids
        self._spellings: dict[int, tuple[str, bytes]] = {}

    def for_chat(self, tokens: Iterable[TokenLogprobs]) -> list[Json]:
        def describe(token: int, logprob: float) -> Json:
            name, raw = self._spell(token)
            return {"token": name, "logprob": max(LOWEST_LOGPROB, logprob), "bytes": list(raw)}

        return [
            describe(each.token, each.logprobs.chosen)
            | {"top_logprobs": [describe(*other) for other in each.logprobs.top]}
            for each in tokens
        ]

    def for_completion(self, tokens: Sequence[TokenLogprobs], start: int) -> Json:
        """Describe a reply's tokens, which follow `start` characters of echoed prompt."""
        return {
            "tokens": [self._spell(each.token)[0] for each in tokens],
            "token_logprobs": [max(LOWEST_LOGPROB, each.logprobs.chosen) for each in tokens],
            "top_logprobs": [self._rivals(each.token, each.logprobs) for each in tokens],
            "text_offset": [start + each.offset for each in tokens],
        }

    def for_echo(self, tokens: Sequence[int], scores: Sequence[Logprobs], text: str) -> Json:
        """Describe the tokens of an echoed prompt. Nothing predicts the first, so it has nulls."""
        spellings = list(map(self._spell, tokens))
        lengths = (len(raw.translate(None, _CONTINUATION_BYTES)) for _, raw in spellings)
        *starts, end = accumulate(lengths, initial=0)
        # A tokenizer may put a start token or a space before the text.
        excess = max(end - len(text), 0)
        return {
            "tokens": [name for name, _ in spellings],
            "token_logprobs": [None, *(max(LOWEST_LOGPROB, each.chosen) for each in scores)],
            "top_logprobs": [None, *map(self._rivals, tokens[1:], scores)],
            "text_offset": [max(start - excess, 0) for start in starts],
        }

    def for_prompt(self, tokens: Sequence[int], scores: Sequence[Logprobs]) -> list[Json | None]:
        """Return vLLM's `prompt_logprobs`, in which each place lists its own token first."""

        def describe(token: int, logprob: float, rank: int) -> Json:
            text = _text(self._spell(token)[1])
            return {"logprob": max(LOWEST_LOGPROB, logprob), "rank": rank, "decoded_token": text}

        places: list[Json | None] = [None]
        for token, each in zip(tokens[1:], scores, strict=True):
            place = {str(token): describe(token, each.chosen, each.rank)}
            for rank, (other, logprob) in enumerate(each.top, 1):
                place[str(other)] = describe(other, logprob, rank)
            places.append(place)
        return places

    def _rivals(self, token: int, scores: Logprobs) -> dict[str, float]:
        found: dict[str, float] = {}
        for other, logprob in scores.top:
            found.setdefault(self._spell(other)[0], max(LOWEST_LOGPROB, logprob))
        # The chosen token is always listed, and wins over another with the same text.
        found[self._spell(token)[0]] = max(LOWEST_LOGPROB, scores.chosen)
        return found

    def _spell(self, token: int) -> tuple[str, bytes]:
        if token not in self._spellings:
            raw = self._vocabulary.bytes_of(token)
            self._spellings[token] = f"token_id:{token}" if self._as_ids else _text(raw), raw
        return self._spellings[token]


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
