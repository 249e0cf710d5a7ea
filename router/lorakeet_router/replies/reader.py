"""Parts a reply into its reasoning, text and tool calls as it comes."""

import re
from collections.abc import Sequence

from lorakeet_router.replies import harmony
from lorakeet_router.replies.calls.body import CallWriter
from lorakeet_router.replies.calls.json_bodies import read_object
from lorakeet_router.replies.calls.layout import CallLayout
from lorakeet_router.replies.form import ReplyForm
from lorakeet_router.replies.grammars import binds_answer
from lorakeet_router.replies.parts import Part
from lorakeet_router.replies.scanner import SPACE, Garbled, Scanner, Steps
from lorakeet_router.replies.thoughts import ThoughtTags

_LINE_BREAKS = re.compile(r"[\r\n]*")


class ReplyReader:
    """Under a grammar, it reads just as the grammar does, so that the answer that it finds fits."""

    def __init__(self, form: ReplyForm | None, grammar: str | None) -> None:
        self.scanner = Scanner()
        self.is_thinking = bool(form and form.stage == "thought")
        self.is_done = False
        """Whether the reply has made the one call that it may."""
        self._is_bound = grammar is not None
        # If so, the reply is either calls or an answer, and no tag within the answer counts.
        self._is_answer_bound = grammar is not None and binds_answer(grammar)
        self._tools = form.tools if form else None
        functions = self._tools.functions if self._tools else {}
        self._call = CallWriter(self.scanner, functions, self._is_bound)
        # This is None once the rest of the reply can only be text.
        self._steps = self._read(form) if form else None

    @property
    def has_only_whole_calls(self) -> bool:
        return self._call.begun == self._call.ended > 0

    def add(self, text: str, parts: list[Part]) -> None:
        """Read the reply's next text, and append what has become certain to `parts`."""
        scanner = self.scanner
        if self._steps:
            scanner.parts = parts
            scanner.feed(text)
            if next(self._steps, True):
                self._steps = None
                if not self.is_done:
                    scanner.show_all("text")
        elif not self.is_done and (text := scanner.visible(text)):
            parts.append(Part("text", text))

    def finish(self, parts: list[Part]) -> None:
        self.scanner.is_over = True
        self.add("", parts)

    def _read(self, form: ReplyForm) -> Steps[None]:
        if form.thinking.is_harmony:
            yield from self._messages(form)
            return
        tags = form.thought if form.stage == "thought" else None
        if form.stage == "start":
            tags = yield from self._opener(form)
        if tags:
            is_fresh = form.stage == "start" or not form.is_continued
            yield from self._thought([tags.closer], is_fresh)
            if not self._is_bound:
                yield from self.scanner.run(_LINE_BREAKS)
            else:
                yield from self.scanner.accept(tags.gap)
            self.scanner.discard()
        if isinstance(form.calls, CallLayout):
            yield from self._answer(form.calls)

    def _opener(self, form: ReplyForm) -> Steps[ThoughtTags | None]:
        """Read the tag that opens a thought, if the reply starts with one."""
        if not self._is_bound:
            yield from self.scanner.run(SPACE)
            openers = {tags.opener: tags for tags in form.thinking.known}
        elif own := form.thought:
            openers = dict.fromkeys((own.opener, own.lead + own.opener), own)
        else:
            return None
        return openers.get((yield from self.scanner.accept(*openers)))

    def _thought(self, closers: Sequence[str], is_fresh: bool = True) -> Steps[None]:
        """Read a thought with its closer. The space at both of its ends is dropped."""
        self.is_thinking = True
        if is_fresh:
            yield from self.scanner.run(SPACE)
            self.scanner.discard()
        closer = yield from self.scanner.show_until(closers, "reasoning")
        if not closer:  # The thought may be continued, so its last space matters.
            self.scanner.show("reasoning")
        if closer != harmony.START:  # That one is part of the next header.
            yield from self.scanner.accept(closer)
        self.scanner.discard()
        self.is_thinking = False

    def _answer(self, layout: CallLayout, ends: Sequence[str] = ()) -> Steps[None]:
        """Read text and calls, up to one of `ends`. The space next to calls is dropped."""
        scanner = self.scanner
        first = (layout.before.strip() or "{",) if layout.is_bare else ()
        follows_call = False
        while True:
            yield from scanner.run(SPACE)
            if not (yield from scanner.sees(*layout.openers, *first)):
                if follows_call and not (yield from scanner.peek()):
                    scanner.discard()
                if self._is_answer_bound:
                    return
                if (yield from scanner.show_until([*layout.openers, *ends], "text")) in ("", *ends):
                    return
            assert self._tools
            follows_call = yield from self._calls(
                layout.read(self._call, self._tools.allows_several)
            )
            if self.is_done or (self._is_answer_bound and not follows_call):
                return
            if not follows_call:
                first = ()

    def _calls(self, steps: Steps[None]) -> Steps[bool]:
        """Read calls, and return whether all went well."""
        try:
            yield from steps
            is_whole = True
        except Garbled:
            self._call.give_up()
            is_whole = False
        self.is_done = bool(self._call.begun and self._tools and not self._tools.allows_several)
        return is_whole

    def _messages(self, form: ReplyForm) -> Steps[None]:
        """Read a reply in Harmony."""
        scanner = self.scanner
        if form.stage == "thought":
            yield from self._thought(harmony.MESSAGE_ENDS, not form.is_continued)
        # A prompt that ends within a message, or a model that writes no header, gives text first.
        is_in_text = form.stage == "answer"
        while not self.is_done:
            if is_in_text:
                if self._is_answer_bound:
                    return
                if isinstance(form.calls, CallLayout):
                    yield from self._answer(form.calls, harmony.MESSAGE_ENDS)
                else:
                    yield from scanner.show_until(harmony.MESSAGE_ENDS, "text")
                if not self.is_done:
                    scanner.show("text")
                is_in_text = False
                continue
            yield from scanner.run(SPACE)
            if not (yield from scanner.peek()):
                return
            if (yield from scanner.sees(*harmony.HEADER_STARTS)):
                is_in_text = yield from self._message(form)
            elif (yield from scanner.accept(*harmony.MESSAGE_ENDS)):
                scanner.discard()
            else:
                is_in_text = True

    def _message(self, form: ReplyForm) -> Steps[bool]:
        """Read a header, and its message if that is a call or a thought. Return if it is text."""
        if (header := (yield from harmony.read_header(self.scanner))) is None:
            return False
        names = self._call.functions if form.calls == "harmony" and header.addressee else ()
        if name := max(filter(header.calls, names), key=len, default=""):
            self._call.begin(name)
            return not (yield from self._calls(read_object(self._call)))
        if header.is_thought:
            yield from self._thought(harmony.MESSAGE_ENDS)
        return not header.is_thought
