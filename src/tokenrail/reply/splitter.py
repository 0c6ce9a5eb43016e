"""Split a reply's text into its reasoning, its content and its calls, whole or as it grows."""

from collections.abc import Collection, Generator, Iterator
from typing import TYPE_CHECKING, Self

from tokenrail.chat.call_reader import read_calls
from tokenrail.types.reply_format import BLANKS

if TYPE_CHECKING:
    from tokenrail.reply.description import Reply


def possible_start(text: str, markers: Collection[str]) -> int:
    """Find from where the end of `text` could grow into one of `markers`."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


class Splitter:
    """Reads one reply from left to right. How the text is cut into pieces changes nothing.

    Its steps are generators, which yield where only more text can decide.
    """

    def __init__(self, reply: "Reply") -> None:
        self._reply, self._steps = reply, self._read(reply)
        # The text that has not been handed out or skipped, and how many characters have.
        self._held, self._taken = "", 0
        self._is_whole = False
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self.has_reasoning = False
        # Where in the text each part begins, once it has. The answer is all after the reasoning.
        self.answer_start: int | None = None
        self.content_start: int | None = None
        self.calls_start: int | None = None

    @classmethod
    def of_whole(cls, reply: "Reply", text: str) -> Self:
        """A splitter that has read a text to which nothing will be added."""
        splitter = cls(reply)
        splitter.feed(text, is_last=True)
        return splitter

    def feed(self, more: str, is_last: bool = False) -> None:
        self._held, self._is_whole = self._held + more, is_last
        next(self._steps, None)

    def take(self) -> tuple[str, str]:
        """Hand out the reasoning and the content that have become certain since the last time."""
        reasoning, content = "".join(self._reasoning), "".join(self._content)
        self._reasoning.clear()
        self._content.clear()
        return reasoning, content

    @property
    def calls(self) -> str:
        """The text of the calls so far, from their trigger on."""
        return "" if self.calls_start is None else self._held[self.calls_start - self._taken :]

    def _read(self, reply: "Reply") -> Iterator[None]:
        if reply.may_think and not (yield from self._read_reasoning()):
            return
        self.answer_start, form = self._taken, reply.format
        is_answer = yield from self._skip_marker(form.before_answer)
        self.content_start = self._taken
        # Calls either take the content's place, or may begin anywhere in it.
        may_call_now = reply.tools and not (reply.triggers or is_answer)
        if not (may_call_now and (yield from self._read_calls_alone())):
            yield from self._read_content()

    def _read_reasoning(self) -> Generator[None, None, bool]:
        """Read the reasoning, if there is any. Returns False if the text ends inside it."""
        reply, form = self._reply, self._reply.format
        blanks = BLANKS if form.think_gap else ""
        if not (reply.is_thinking or (yield from self._skip_marker(form.think_open, blanks))):
            return True
        self.has_reasoning = True
        yield from self._skip_blanks(blanks)
        if not (yield from self._copy_until([form.think_close], self._reasoning, blanks)):
            self._reasoning.append(self._held.rstrip(blanks))
            return False
        self._advance(len(form.think_close))
        if blanks and not reply.has_own_blanks:
            yield from self._skip_blanks(blanks)
        return True

    def _read_calls_alone(self) -> Generator[None, None, bool]:
        """Read calls that stand in the content's place. Returns whether there are any."""
        reply, syntax = self._reply, self._reply.syntax
        blanks = BLANKS if reply.format.call_gap else ""
        for lead in (syntax.lead, ""):
            if (end := (yield from self._end_of(lead + syntax.trigger, blanks))) is not None:
                self.calls_start = self._taken + end - len(syntax.trigger)
                break
        else:
            return False
        if reply.constraint and syntax.is_at_start:
            # Where the trigger is JSON, so may a constrained answer be.
            while not self._is_whole:
                yield
            if not any(read_calls(syntax, self.calls, dict(reply.tools))):
                self.calls_start = None
        return self.calls_start is not None

    def _read_content(self) -> Iterator[None]:
        """Read the content up to its end, and go on to where calls begin, if they may."""
        form, lead, triggers = self._reply.format, self._reply.syntax.lead, self._reply.triggers
        ends = [*triggers, *(lead + each for each in triggers), *filter(None, [form.answer_end])]
        blanks = BLANKS if form.call_gap and triggers else ""
        if not (yield from self._copy_until(ends, self._content, blanks)):
            self._content.append(self._held)
        elif (yield from self._copy_until(triggers, [])):
            self.calls_start = self._taken

    def _advance(self, count: int) -> None:
        self._held, self._taken = self._held[count:], self._taken + count

    def _skip_blanks(self, blanks: str) -> Iterator[None]:
        while not (self._held.lstrip(blanks) or self._is_whole):
            yield
        self._advance(len(self._held) - len(self._held.lstrip(blanks)))

    def _skip_marker(self, marker: str, blanks: str = "") -> Generator[None, None, bool]:
        """Skip `marker` if it comes next, with any `blanks` before it. Returns whether it did."""
        end = yield from self._end_of(marker, blanks)
        self._advance(end or 0)
        return bool(end)

    def _end_of(self, marker: str, blanks: str) -> Generator[None, None, int | None]:
        """Find where `marker` ends in the held text, if it comes next or after some `blanks`."""
        while True:
            # The marker itself may begin with a blank.
            texts = self._held, self._held.lstrip(blanks)
            for text in texts:
                if text.startswith(marker):
                    return len(self._held) - len(text) + len(marker)
            if self._is_whole or not any(map(marker.startswith, texts)):
                return None
            yield

    def _copy_until(
        self, markers: Collection[str], part: list[str], blanks: str = ""
    ) -> Generator[None, None, bool]:
        """Move the text before the first of `markers` to `part`, and drop the `blanks` at its end.

        Returns whether there is a marker. That stays held, as does the text's end if there is none.
        """
        while True:
            text = self._held
            certain = len(text) if self._is_whole else possible_start(text, markers)
            found = min((at for at in map(text.find, markers) if 0 <= at <= certain), default=None)
            if found is not None:
                part.append(text[:found].rstrip(blanks))
                self._advance(found)
                return True
            if self._is_whole:
                return False
            part.append(text[:certain].rstrip(blanks))
            self._advance(len(part[-1]))
            yield
