"""From a request body to token ids and sampling settings, checked against the model's limits."""

import secrets

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.wire import Sampling
from lorakeet_router.models import Model
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody

# OpenAI's default on /v1/completions. A chat may fill the context.
COMPLETION_MAX_TOKENS = 16


async def tokenize(body: ChatBody | CompletionBody, model: Model, owner: str) -> list[int]:
    if isinstance(body, ChatBody):
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        prompt = await model.tokenizer.encode_chat(messages, model.base.max_model_len, owner)
    elif isinstance(body.prompt, str):
        prompt = await model.tokenizer.encode_text(body.prompt, model.base.max_model_len)
    else:
        prompt = body.prompt
    param = "messages" if isinstance(body, ChatBody) else "prompt"
    if not prompt:
        raise BadRequest("the prompt is empty", param=param)
    if len(prompt) >= model.base.max_model_len:
        raise ContextTooLong(
            f"the prompt has {len(prompt)} tokens, which leaves no room for a reply in the "
            f"{model.base.max_model_len}-token context",
            param=param,
        )
    if min(prompt) < 0 or max(prompt) >= model.vocab_size:
        raise BadRequest(f"token ids must be from 0 to {model.vocab_size - 1}", param=param)
    return prompt


def sampling_for(body: ChatBody | CompletionBody, prompt_tokens: int, model: Model) -> Sampling:
    room = model.base.max_model_len - prompt_tokens
    if isinstance(body, ChatBody):
        max_tokens = body.max_completion_tokens or body.max_tokens or room
    else:
        max_tokens = body.max_tokens or min(COMPLETION_MAX_TOKENS, room)
    if max_tokens > room:
        raise ContextTooLong(
            f"the prompt has {prompt_tokens} tokens, so max_tokens can be at most {room} in the "
            f"{model.base.max_model_len}-token context",
            param="max_tokens",
        )
    return Sampling(
        max_tokens=max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        stop_tokens=() if body.ignore_eos else model.tokenizer.stop_tokens,
    )
