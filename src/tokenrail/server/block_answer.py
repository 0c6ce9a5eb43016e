"""What Responses and Messages share: an answer that is a list of blocks, or their events."""

import abc
import contextlib
import json
from collections.abc import AsyncIterator, Iterable

import fastapi

from tokenrail.engine.request import Request
from tokenrail.server.answers import EventStream
from tokenrail.server.blocks import Blocks, Event, as_whole
from tokenrail.server.content import Data
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.types.results import Output, Piece


def event_text(event: Data) -> str:
    """A server-sent event that is named after its type."""
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


class BlockAnswer(abc.ABC):
    """Writes a response that is made of blocks, whole or as a stream."""

    def __init__(self, dispatcher: Dispatcher, request: Request) -> None:
        self.dispatcher, self.request, self.blocks = dispatcher, request, Blocks(request)

    @abc.abstractmethod
    def finished(self, last: Piece, output: Output) -> Data:
        """The whole response. It is asked for once, after all events."""

    @abc.abstractmethod
    def first_events(self) -> Iterable[Data]: ...

    @abc.abstractmethod
    def events_of(self, event: Event) -> Iterable[Data]: ...

    @abc.abstractmethod
    def last_events(self, whole: Data) -> Iterable[Data]: ...

    @abc.abstractmethod
    def error_events(self, refusal: Refusal) -> Iterable[Data]: ...

    def events_in(self, piece: Piece) -> list[Data]:
        return [data for event in self.blocks.events(piece) for data in self.events_of(event)]

    def written(self, events: Iterable[Data]) -> str:
        return "".join(map(event_text, events))

    async def respond(self, client: fastapi.Request, is_streamed: bool) -> fastapi.Response:
        if is_streamed:
            return EventStream(self._stream())
        (last,) = await self.dispatcher.last_pieces([self.request], client)
        assert last.output
        self.events_in(as_whole(last))
        return json_response(self.finished(last, last.output))

    async def _stream(self) -> AsyncIterator[str]:
        yield self.written(self.first_events())
        try:
            async with contextlib.aclosing(self.dispatcher.pieces([self.request], True)) as pieces:
                async for piece in pieces:
                    events = self.events_in(piece)
                    if piece.output:
                        events += self.last_events(self.finished(piece, piece.output))
                    if events:
                        yield self.written(events)
        except Refusal as refusal:
            yield self.written(self.error_events(refusal))
