"""A model behind tokenrail's own server, which takes each query as it is."""

import dataclasses
import json
from typing import Any

from tokenrail.chat.images import Illustrated, has_images
from tokenrail.chat.messages import described, normalised, text_of
from tokenrail.checkpoint.tuning_file import tuning_from
from tokenrail.config import EngineConfig
from tokenrail.errors import RequestError, TokenrailError
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.models.base import Abilities, OnPiece
from tokenrail.models.continuation import begun_output
from tokenrail.models.remote import wire
from tokenrail.models.remote.bodies import image_parts, require_json
from tokenrail.models.remote.connection import Connection, Rejected
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.text_model import is_continued
from tokenrail.models.remote.threaded import ThreadedModel
from tokenrail.models.remote.written import Call
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Query
from tokenrail.types.results import Output, Piece, Result


class OwnServerModel(ThreadedModel):
    """It gives what the same model gives in this process, and so never asks again."""

    def __init__(self, config: EngineConfig, connection: Connection, said: dict[str, Any]) -> None:
        """`said` is what the server says that it can do."""
        super().__init__(config)
        self._name, self._connection = config.model, connection
        names = {field.name for field in dataclasses.fields(Abilities)} - {"concurrency"}
        abilities = {name: said[name] for name in names & said.keys()}
        if tuning := abilities.get("tuning"):
            abilities["tuning"] = tuning_from(tuning, connection.address.url)
        self.abilities = dataclasses.replace(self.abilities, **abilities)

    def prepare(self, query: Query) -> Question:
        if isinstance(query.tools, list | tuple):
            query = dataclasses.replace(query, tools=list(map(described, query.tools)))
        if has_images(query.prompt):
            chat = Illustrated(query.prompt)
            messages = chat.with_parts(normalised(chat.messages), image_parts)
            query = dataclasses.replace(query, prompt=messages)
        return super().prepare(query)

    def answer(self, question: Question, on_piece: OnPiece | None) -> Result[Any]:
        query = question.query
        body = {"model": self._name, "format": wire.FORMAT, "query": wire.query_to_json(query)}
        require_json(body)
        try:
            if on_piece:
                return self._streamed(question, body, on_piece)
            result = self._connection.post(
                wire.PATH, body, lambda data: wire.result_from_json(query, data)
            )
        except Rejected as rejected:
            raise self._error_of(rejected) from None
        for output in () if query.goal else result.outputs:
            _judge(question, output)
        return result

    def _streamed(self, question: Question, body: dict[str, Any], on_piece: OnPiece) -> Result[Any]:
        """Last pieces wait for the stream's end, as judging them would hold up the event loop."""
        last: dict[int, Piece] = {}

        def take(data: Any) -> None:
            piece = wire.piece_from_json(data)
            if piece.output:
                last[piece.index] = piece
            else:
                on_piece(piece)

        def outputs() -> list[Output[Any]]:
            if sorted(last) != list(range(question.query.sampling.n)):
                raise ValueError("an output has not ended")
            return [output for index in sorted(last) if (output := last[index].output)]

        result = Result([], self._connection.stream(wire.PATH, body, take, outputs))
        for index, output in enumerate(result.outputs):
            _judge(question, output)
            on_piece(last[index])
        return result

    def _error_of(self, rejected: Rejected) -> TokenrailError:
        return (
            wire.error_from_json(rejected.details)
            or self._connection.setup_error(rejected, self._name, wire.PATH)
            or RequestError(f"{rejected}.")
        )


def _judge(question: Question, output: Output[Any]) -> None:
    """The server has no validators and no classes, so its word on an output is not the last."""
    constraint = question.rules.constraint
    calls = [Call(call.name, json.dumps(call.arguments)) for call in output.tool_calls]
    if output.valid is False:
        return
    if (
        constraint
        and not isinstance(constraint, JsonSchema)
        and recognizer_of(constraint).has_tokens
    ):
        # Only the server has the tokens that such a grammar names.
        output.value = output.text
        return
    sent = output.error
    for begun in _beginnings(question):
        output.error = sent
        question.judge(output, calls, begun)
        if output.valid is not False:
            return
    output.fields = {}


def _beginnings(question: Question) -> list[str]:
    """What a continued message may hold of the answer. Some templates trim a message."""
    query, constraint = question.query, question.rules.constraint
    if not (constraint and is_continued(query)):
        return [""]
    message = text_of(query.prompt[-1].get("content"))
    return [begun_output(constraint, text)[1] for text in (message, message.rstrip())]
