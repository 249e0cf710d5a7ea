"""The markup around a reply's calls, which is learnt from a rendered sample."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix

from lorakeet_core.text.vocabulary import TOOL_CALL, TOOL_CALL_END
from lorakeet_router.replies.calls.body import SAMPLE_IDS, SAMPLE_TOOL, CallBody, CallWriter
from lorakeet_router.replies.calls.gemma_body import GemmaBody
from lorakeet_router.replies.calls.json_bodies import JsonBody, NamedBody
from lorakeet_router.replies.calls.python_body import PythonBody
from lorakeet_router.replies.calls.xml_body import XML_BODIES
from lorakeet_router.replies.scanner import SPACE, Steps, words_of

# Llama's models may put these around calls, though their templates do not.
_PYTHON_OPENERS = ("<|python_tag|>", "<|python_start|>")
_PYTHON_CLOSER = "<|python_end|>"
_LONGEST_MARKUP = 128


@dataclass(frozen=True)
class CallLayout:
    """Calls are written as `before`, a body, any more bodies after `between`, and `after`."""

    body: CallBody
    before: str
    between: str
    after: str

    @cached_property
    def is_bare(self) -> bool:
        """If True, no tag opens the calls, so they count only at the start of an answer."""
        return self.before.strip() in ("", "[")

    @cached_property
    def bare_start(self) -> str:
        """An answer that starts with this may be calls, if they are bare."""
        return (self.before.strip() or "{") if self.is_bare else ""

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Any of these starts calls in the middle of an answer."""
        return _PYTHON_OPENERS if self.is_bare else (words_of(self.before)[0],)

    @cached_property
    def _joints(self) -> tuple[list[str], list[str], list[str]]:
        """The words that follow every body, those that then lead to another, and the last ones."""
        between = words_of(self.between)
        after = words_of(self.after)
        shared = len(commonprefix([between, after]))  # noqa: RUF071
        return after[:shared], between[shared:], after[shared:]

    def read(self, call: CallWriter, allows_several: bool) -> Steps[None]:
        """Read a run of calls. A call counts even if the markup that should follow it does not."""
        scanner = call.scanner
        closing, leading, ending = self._joints
        if self.is_bare:
            yield from scanner.accept(*self.openers)
        yield from scanner.expect_each(words_of(self.before))
        while True:
            yield from scanner.run(SPACE)
            yield from self.body.read(call)
            yield from _skip(call, closing)
            if not allows_several:
                return
            if not (yield from _leads_on(call, leading, ending)):
                yield from _skip(call, [*ending, _PYTHON_CLOSER] if self.is_bare else ending)
                return


HERMES = CallLayout(
    JsonBody(), f"{TOOL_CALL}\n", f"\n{TOOL_CALL_END}\n{TOOL_CALL}\n", f"\n{TOOL_CALL_END}"
)
LLAMA = CallLayout(JsonBody("parameters", may_be_answer=True), "", "; ", "")


def layout_of(turn: str) -> CallLayout | None:
    """Return the layout of an assistant's turn that holds only sample calls, if we can read it."""
    for body in _bodies(turn):
        if 1 < len(markup := body.sample.split(turn)[:: body.sample.groups + 1]) <= 3:
            return _layout(body, markup)
    return None


def _bodies(turn: str) -> Iterator[CallBody]:
    yield from (JsonBody(), JsonBody("parameters"), *XML_BODIES, PythonBody(), GemmaBody())
    if named := NamedBody.shown_in(turn):
        yield named


def _layout(body: CallBody, markup: list[str]) -> CallLayout | None:
    before = markup[0].lstrip()
    after = markup[-1].rstrip()
    if body == JsonBody("parameters") and (not before or before.startswith(_PYTHON_OPENERS)):
        return LLAMA
    # Markup that differs from call to call could be neither expected nor enforced.
    varying = ("{", SAMPLE_TOOL, *SAMPLE_IDS)
    if any(len(each) > _LONGEST_MARKUP or any(text in each for text in varying) for each in markup):
        return None
    if len(markup) == 3:
        between = markup[1]
    elif before.rstrip().endswith("["):  # The template takes one call a turn.
        between = ", "
    else:
        between = f"{after}\n{before}"
    if (body, before.strip(), after.strip()) == (HERMES.body, TOOL_CALL, TOOL_CALL_END):
        return HERMES
    layout = CallLayout(body, before, between, after)
    if not layout.is_bare:
        return layout
    if isinstance(body, JsonBody):
        return replace(layout, body=replace(body, may_be_answer=True))
    return layout if before else None  # Nothing would tell a call from a sentence.


def _leads_on(call: CallWriter, leading: list[str], ending: list[str]) -> Steps[bool]:
    """Read the words that lead to another call, and return whether one follows."""
    scanner = call.scanner
    if leading in ([","], [";"]):  # Models write these after the last call too.
        has_separator = yield from _skip(call, leading)
        yield from scanner.run(SPACE)
        return has_separator and (yield from scanner.peek()) not in ("", "]", "<")
    yield from scanner.run(SPACE)
    if not (yield from scanner.peek()) or (yield from scanner.sees(*ending[:1])):
        return False
    if leading and not (yield from scanner.sees(leading[0])):
        return False
    yield from scanner.expect_each(leading)
    return True


def _skip(call: CallWriter, words: list[str]) -> Steps[bool]:
    """Discard as many of the words as come in turn. Return whether all did."""
    for word in words:
        yield from call.scanner.run(SPACE)
        if not (yield from call.scanner.accept(word)):
            return False
        call.scanner.discard()
    return True
