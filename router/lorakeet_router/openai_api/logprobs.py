"""Log-probabilities, in the shapes of the two routes."""

from collections.abc import Sequence
from typing import Any

from lorakeet_router.openai_api.choice import Scored
from lorakeet_router.text.vocabulary import Vocabulary

# JSON has no infinity. OpenAI gives this to a token that is out of the question.
LOWEST = -9999.0


def of_chat(scored: Sequence[Scored], vocabulary: Vocabulary) -> dict[str, Any]:
    def described(token: int, logprob: float) -> dict[str, Any]:
        spelled = vocabulary.bytes_of(token)
        return {"token": _text(spelled), "logprob": max(LOWEST, logprob), "bytes": list(spelled)}

    content = [
        described(each.token, each.logprobs.chosen)
        | {"top_logprobs": [described(*other) for other in each.logprobs.top]}
        for each in scored
    ]
    return {"content": content, "refusal": None}


def of_completion(scored: Sequence[Scored], vocabulary: Vocabulary) -> dict[str, Any]:
    def rivals(each: Scored) -> dict[str, float]:
        """With the chosen token, which wins if another has the same text."""
        found: dict[str, float] = {}
        for token, logprob in each.logprobs.top:
            found.setdefault(_text(vocabulary.bytes_of(token)), max(LOWEST, logprob))
        return found | {_text(vocabulary.bytes_of(each.token)): max(LOWEST, each.logprobs.chosen)}

    return {
        "tokens": [_text(vocabulary.bytes_of(each.token)) for each in scored],
        "token_logprobs": [max(LOWEST, each.logprobs.chosen) for each in scored],
        "top_logprobs": list(map(rivals, scored)),
        "text_offset": [each.offset for each in scored],
    }


def _text(spelled: bytes) -> str:
    return spelled.decode(errors="backslashreplace")
