"""Turn a query and its answer into tokens, with the mask at each place where the model chooses."""

import collections
import zlib
from typing import NamedTuple

import numpy as np

from tokenrail.bitmask import allows, word_count
from tokenrail.cursor.compiler import compiler_for
from tokenrail.engine.request import Request
from tokenrail.errors import RequestError
from tokenrail.models.local.model import LocalModel
from tokenrail.models.local.rounds import RoundsQuery
from tokenrail.types.query import Query


class TrainingSequence(NamedTuple):
    """A prompt and its answer."""

    tokens: list[int]
    prompt_length: int
    # For each token that the model has to choose, by its index: the bitmask, compressed.
    masks: dict[int, bytes]


def allowed_by(mask: bytes, vocab_size: int) -> np.ndarray:
    """A boolean for each token."""
    bits = np.frombuffer(zlib.decompress(mask), np.uint8)
    return np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)


def sequence_of(model: LocalModel, query: Query, answer: str) -> TrainingSequence:
    """Walk the answer through the engine's own request for the query, as decoding would."""
    prepared = model.prepare(query)
    request = prepared.requests[0] if isinstance(prepared, RoundsQuery) else prepared
    assert isinstance(request, Request) and request.compiled
    cursor, tokens = request.compiled.cursor(request.cursor_options), list(request.prompt)
    healed = b"".join(map(request.bytes_of, request.healed))
    rest = healed + (request.reply.format.before_answer + answer).encode()
    words, masks = np.zeros(word_count(len(model.tokenizer)), np.int32), {}
    planned: collections.deque[int] = collections.deque()
    while rest or cursor.can_go_on:
        if rest and not planned:
            planned.extend(_tokens_of(model, tokens, rest))
        if forced := cursor.forced().certain:
            following = forced
        else:
            following = (planned[0] if rest else min(request.stop_ids),)
            cursor.fill(words)
            if allows(words, following[0]) and np.unpackbits(words.view(np.uint8)).sum() > 1:
                masks[len(tokens)] = zlib.compress(words.tobytes(), 1)
        for token in following:
            data = request.bytes_of(token)
            if not (rest.startswith(data) and cursor.accept(token)):
                at = rest.decode(errors="replace")[:40]
                raise RequestError(f"its record cannot be written under the schema, at {at!r}")
            tokens.append(token)
            rest = rest[len(data) :]
            if token in request.stop_ids:
                return _checked(model, request, tokens, masks)
            if planned and planned.popleft() != token:
                planned.clear()
    return _checked(model, request, tokens, masks)


def _tokens_of(model: LocalModel, before: list[int], data: bytes) -> list[int]:
    """The tokens of an answer's rest, which may begin within a character."""
    text = data.lstrip(bytes(range(0x80, 0xC0)))
    vocabulary = compiler_for(model.tokenizer).vocabulary
    first = vocabulary.fewest_tokens(data[: len(data) - len(text)]) or []
    return [*first] or model.requests.tokens_after(before, text.decode())


def _checked(
    model: LocalModel, request: Request, tokens: list[int], masks: dict[int, bytes]
) -> TrainingSequence:
    model.requests.room_after(tokens, 0)
    return TrainingSequence(tokens, len(request.prompt), masks)
