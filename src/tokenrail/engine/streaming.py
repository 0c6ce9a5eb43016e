"""A sequence's progress as pieces, none of which is ever taken back or splits a character."""

import codecs
from collections.abc import Callable, Iterable

from tokenrail.engine.outputs import output_of
from tokenrail.engine.sequence import Sequence
from tokenrail.types.results import Piece


def _before_possible(text: str, markers: Iterable[str]) -> str:
    """`text` up to its first marker, or to an end that could grow into one."""
    end = len(text)
    for marker in markers:
        place = text.find(marker)
        partial = range(max(len(text) - len(marker), 0), len(text))
        starts = [place] if place >= 0 else [at for at in partial if marker.startswith(text[at:])]
        end = min([end, *starts])
    return text[:end]


class Streamer:
    """A sequence's listener, which hands each piece to `send`."""

    def __init__(
        self, send: Callable[[Piece], object], index: int, is_streamed: bool = True
    ) -> None:
        self._send, self._index, self._is_streamed = send, index, is_streamed
        self._tokens = self._text = self._reasoning = 0

    def __call__(self, sequence: Sequence) -> None:
        if not (self._is_streamed or sequence.finish_reason):
            return
        settled = sequence.settled()
        output = output_of(sequence) if sequence.finish_reason else None
        if output is None and settled == self._tokens:
            return
        reasoning, text = (
            (output.reasoning or "", output.text) if output else self._visible(sequence, settled)
        )
        has_logprobs = sequence.request.params.logprobs is not None
        piece = Piece(
            text=text[self._text :],
            reasoning=reasoning[self._reasoning :],
            token_ids=sequence.reported_tokens(settled)[
                len(sequence.reported_tokens(self._tokens)) :
            ],
            logprobs=list(filter(None, sequence.logprobs[self._tokens : settled]))
            if has_logprobs
            else None,
            index=self._index,
            output=output,
        )
        self._tokens = settled
        self._text, self._reasoning = (
            max(len(text), self._text),
            max(len(reasoning), self._reasoning),
        )
        self._send(piece)

    def _visible(self, sequence: Sequence, settled: int) -> tuple[str, str]:
        request, reply = sequence.request, sequence.request.reply
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(bytes(sequence.data[: sequence.ends[settled - 1]]))[
            request.healed_size :
        ]
        reasoning, text = "", _before_possible(text, request.params.stop)
        if reply.think_close:
            reasoning, text = (
                _before_possible(text, [reply.think_close]),
                text.partition(reply.think_close)[2],
            )
        if reply.tools:
            text = _before_possible(
                text, [reply.syntax.trigger, reply.syntax.lead + reply.syntax.trigger]
            )
        return reasoning, text
