"""Ask for each text field of a record on its own, and keep what the model believes in.

Writing a whole record, a small model fills absent fields with any words of the text, passes over
present ones, and then copies its own mistakes. A *probe* begins the record with one field, and has
the model write its best string for it. Fields that copy the same words then compete for them.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.text_fields import TextField
from tokenrail.models.probes import likelihood, string_in
from tokenrail.types.results import Output, Span

# Copied words that are less likely than this are left out.
LEAST_LIKELY = 0.02
# A field that is this likely keeps its words, even if another has them too.
_SURE = 0.9
# A field in the model's own words is left out if the model is less sure than this that it is there.
_PRESENT = 0.5
_MOST_OCCURRENCES = 256


class Verdict(NamedTuple):
    """What the probes found of one field.

    `text` and `span` are None if the field is absent, or is left open for the model.
    """

    text: str | None
    span: Span | None
    confidence: float
    is_open: bool = False


def sharing_fields(examples: Iterable[tuple[str, Any]]) -> set[frozenset[str]]:
    """The pairs of fields of which, in some example, one's text is a part of the other's."""
    pairs = set()
    for text, record in examples:
        values = record.items() if isinstance(record, dict) else ()
        strings = [(name, value) for name, value in values if value and isinstance(value, str)]
        for (inner, part), (outer, whole) in itertools.permutations(strings, 2):
            if part in whole and text.count(part) == 1:
                pairs.add(frozenset([inner, outer]))
    return pairs


def verdicts(
    outputs: dict[TextField, Output], source: Source, sharing: set[frozenset[str]]
) -> dict[str, Verdict]:
    """Settle each optional field from its probe. The others only compete for words."""
    chances = {field: likelihood(output.logprobs or []) for field, output in outputs.items()}
    claims: dict[TextField, Span] = {}
    kept: dict[TextField, Span] = {}
    settled = {}

    def rivals(field: TextField, span: Span, among: dict[TextField, Span]) -> Iterator[TextField]:
        for other, (start, end) in among.items():
            may_share = other is field or frozenset([field.name, other.name]) in sharing
            if start < span[1] and span[0] < end and not may_share:
                yield other

    for field in sorted(outputs, key=lambda field: (field.is_optional, -chances[field])):
        text = string_in(outputs[field].text.encode()) or ""
        spans = list(itertools.islice(source.spans(text), _MOST_OCCURRENCES))
        if spans and chances[field] >= LEAST_LIKELY:
            span = claims[field] = min(spans, key=lambda span: any(rivals(field, span, kept)))
            if (
                not field.is_optional
                or chances[field] >= _SURE
                or not any(rivals(field, span, kept))
            ):
                kept[field] = span
        if spans:
            is_open = False
        elif field.is_quote:
            # It is longer than the budget, which the record's own request then cuts it to.
            is_open = chances[field] >= LEAST_LIKELY
        else:
            is_open = likelihood((outputs[field].logprobs or [])[:1]) >= _PRESENT
        settled[field] = Verdict(
            None, None, chances[field] if is_open else 1 - chances[field], is_open
        )
    for field, span in kept.items():
        chance = chances[field]
        share = chance / (chance + sum(chances[rival] for rival in rivals(field, span, claims)))
        settled[field] = Verdict(source.text[slice(*span)], span, chance * share)
    return {field.name: verdict for field, verdict in settled.items() if field.is_optional}
