"""A sequence's progress as pieces, none of which is ever taken back or splits a character."""

import codecs
import itertools
from collections.abc import Collection

from tokenrail.engine.sequence import Sequence
from tokenrail.reply import Reply
from tokenrail.types.reply_format import BLANKS
from tokenrail.types.results import CallPiece, Output, Piece

_GROWTH = 1.01


def _possible_start(text: str, markers: Collection[str]) -> int:
    """Find from where the end of `text` could grow into one of `markers`."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


class _Gate:
    """Lets text through up to the first of some markers. `blanks` before that do not pass."""

    def __init__(self, *markers: str, blanks: str = "") -> None:
        self._markers, self._blanks, self._held = markers, blanks, ""
        self.found = ""

    def split(self, more: str) -> tuple[str, str]:
        """Take more text, and return what is now known to be before the marker, and after it."""
        if self.found:
            return "", more
        text = self._held + more
        found = [(text.find(each), -len(each), each) for each in self._markers if each in text]
        if found:
            at, _, marker = min(found)
            # A longer marker that begins with it may be under way.
            if not any(each.startswith(text[at:]) and each != marker for each in self._markers):
                self.found = marker
                return text[:at].rstrip(self._blanks), text[at + len(marker) :]
        passed = text[: _possible_start(text, self._markers)].rstrip(self._blanks)
        self._held = text[len(passed) :]
        return passed, ""


class _Start:
    """Holds text back until it is known which of some markers that begins with, if any."""

    def __init__(self, *markers: str, blanks: str = "", drops_blanks: bool = False) -> None:
        self._markers, self._held = list(filter(None, markers)), ""
        self._blanks, self._drops_blanks = blanks, drops_blanks
        # None until it is known, and "" for none of them.
        self.found: str | None = None

    def after(self, more: str) -> str:
        if self.found is not None:
            return more
        self._held += more
        texts = [self._held, self._held.lstrip(self._blanks)]
        for marker, text in itertools.product(self._markers, texts):
            if text.startswith(marker):
                self.found = marker
                return text.removeprefix(marker)
        if not texts[1] or any(m.startswith(text) for m in self._markers for text in texts):
            return ""
        self.found = ""
        return texts[1] if self._drops_blanks else texts[0]


class _Splitter:
    """`Reply.split` for a text that is still growing."""

    def __init__(self, reply: Reply) -> None:
        form, syntax = reply.format, reply.syntax
        blanks, call_blanks = BLANKS if form.think_gap else "", BLANKS if form.call_gap else ""
        self._reply, self._opening = reply, _Start(form.think_open, blanks=blanks)
        self._thought = _Start(blanks=blanks, drops_blanks=True)
        self._closing = _Gate(form.think_close, blanks=blanks)
        self._gap = _Start(blanks="" if reply.has_own_blanks else blanks, drops_blanks=True)
        triggers = [syntax.lead + syntax.trigger, syntax.trigger] if reply.tools else []
        # Calls either take the answer's place, or may begin anywhere in it.
        starts, ends = (triggers, []) if syntax.is_at_start or reply.constraint else ([], triggers)
        self._answer = _Start(form.before_answer, *starts, blanks=call_blanks)
        # The text from the trigger on.
        self.calls = ""
        ends = [*ends, form.answer_end] if form.answer_end else ends
        self._end = _Gate(*ends, blanks=call_blanks if triggers else "")

    def split(self, text: str) -> tuple[str, str]:
        """Take more text, and return the reasoning and the content that it adds."""
        reply, reasoning = self._reply, ""
        if reply.format.may_open:
            text = self._opening.after(text)
        if reply.is_thinking or self._opening.found:
            reasoning, text = self._closing.split(text)
            reasoning, text = self._thought.after(reasoning), self._gap.after(text)
        text = self._answer.after(text)
        has_calls = self._answer.found and self._answer.found != reply.format.before_answer
        if has_calls:
            self.calls = (self.calls or reply.syntax.trigger) + text
            return reasoning, ""
        content, rest = self._end.split(text)
        if self._end.found and self._end.found != reply.format.answer_end:
            self.calls = (self.calls or reply.syntax.trigger) + rest
        return reasoning, content


class Streamer:
    """Turns a sequence's progress into pieces.

    It reads each token once, so that a stream costs no more than the whole output.
    """

    def __init__(self, sequence: Sequence, index: int) -> None:
        self._sequence, self._index = sequence, index
        # How much has been sent of each.
        self._tokens = self._text = self._reasoning = 0
        self._read = sequence.request.cursor_options.healed_size
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Text that may yet turn out to be a stop string.
        self._held = ""
        reply = sequence.request.reply
        self._splitter = _Splitter(reply) if reply.has_markers else None
        # How much has been sent of each call's arguments, and the text's size at the last look.
        self._arguments: list[int] = []
        self._calls_read = 0

    def next_piece(self) -> Piece | None:
        """Return what has become certain, if anything. The cursor must be at the output's end."""
        sequence = self._sequence
        settled = sequence.cursor.settle() if sequence.cursor else sequence.length
        if settled <= self._tokens:
            return None
        start, self._read = self._read, max(self._read, sequence.ends[settled - 1])
        text = self._held + self._decoder.decode(bytes(sequence.data[start : self._read]))
        end = _possible_start(text, sequence.request.stops.texts)
        reasoning, text, self._held = "", text[:end], text[end:]
        if self._splitter:
            reasoning, text = self._splitter.split(text)
        piece = self._piece(text, reasoning, settled)
        # The calls are read from their start each time, and so ever more seldom.
        if self._splitter and len(self._splitter.calls) > self._calls_read * _GROWTH:
            self._calls_read = len(self._splitter.calls)
            piece.calls = self._more_of(sequence.request.reply.calls_so_far(self._splitter.calls))
        return piece

    def _more_of(self, calls: list[tuple[str, str]]) -> list[CallPiece]:
        pieces = []
        for number, (name, text) in enumerate(calls):
            if number == len(self._arguments):
                self._arguments.append(0)
            if more := text[self._arguments[number] :]:
                pieces.append(
                    CallPiece(number, self._sequence.id_of_call(number, name), name, more)
                )
                self._arguments[number] = len(text)
        return pieces

    def last_piece(self, output: Output) -> Piece:
        reasoning = (output.reasoning or "")[self._reasoning :]
        sequence = self._sequence
        piece = self._piece(output.text[self._text :], reasoning, sequence.length, output)
        if output.tool_calls and self._splitter:
            rest = bytes(sequence.data[self._read : sequence.cut])
            self._splitter.split(self._held + self._decoder.decode(rest, final=True))
            piece.calls = self._more_of(sequence.request.reply.calls_so_far(self._splitter.calls))
        return piece

    def _piece(self, text: str, reasoning: str, end: int, output: Output | None = None) -> Piece:
        sequence, start = self._sequence, self._tokens
        self._tokens = end
        self._text += len(text)
        self._reasoning += len(reasoning)
        has_logprobs = sequence.request.params.logprobs is not None
        logprobs = list(filter(None, sequence.logprobs[start:end])) if has_logprobs else None
        tokens = sequence.reported_tokens(start, end)
        return Piece(text, reasoning, tokens, logprobs, self._index, output)
