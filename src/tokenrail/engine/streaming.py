"""A sequence's progress as pieces, none of which is ever taken back or splits a character."""

import codecs
from collections.abc import Collection

from tokenrail.engine.sequence import Sequence
from tokenrail.types.results import Output, Piece


def _possible_start(text: str, markers: Collection[str]) -> int:
    """From where the end of `text` could grow into one of `markers`."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


class _Gate:
    """It lets text through up to the first of some markers."""

    def __init__(self, *markers: str) -> None:
        self._markers, self._held = markers, ""
        self._is_past = False

    def split(self, more: str) -> tuple[str, str]:
        """What is now known to come before the marker, and what comes after it."""
        if self._is_past:
            return "", more
        text = self._held + more
        if found := [(text.find(marker), marker) for marker in self._markers if marker in text]:
            self._is_past = True
            return text.partition(min(found)[1])[::2]
        end = _possible_start(text, self._markers)
        self._held = text[end:]
        return text[:end], ""


class Streamer:
    """It reads each token once, so that a stream costs no more than the whole output."""

    def __init__(self, sequence: Sequence, index: int) -> None:
        self._sequence, self._index = sequence, index
        # How much has been sent of each.
        self._tokens = self._text = self._reasoning = 0
        self._read = sequence.request.brief.healed_size
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Text that may yet turn out to be a stop string.
        self._held = ""
        reply, syntax = sequence.request.reply, sequence.request.reply.syntax
        self._thinking = _Gate(reply.think_close) if reply.think_close else None
        self._calls = _Gate(syntax.trigger, syntax.lead + syntax.trigger) if reply.tools else None

    def next_piece(self) -> Piece | None:
        """What has become certain, if anything. The cursor must be at the output's end."""
        sequence = self._sequence
        settled = sequence.cursor.settle() if sequence.cursor else sequence.length
        if settled <= self._tokens:
            return None
        start, self._read = self._read, max(self._read, sequence.ends[settled - 1])
        text = self._held + self._decoder.decode(bytes(sequence.data[start : self._read]))
        end = _possible_start(text, sequence.request.stops.texts)
        reasoning, text, self._held = "", text[:end], text[end:]
        if self._thinking:
            reasoning, text = self._thinking.split(text)
        if self._calls:
            text = self._calls.split(text)[0]
        return self._piece(text, reasoning, settled)

    def last_piece(self, output: Output) -> Piece:
        reasoning = (output.reasoning or "")[self._reasoning :]
        return self._piece(output.text[self._text :], reasoning, self._sequence.length, output)

    def _piece(self, text: str, reasoning: str, end: int, output: Output | None = None) -> Piece:
        sequence, start = self._sequence, self._tokens
        self._tokens = end
        self._text += len(text)
        self._reasoning += len(reasoning)
        has_logprobs = sequence.request.params.logprobs is not None
        logprobs = list(filter(None, sequence.logprobs[start:end])) if has_logprobs else None
        tokens = sequence.reported_tokens(start, end)
        return Piece(text, reasoning, tokens, logprobs, self._index, output)
