"""Renders chat templates in Jinja's sandbox, with the names that transformers gives them."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.nodes import Getattr, Node
from jinja2.parser import Parser

from lorakeet_core.errors import BadRequest, quoted
from lorakeet_core.text.jinja_environment import Environment

Messages = Sequence[Mapping[str, Any]]
Variables = Mapping[str, object]
"""The special tokens by their names, and whatever else a request sets."""

_TRIAL_ROLES = (["user"], ["system", "user"], ["user", "assistant", "user"])
_MOST_GROWTH = 100_000
_PIECES_AT_ONCE = 128
_read_without_floats = msgspec.json.Decoder(float_hook=lambda _: None).decode


class TemplateRefusal(BadRequest):
    """A template raised an error, as it will whenever it gets the same input."""


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for trainers. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _flat_json(value: object, ensure_ascii: bool) -> bytes:
    """msgspec is faster, and writes as Python does whatever comes back the same and is no float."""
    if not ensure_ascii and _read_without_floats(flat := msgspec.json.encode(value)) == value:
        return flat
    return json.dumps(value, ensure_ascii=ensure_ascii).encode()


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which a model never saw in training.
    indent = options.get("indent", 0)
    if not options or (len(options) == 1 and type(indent) is int and indent > 0):
        try:
            # This moves only the space between values. Python's own indenting is very slow.
            return msgspec.json.format(_flat_json(value, ensure_ascii), indent=indent).decode()
        except (TypeError, ValueError, OverflowError, msgspec.DecodeError):
            pass  # It has a NaN, half a character, or what is not JSON at all.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


_ENVIRONMENT = Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
_ENVIRONMENT.globals.update(add_generation_prompt=True, tools=None, documents=None)
# transformers' `apply_chat_template` takes these for itself, and no template sees them.
_OPTIONS = {
    "chat_template",
    "conversation",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "sanitize_control_tokens",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
}
RESERVED_VARIABLES = frozenset(_ENVIRONMENT.globals) - {"documents"} | {"messages"} | _OPTIONS


def _compile(source: str) -> jinja2.Template:
    template = _ENVIRONMENT.from_string(source)
    template.globals = dict(template.globals)  # Each render copies them, and a ChainMap is slow.
    return template


def _refusal(error: Exception) -> Exception:
    if isinstance(error, MemoryError):
        return error
    message = f"the model's chat template refused these messages: {quoted(str(error), 300)}"
    return TemplateRefusal(message, param="messages")


class Rendering:
    """A template that is running. One thread may begin it, and another finish it."""

    def __init__(self, output: Iterator[str], max_chars: int) -> None:
        self._output = output
        self._max_chars = max_chars
        self._pieces: list[str] = []
        self._size = 0

    def advance(self) -> bool:
        """Take the next few pieces of text, and return whether more may follow."""
        pieces = self._pieces
        size = self._size
        most = self._max_chars
        wanted = len(pieces) + _PIECES_AT_ONCE
        try:
            for piece in islice(self._output, _PIECES_AT_ONCE):
                size += len(piece)
                if size > most:
                    pieces.append(piece[: most + 1])
                    self._output = iter(())
                    break
                pieces.append(piece)
        except Exception as error:
            raise _refusal(error) from None
        self._size = size
        return len(pieces) == wanted

    def finish(self) -> str:
        while self.advance():
            pass
        return "".join(self._pieces)


class Templates:
    """Compiles and renders templates, with no limit on time or memory. Tenants' run in a worker."""

    def __init__(self) -> None:
        self._compiled = functools.lru_cache(maxsize=1024)(_compile)

    def prepare(self, source: str) -> None:
        self._compiled(source)

    def start(
        self, source: str, variables: Variables, messages: Messages, max_chars: int
    ) -> Rendering:
        """Begin to render a chat. It stops soon after `max_chars` characters."""
        try:
            template = self._compiled(source)
        except Exception as error:
            raise _refusal(error) from None
        # This is `generate`, without its copies of the variables and its rewriting of tracebacks.
        names = {**template.globals, **variables, "messages": messages}
        return Rendering(template.root_render_func(template.new_context(names, True)), max_chars)

    def render(self, source: str, variables: Variables, messages: Messages, max_chars: int) -> str:
        """Render all of a chat, for a template that is not trusted."""
        text = self.start(source, variables, messages, max_chars).finish()
        try:
            text.encode()  # A template can write half a character, which no tokenizer takes.
        except UnicodeError as error:
            raise _refusal(error) from None
        return text

    def find_fault(self, source: str, special_tokens: Mapping[str, str]) -> str | None:
        """Say what is wrong with a template whatever the messages, as far as short chats show."""
        if fault := syntax_fault(source):
            return fault
        max_chars = len(source) + _MOST_GROWTH
        errors = []
        for roles in _TRIAL_ROLES:
            messages = [{"role": role, "content": "Hello."} for role in roles]
            try:
                text = self.render(source, special_tokens, messages, max_chars)
            except TemplateRefusal as refusal:
                if isinstance(error := refusal.__context__, SecurityError):
                    return f"reaches for Python objects ({quoted(str(error))})"
                if isinstance(error, RecursionError | OverflowError):
                    return "loops or grows without end"
                errors.append(error)  # The template may insist on other roles.
                continue
            if len(text) > max_chars:
                return f"grows by over {_MOST_GROWTH} characters on a short chat"
        is_useless = len(errors) == len(_TRIAL_ROLES)
        return f"fails on every plain chat ({quoted(str(errors[0]))})" if is_useless else None


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def syntax_fault(source: str) -> str | None:
    if not is_jinja(source):
        return f"is {quoted(source, 40)}, not a Jinja template's text"
    try:
        tree = _ENVIRONMENT.parse(source)
        for node in tree.find_all(Getattr):
            if node.attr.startswith("__"):
                return f"reaches for Python objects ({quoted(node.attr)}, on line {node.lineno})"
        _ENVIRONMENT.compile(tree)
    except jinja2.TemplateSyntaxError as error:
        return f"is not valid Jinja (line {error.lineno}: {quoted(error.message)})"
    except (RecursionError, SyntaxError):
        return "is nested too deeply"
    return None
