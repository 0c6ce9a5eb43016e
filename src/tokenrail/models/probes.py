"""What a probe may write and how to read it, for the models that run one and the tasks."""

import json
import math

from tokenrail.cursor.outline import Outline
from tokenrail.errors import RequestError
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import sequence
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import quoting, root_of
from tokenrail.grammar.regex import python
from tokenrail.grammar.schema.text_fields import (
    is_quote,
    list_shape,
    node_at,
    string_after,
    strings_of,
)
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Probe, Query
from tokenrail.types.results import Logprob

# A tokenizer joins the closing quote to what follows it.
_AFTER_VALUE, _AFTER_INNER_VALUE = python.parse("[,}]?"), python.parse(r"[\]}]{0,3},?")


class ProbedField:
    """The one string that a probe writes. `recognizer` is None if the source has none to give."""

    def __init__(self, query: Query, goal: Probe) -> None:
        if not isinstance(query.constraint, JsonSchema) or query.source is None:
            raise RequestError("A probe needs a JSON Schema and a source. Give both.")
        self._goal, self._source = goal, Source.of(query.source)
        node = node_at(root_of(query.constraint), [*goal.within, goal.field])
        opening = " " if query.beginning else ""
        after = _AFTER_INNER_VALUE if goal.within else _AFTER_VALUE
        if node and (array := list_shape(node)):
            node, after = array.rest, _AFTER_INNER_VALUE
            opening += "" if query.beginning.endswith(",") else "["
        self._is_quote = node is not None and is_quote(node)
        self.recognizer: Recognizer | None = None
        if (
            node
            and strings_of(node)
            and (value := string_after(opening, quoting(node, self._source)))
        ):
            symbol = rules.build(sequence(value, after))
            self.recognizer = Recognizer(symbol, lambda _: None, scope=self._source.scope)

    def is_over(self, data: bytearray, entries: list[Logprob]) -> bool:
        """Whether more of the string would change nothing."""
        if string_in(data) is not None:
            return True
        if self._is_quote:
            return likelihood(entries) < self._goal.least_likely
        # Of a string in the model's own words, only the first token's likelihood is of use.
        return not self._source.may_hold(bytes(data.partition(b'"')[2]))


def likelihood(entries: list[Logprob]) -> float:
    """How likely the model finds the string that it has written so far.

    The first token says whether the field is there at all, and the drawn ones what it is. What the
    mask took from those counts half, as it is often only another spelling.
    """
    drawn = [entry for entry in entries[1:] if not entry.forced]
    total = sum(entry.logprob + entry.constrained_logprob for entry in drawn) / 2
    return math.exp(total + sum(entry.logprob for entry in entries[:1]))


def string_in(data: bytes | bytearray) -> str | None:
    """The first JSON string of `data`, or None if it has not closed."""
    data = data.lstrip(b" [")
    values = Outline(data).values
    is_whole = values and not values[0].is_open
    return json.loads(data[: values[0].end]) if is_whole else None
