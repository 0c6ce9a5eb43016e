"""Keep a quote that is meant to be a printed date or number to the text's mentions of those.

Left to itself, a small model adds the time to a date, or takes the time or a code in its place.
"""

import itertools
import re
from typing import Any

from tokenrail.grammar.schema.field_list import description_of
from tokenrail.mentions.find import find_mentions
from tokenrail.mentions.mention import Kind
from tokenrail.tasks.findings import Field, is_plain_quote, value_in
from tokenrail.tasks.questions import as_words
from tokenrail.types.results import Span

_KINDS: tuple[Kind, ...] = ("date", "number")
_DATE, _TIME = re.compile(r"\bdate\b", re.IGNORECASE), re.compile(r"time", re.IGNORECASE)
_PLAUSIBLE = 0.5
_BETWEEN = " | "
# One example may be a date or a number by chance.
_FEWEST_SHOWN = 2


def printed_kind(field: Field, examples: list[tuple[str, Any]]) -> Kind | None:
    """What a plain quote is in all the examples, or else a date if its description says so."""
    if not is_plain_quote(field.node):
        return None
    shown = [value for _, record in examples if (value := value_in(record, field.name))]
    kinds = [k for k in _KINDS if all((0, len(value)) in spans_of(k, value) for value in shown)]
    if len(shown) >= _FEWEST_SHOWN or not kinds:
        return next(iter(kinds), None)
    words = f"{as_words(field.name)} {description_of(field.node)}"
    return "date" if _DATE.search(words) and not _TIME.search(words) else None


def spans_of(kind: Kind, text: str) -> list[Span]:
    """The text's plausible mentions of one kind, without those that lie within another."""
    found = (m.span for m in find_mentions(text) if m.kind == kind and m.plausibility >= _PLAUSIBLE)
    spans: list[Span] = []
    for span in found:
        if not spans or span[0] >= spans[-1][1]:
            spans.append(span)
    return spans


def listing(text: str, spans: list[Span]) -> tuple[str, dict[Span, Span]]:
    """A text of those mentions alone, and the source's span for each of its own."""
    words = [text[slice(*span)] for span in spans]
    starts = itertools.accumulate((len(each) + len(_BETWEEN) for each in words), initial=0)
    own = [(start, start + len(each)) for start, each in zip(starts, words, strict=False)]
    return _BETWEEN.join(words), dict(zip(own, spans, strict=True))
