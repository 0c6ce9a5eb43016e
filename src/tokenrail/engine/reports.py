"""What to distrust in a valid JSON output, field by field."""

import itertools
import json
import math
import operator
from collections.abc import Iterator

from tokenrail.cursor.outline import Outline, Value
from tokenrail.engine.trace import Override, Trace, without_blanks
from tokenrail.grammar.core.lexemes import BLANKS
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.quotes import Source
from tokenrail.types.results import FieldReport, Origin

_IS_NO_BLANK = bytes(byte not in BLANKS for byte in range(256))
_NUMERAL = b"0123456789.eE+-"


def field_reports(
    document: bytes,
    outline: Outline,
    skipped: int,
    trace: Trace,
    recognizer: Recognizer,
    source: Source | None,
    weight_of_removed: float,
) -> dict[str, FieldReport]:
    """Report each value's confidence, spans and origin, by its JSON pointer.

    `skipped` is the trace's offset of the document's start.
    """
    # The place in the document of each of the trace's offsets.
    places = [*itertools.compress(itertools.count(), document.translate(_IS_NO_BLANK))]
    places.append(len(document))
    logprobs = dict.fromkeys(outline.values, 0.0)
    for offset, logprob, kept in trace.draws:
        if 0 <= offset - skipped < len(places):
            value = outline.owner_of(place := places[offset - skipped])
            # What the mask took in a key says nothing of the value.
            is_inside = value.start <= place < value.end and not value.is_container
            logprobs[value] += logprob + (kept * weight_of_removed if is_inside else 0.0)
    for value in reversed(outline.values):
        if value.children:
            logprobs[value] += sum(map(logprobs.__getitem__, value.children))
    origins: dict[Value, Origin] = {}
    overrides = [
        override._replace(offset=override.offset - skipped) for override in trace.overrides
    ]
    for value, origin in _overridden(overrides, outline, without_blanks(document), places):
        origins.setdefault(value, origin)
    spans = recognizer.spans(json.loads(document)) if recognizer.scope else {}
    return {
        value.pointer: FieldReport(
            math.exp(logprobs[value]),
            spans.get(value.path),
            origins.get(value, "model"),
            spans=source.mentions(spans[value.path]) if source and value.path in spans else (),
        )
        for value in outline.values
        # The record as a whole is no field, unless the budget took some from it.
        if value.path or value.mark != b"{" or value in origins
    }


def _overridden(
    overrides: list[Override], outline: Outline, text: bytes, places: list[int]
) -> Iterator[tuple[Value, Origin]]:
    """Find the values that the budget cut or filled, where the text leaves the model's choice."""
    for offset, preferred, written in overrides:
        if offset < 0:
            continue
        same = sum(itertools.takewhile(bool, map(operator.eq, preferred, text[offset:])))
        place, instead = places[offset + same], preferred[same : same + 1]
        if not instead and written <= same:
            continue
        before = list(outline.around(place - 1))[-1:]
        if before and before[0].is_number and instead and instead in _NUMERAL:
            yield before[0], "cut"
        elif around := list(outline.around(place)):
            value, has_opener = around[-1], around[-1].mark in b'"[{'
            is_first = place == value.start or (
                has_opener and not value.children and places[offset + same - 1] == value.start
            )
            if instead:
                yield value, "filled" if is_first else "cut"
            elif is_first and not (has_opener and place == value.start):
                # The token only went past the preferred one, but so far that it chose this value.
                yield value, "filled"
