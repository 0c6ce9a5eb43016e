"""Let the values that a text's parts offer for one field meet in a run-off.

A part that lacks the field still offers its best guess, and is often as sure of it as the part that
has the answer. So the field is asked for once more, of the passages around the offers.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenrail.errors import PromptTooLong
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks.driver import Task, each
from tokenrail.tasks.excerpts import passages_around
from tokenrail.tasks.parts import Part
from tokenrail.types.results import Span

# Given a field's name and a text, the value that the model finds there, or None.
Ask = Callable[[str, str], Task[Any]]

_MOST_FINALISTS = 5
# The characters on either side of a value.
_CONTEXT = 150


class _Offer(NamedTuple):
    span: Span
    confidence: float
    is_of_opening: bool


def run_offs(ask: Ask, text: str, parts: list[Part]) -> Task[dict[str, Span]]:
    """Where the winning value stands, by the pointer of each field at the top that has a winner."""
    contested = {name: offers for name, offers in _offers_in(parts).items() if len(offers) > 1}
    outcomes = yield from each(_winner(ask, text, *pair) for pair in contested.items())
    return {
        _pointer(name): winner.span
        for name, outcome in zip(contested, outcomes, strict=True)
        if (winner := outcome.unwrap())
    }


def _offers_in(parts: list[Part]) -> dict[str, dict[Any, _Offer]]:
    """Each field's distinct values that stand in the text, each with its best offer."""
    offers: dict[str, dict[Any, _Offer]] = {}
    for part in parts:
        record = json.loads(part.output.text)
        for name, value in record.items() if isinstance(record, dict) else ():
            report = part.output.fields.get(_pointer(name))
            if not (report and isinstance(value, str | int | float)):
                continue
            if own := report.span or next(iter(report.spans), None):
                span = part.start + own[0], part.start + own[1]
                offer = _Offer(span, report.confidence or 0.0, part is parts[0])
                known = offers.setdefault(name, {})
                known[_key(value)] = min(known.get(_key(value), offer), offer, key=_rank)
    return offers


def _winner(ask: Ask, text: str, name: str, offers: dict[Any, _Offer]) -> Task[_Offer | None]:
    """The offer that the model takes. A value that no part has offered wins nothing."""
    finalists = sorted(offers.values(), key=_rank)[:_MOST_FINALISTS]
    passages = passages_around(text, [offer.span for offer in finalists], _CONTEXT)
    try:
        return offers.get(_key((yield from ask(name, passages))))
    except PromptTooLong:
        return None


def _rank(offer: _Offer) -> tuple[bool, float]:
    """The opening's offer always takes part, as a text says there what it is. Then the surest."""
    return not offer.is_of_opening, -offer.confidence


def _key(value: Any) -> Any:
    return " ".join(value.casefold().split()) if isinstance(value, str) else value


def _pointer(name: str) -> str:
    return pointer_of([name])[1:]
