"""Keep a quote that is meant to be a printed date or number to the text's mentions of those.

Left to itself, a small model adds the time to a date, or takes the time or a code in its place.
"""

import re
from typing import Any

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.mentions.find import find_mentions
from tokenrail.mentions.mention import Kind
from tokenrail.tasks.driver import Task
from tokenrail.tasks.findings import Field, Place, is_plain_quote, overlaps, value_in
from tokenrail.tasks.probes import LEAST_LIKELY, SURE, Probed, among
from tokenrail.tasks.questions import as_words
from tokenrail.types.query import Query
from tokenrail.types.results import Span

_KINDS: tuple[Kind, ...] = ("date", "number")
_DATE, _TIME = re.compile(r"\bdate\b", re.IGNORECASE), re.compile(r"time", re.IGNORECASE)
_PLAUSIBLE = 0.5
# One example may be a date or a number by chance.
_FEWEST_SHOWN = 2
# So many examples show that a field is there as a rule.
_ENOUGH = 3
# A date or a number that takes the place of other words keeps this much of its chance.
_SECOND_CHOICE = 0.2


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


def is_always_there(field: Field, examples: list[tuple[str, Any]]) -> bool:
    """Whether there are enough examples to tell, and each has a value for the field."""
    return len(examples) >= _ENOUGH and all(value_in(record, field.name) for _, record in examples)


def as_printed(
    kind: Kind | None, query: Query, probe: Probed, place: Place, is_usual: bool
) -> Task[Probed]:
    """Ask again among the window's dates or numbers, if the words have digits and are none.

    A field that `is_usual` keeps that answer however unlikely it is, if the model began a value.
    """
    is_worded = probe.text and not any(map(str.isdigit, probe.text))
    if not kind or is_worded or probe.presence < LEAST_LIKELY:
        return probe
    source, (low, high) = Source.of(place.source), place.bounds
    spans = [(low + start, low + end) for start, end in spans_of(kind, source.text[low:high])]
    if not spans or set(spans) & set(probe.spans):
        return probe
    again = yield from among(spans, query, source)
    if not again.spans:
        return probe
    # The model meant these words, if it only wrote more or fewer of them.
    was_meant = any(overlaps(span, first) for span in again.spans for first in probe.spans)
    chance = max(again.chance, probe.chance) * (1.0 if was_meant else _SECOND_CHOICE)
    # A part of a long text need not have what every whole example has.
    if is_usual and probe.presence >= SURE and not place.is_part:
        chance = max(chance, LEAST_LIKELY)
    return Probed(again.text, again.spans, chance, probe.presence)
