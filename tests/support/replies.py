"""A tokenizer and template with no model behind them, for reading replies that a test writes."""

import functools
import json
from dataclasses import dataclass

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from lorakeet_core.protocol.generate import Grammar, LogitsParams, Logprobs, Output, SamplingParams
from lorakeet_core.protocol.tokenizer import PromptFrame
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_router.replies.decoder import ChoiceDecoder
from lorakeet_router.replies.form import ReplyForm, reply_form
from lorakeet_router.replies.options import TextOptions, ToolSet
from lorakeet_router.replies.parts import joined
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer
from lorakeet_router.text.vocabulary import SharedVocabulary
from support import tool_templates

KINDS = ("plain", "added", "special")
"""What a model's tags may be made of."""
THINK_TAGS = ("<think>", "</think>")
CALL_TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]")
CALL_TAGS += ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|calls|>", "<|done|>")
CALL_TAGS += ("<|tool_call>", "<tool_call|>", '<|"|>')
HARMONY_TAGS = ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>")
ASKED = ({"role": "user", "content": "Hello."},)
END = 0
# These tokens reach across the joints of markup, as a real vocabulary's do.
_WORDS = ('{"', '":', '"}', "}}", '",', ">\n", "\n\n", "</", ".<", "}\n", ")]", '="', "think")
_WORDS += ("name", "tool", "_call", " END", "}]", "><")


@functools.cache
def backend_with(tags, kind):
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [level.pre_tokenize_str(word)[0][0] for word in _WORDS]
    pieces = ["<|return|>", *sorted(level.alphabet()), *words]
    model = tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, [])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = level
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|return|>", "<|pad|>"])
    if kind != "plain":
        backend.add_tokens([tokenizers.AddedToken(tag, special=kind == "special") for tag in tags])
    return backend


def renderer_of(tokenizer):
    scope = PromptScope(PromptCache(), b"", "tenant", 4096)
    return ChatRenderer(tokenizer, scope, TemplateSandbox(), "tenant")


@functools.cache
class Model:
    def __init__(self, template, kind="special", tags=None):
        if tags is None:
            tags = HARMONY_TAGS if template == tool_templates.HARMONY else CALL_TAGS
            tags += THINK_TAGS if "<think>" in template else ()
        self.backend = backend_with(tags, kind)
        vocabulary = SharedVocabulary(self.backend, 16)
        self.tokenizer = Tokenizer(vocabulary, PromptFrame(), (END,), template, {})
        self._ordinary = {vocabulary.bytes_of(t): t for t in range(1, 257 + len(_WORDS))}

    async def chat(self, messages=ASKED, functions=None, required=False, several=True, **fields):
        """Return a chat whose reply may call `functions`, which have the shape of OpenAI's."""
        offered = [{"type": "function", "function": each} for each in functions or ()]
        conversation = Conversation(list(messages), offered or None, **fields)
        tools = functions and ToolSet({f["name"]: f for f in functions}, required, several)
        renderer = renderer_of(self.tokenizer)
        prompt = await renderer.render(conversation)
        return Chat(self, await reply_form(renderer, conversation, prompt, tools))

    def spell(self, text, choose=max):
        """Return tokens for a text. Its tags are their own tokens, and the rest is as chosen."""
        tokens = []
        run = b""
        for token in [*self.backend.encode(text).ids, None]:
            if token is not None and self.backend.id_to_token(token) not in self.added:
                run += self.tokenizer.vocabulary.bytes_of(token)
                continue
            while run:
                size = choose(
                    [n for n in range(1, min(len(run), 5) + 1) if run[:n] in self._ordinary]
                )
                tokens.append(self._ordinary[run[:size]])
                run = run[size:]
            tokens.append(token)
        return tokens[:-1]

    @property
    def added(self):
        return self.tokenizer.vocabulary.added

    @functools.cached_property
    def as_in_vllm(self):
        """vLLM gives llguidance the tokenizer.json, which makes every added <tag> special."""
        return LLTokenizer(self.backend.to_str(), eos_token=END)

    def matcher_in_vllm(self, lark):
        matcher = LLMatcher(self.as_in_vllm, lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher


@dataclass
class Chat:
    model: Model
    form: ReplyForm | None

    def decoder(self, lark=None, stop_tokens=(END,), **options):
        logits_params = LogitsParams(logprobs=0, grammar=lark and Grammar(lark, (END,)))
        sampling = SamplingParams(10**6, stop_tokens=stop_tokens, logits_params=logits_params)
        return ChoiceDecoder(self.model.tokenizer, (), sampling, TextOptions(**options), self.form)

    def deltas(self, tokens, finish="stop", **options):
        """Return what a token at a time is decoded to."""
        decoder = self.decoder(**options)
        deltas = []
        for number, token in enumerate(tokens, 1):
            deltas.append(
                decoder.decode(output_of([token], finish if number == len(tokens) else None))
            )
            if deltas[-1].finish:
                break
        return deltas

    def read(self, text, finish="stop", **options):
        """Return the whole choice for a text, which must not depend on how tokens split it."""
        end = [END] if finish == "stop" else []
        streamed = joined(self.deltas(self.model.spell(text, min) + end, finish, **options))
        whole = joined(
            [self.decoder(**options).decode(output_of(self.model.spell(text) + end, finish))]
        )
        assert (streamed.parts, streamed.finish) == (whole.parts, whole.finish)
        return whole


def output_of(tokens, finish):
    return Output(tuple(tokens), 0, finish, logprobs=(Logprobs(0),) * len(tokens))


def text_of(choice, kind="text"):
    return "".join(part.text for part in choice.parts if part.kind == kind)


def calls_of(choice):
    """Return each call's name and arguments, which stay a text if they are unfinished."""
    calls = []
    for part, following in zip(choice.parts, choice.parts[1:], strict=False):
        if part.kind == "call":
            try:
                calls.append((part.text, json.loads(following.text)))
            except ValueError:
                calls.append((part.text, following.text))
    return calls


def _tagged(calls, write):
    return "\n".join(f"<tool_call>{write(*call)}\n</tool_call>" for call in calls)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _objects(calls, key="arguments"):
    return [_json({"name": name, key: arguments}) for name, arguments in calls]


def _each(arguments, shape):
    return "".join(
        shape.format(k, v if isinstance(v, str) else _json(v)) for k, v in arguments.items()
    )


def _qwen(name, arguments):
    return (
        f"\n<function={name}>"
        + _each(arguments, "\n<parameter={}>\n{}\n</parameter>")
        + "\n</function>"
    )


def _glm(name, arguments):
    return name + _each(arguments, "\n<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>")


def _python(calls):
    keywords = [", ".join(f"{k}={_json(v)}" for k, v in each.items()) for _, each in calls]
    return "[" + ", ".join(f"{c[0]}({k})" for c, k in zip(calls, keywords, strict=True)) + "]"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _harmony(calls):
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}"
    return "<|call|><|start|>assistant".join(header.format(n, _json(a)) for n, a in calls)


FORMS = {
    "hermes": (tool_templates.HERMES, lambda c: _tagged(c, lambda *x: "\n" + _objects([x])[0])),
    "llama": (tool_templates.LLAMA, lambda calls: "; ".join(_objects(calls, "parameters"))),
    "mistral-list": (
        tool_templates.MISTRAL_LIST,
        lambda c: f"[TOOL_CALLS][{', '.join(_objects(c))}]",
    ),
    "mistral-args": (
        tool_templates.MISTRAL_ARGS,
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(a)}" for name, a in calls),
    ),
    "qwen-xml": (tool_templates.QWEN_XML, lambda calls: _tagged(calls, _qwen)),
    "glm-xml": (tool_templates.GLM_XML, lambda calls: _tagged(calls, _glm)),
    "python": (tool_templates.PYTHON, _python),
    "tagged-python": (tool_templates.TAGGED_PYTHON, lambda c: f"<|calls|>{_python(c)}<|done|>"),
    "gemma": (
        tool_templates.GEMMA,
        lambda calls: "".join(f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>" for n, a in calls),
    ),
    "harmony": (tool_templates.HARMONY, _harmony),
}
"""Each form's template, and how its models write a list of names with arguments."""
