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

    __slots__ = (
        "_call",
        "_is_answer_bound",
        "_is_answer_free",
        "_is_bound",
        "_must_call",
        "_steps",
        "_tools",
        "is_done",
        "is_thinking",
        "scanner",
    )

    def __init__(self, form: ReplyForm | None, grammar: str | None) -> None:
        self.scanner = Scanner()
        self.is_thinking = bool(form and form.stage == "thought")
        self.is_done = False
        """Whether the reply has made the one call that it may."""
        self._is_bound = grammar is not None
        self._must_call = bool(form and form.tools and form.tools.is_required)
        # If so, the reply is either calls or an answer, and no tag within the answer counts.
        self._is_answer_bound = grammar is not None and binds_answer(grammar)
        self._is_answer_free = not (self._must_call or self._is_answer_bound)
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
            yield from self.scanner.accept(tags.closer)
            if self._is_answer_free:
                yield from self.scanner.run(_LINE_BREAKS)
            else:
                yield from self.scanner.accept(tags.gap)
            self.scanner.discard()
        if isinstance(form.calls, CallLayout):
            yield from self._answer(form.calls)

    def _opener(self, form: ReplyForm) -> Steps[ThoughtTags | None]:
        """Read the tag that opens a thought, if the reply starts with one."""
        openers = {tags.opener: tags for tags in form.thoughts(self._is_answer_free)}
        if self._is_answer_free:
            yield from self.scanner.run(SPACE)
        else:
            openers |= {tags.lead + opener: tags for opener, tags in openers.items()}
        return openers.get((yield from self.scanner.accept(*openers)))

    def _thought(self, closers: Sequence[str], is_fresh: bool = True) -> Steps[None]:
        """Read a thought up to its closer. The space at both of its ends is dropped."""
        self.is_thinking = True
        if is_fresh:
            yield from self.scanner.run(SPACE)
            self.scanner.discard()
        if not (yield from self.scanner.show_until(closers, "reasoning")):
            self.scanner.show("reasoning")  # It may be continued, so its last space matters.
        self.scanner.discard()
        self.is_thinking = False

    def _answer(self, layout: CallLayout, ends: Sequence[str] = ()) -> Steps[None]:
        """Read text and calls, up to one of `ends`. The space next to calls is dropped."""
        scanner = self.scanner
        tools = self._tools
        assert tools
        bare_start = layout.bare_start
        follows_call = False
        while True:
            yield from scanner.run(SPACE)
            if not (yield from scanner.sees(*layout.openers, bare_start)):
                if follows_call and not (yield from scanner.peek()):
                    scanner.discard()
                if self._is_answer_bound and not ends:
                    return
                if (yield from scanner.show_until([*layout.openers, *ends], "text")) in ("", *ends):
                    return
            follows_call = yield from self._calls(layout.read(self._call, tools.allows_several))
            if self.is_done or (self._is_answer_bound and not follows_call and not ends):
                return
            if not follows_call:
                bare_start = ""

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
        # A grammar knows only this end of a message, so the others are text under one.
        ends = (harmony.END,) if self._is_bound else harmony.MESSAGE_ENDS
        names = self._call.functions if form.calls == "harmony" else ()
        header = harmony.OPEN_HEADERS.get(form.stage)
        is_fresh = not form.is_continued
        while True:
            if header and (name := header.tool_of(names)):
                self._call.begin(name)
                yield from self._calls(read_object(self._call))
            elif header and header.channel == "analysis":
                yield from self._thought(ends, is_fresh)
            elif header:
                is_last = self._is_bound and header.channel == "final" and not self._must_call
                if isinstance(form.calls, CallLayout):
                    yield from self._answer(form.calls, () if is_last else ends)
                elif not is_last:
                    yield from scanner.show_until(ends, "text")
                if is_last:
                    return
                if not self.is_done:
                    scanner.show("text")
            if self.is_done:
                return
            is_fresh = True
            header = yield from harmony.read_header(scanner)
            if header is None:
                return
