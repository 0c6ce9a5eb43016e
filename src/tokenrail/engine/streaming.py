"""A sequence's progress as pieces, none of which is ever taken back or splits a character."""

import codecs

from tokenrail.engine.sequence import Sequence
from tokenrail.reply.calls import calls_so_far
from tokenrail.reply.splitter import Splitter, possible_start
from tokenrail.types.results import CallPiece, Output, Piece

_GROWTH = 1.01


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
        self._splitter = Splitter(reply) if reply.has_markers else None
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
        end = possible_start(text, sequence.request.stops.texts)
        reasoning, text, self._held = "", text[:end], text[end:]
        if self._splitter:
            self._splitter.feed(text)
            reasoning, text = self._splitter.take()
        piece = self._piece(text, reasoning, settled)
        # The calls are read from their start each time, and so ever more seldom.
        if self._splitter and len(self._splitter.calls) > self._calls_read * _GROWTH:
            self._calls_read = len(self._splitter.calls)
            piece.calls = self._more_of(calls_so_far(sequence.request.reply, self._splitter.calls))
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
        piece.stop_string = sequence.stop_string
        if self._splitter:
            # Until it has its last text, the splitter is in a cycle that keeps the reply alive.
            rest = bytes(sequence.data[self._read : sequence.cut])
            self._splitter.feed(self._held + self._decoder.decode(rest, final=True), is_last=True)
        if self._splitter and output.tool_calls:
            piece.calls = self._more_of(calls_so_far(sequence.request.reply, self._splitter.calls))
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
