"""The engine's request for a `Probe`: one string, which ends once more would change nothing."""

import functools

from tokenrail.engine.request import Request
from tokenrail.errors import RequestError
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import sequence
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.regex import python
from tokenrail.grammar.schema.text_fields import text_fields
from tokenrail.models.base import Answer
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.models.probes import likelihood, string_in
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Probe, Query
from tokenrail.types.results import Logprob, Output, Result

# A tokenizer joins the closing quote to what follows it.
_AFTER_VALUE = python.parse("[,}]?")


def probe_request(
    builder: RequestBuilder, query: Query, goal: Probe, prompt: list[int], beginning: str
) -> Request | Answer:
    """Build the request, or give the answer if there is nothing that the model could write.

    `prompt` ends where the answer begins, and `beginning` comes after it.
    """
    if not isinstance(query.constraint, JsonSchema) or query.source is None:
        raise RequestError("A probe needs a JSON Schema and a source. Give both.")
    source = Source.of(query.source)
    fields = text_fields(root_of(query.constraint, source))
    field = next((each for each in fields if each.name == goal.field), None)
    if field is None or field.value is None:
        return Answer(Result(prompt, [Output("", [], "stop", logprobs=[])]))
    symbol = rules.build(sequence(field.value, _AFTER_VALUE))
    recognizer = Recognizer(symbol, lambda _: None, scope=source.scope)
    is_over = functools.partial(_is_over, goal, field.is_quote, source)
    return builder.of_probe(prompt, beginning, recognizer, query.sampling, is_over)


def _is_over(
    goal: Probe, is_quote: bool, source: Source, data: bytearray, entries: list[Logprob]
) -> bool:
    if string_in(data) is not None:
        return True
    if is_quote:
        return likelihood(entries) < goal.least_likely
    # Of a string in the model's own words, only the first token's likelihood is of use.
    return data.partition(b'"')[2] not in source.data
