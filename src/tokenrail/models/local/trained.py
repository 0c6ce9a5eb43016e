"""The engine's request for a record that the model was trained to write under its masks.

Such a model cannot score labels, as it never learnt the tokens that were forced. So the options'
probabilities are read from the tokens that it could have drawn.
"""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from tokenrail.cursor.outline import Outline, Value
from tokenrail.engine.request import Request
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.options import options_of
from tokenrail.grammar.schema.text_fields import record_shape
from tokenrail.models.local.rounds import Rounds, RoundsQuery
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import Logprob

_ALTERNATIVES = 20
# The values of each choice, by its path: the record itself, or a field at its top.
Choices = dict[tuple[str | int, ...], list[Any]]


def trained_answer(request: Request) -> Request | RoundsQuery:
    request, schema = dataclasses.replace(request, ignores_removed=True), request.reply.constraint
    if not (isinstance(schema, JsonSchema) and request.params.n == 1):
        return request
    root = root_of(schema)
    shape = record_shape(root)
    nodes = {(name,): shape.node(at) for name, at in shape.indices.items()} if shape else {(): root}
    choices: Choices = {
        path: [option.value for option in options]
        for path, node in nodes.items()
        if (options := options_of(node))
    }
    if not choices:
        return request
    rounds = _with_probabilities(request, choices)
    return RoundsQuery(request.given_prompt, next(rounds), rounds)


def _with_probabilities(request: Request, choices: Choices) -> Rounds:
    wanted = request.params.logprobs
    params = request.params.model_copy(update={"logprobs": wanted or _ALTERNATIVES})
    (output,) = yield [dataclasses.replace(request, params=params)]
    entries = output.logprobs or []
    written = b"".join(request.bytes_of(entry.token_id) for entry in entries)
    for value in Outline(written, request.cursor_options.healed_size).values:
        if value.path in choices and (report := output.fields.get(value.pointer)):
            shares = _shares(request, entries, written, value, choices[value.path])
            output.fields[value.pointer] = dataclasses.replace(report, probabilities=shares)
    output.logprobs = None if wanted is None else entries
    return output


def _shares(
    request: Request, entries: Sequence[Logprob], written: bytes, value: Value, options: list[Any]
) -> dict[Any, float]:
    """Each option's probability. Options that begin with the same undrawn token share its own."""
    before = written[: value.start]
    texts = {each: before + json.dumps(each, ensure_ascii=False).encode() for each in options}
    shares, reached, start = dict.fromkeys(options, 0.0), 1.0, 0
    for entry in entries:
        end = start + len(request.bytes_of(entry.token_id))
        if start < value.end and value.start < end and not entry.forced:
            for other in (each for each in entry.top_allowed if each.token_id != entry.token_id):
                begun = written[:start] + request.bytes_of(other.token_id)
                meant = [k for k, text in texts.items() if begun[: len(text)] == text[: len(begun)]]
                for option in meant:
                    shares[option] += reached * math.exp(other.constrained_logprob) / len(meant)
            reached *= math.exp(entry.constrained_logprob)
        start = end
    shares[json.loads(written[value.start : value.end])] += reached
    total = sum(shares.values())
    return {option: share / total for option, share in shares.items()}
