"""Ask for one text field of a record on its own.

A *probe* begins the record with that field, and has the model write its best string for it.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from tokenrail.errors import RequestError
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.source import MOST_MENTIONS
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import alternatives_of
from tokenrail.grammar.schema.text_fields import is_quote
from tokenrail.models.probes import likelihood, string_in
from tokenrail.tasks.driver import Task
from tokenrail.tasks.findings import overlaps
from tokenrail.types.query import Probe, Query
from tokenrail.types.results import Span

# Copied words that are less likely than this are left out.
LEAST_LIKELY = 0.02
# A field that is this likely keeps its words, even if another has them too.
SURE = 0.9
# A field in the model's own words is left out if the model is less sure than this that it is there.
PRESENT = 0.5
_MOSTLY = 0.75
_BETWEEN = " | "


class Probed(NamedTuple):
    """What a probe wrote. `text` is None if it was given up, or if there was nothing to write."""

    text: str | None
    # Where the text stands within the probe's window, if it was copied.
    spans: list[Span]
    chance: float
    # The chance of any string at all, which is 0 if the window has none that would do.
    presence: float
    # Whether the model closed a list with the same token as the string.
    ends_list: bool = False


def probed(queries: list[Query], source: Source, window: Span) -> Task[list[Probed]]:
    """Run some probes, whose quotes come from one window of the source."""
    start, end = window
    inner = Source.of(source.text[start:end])
    results = yield [dataclasses.replace(query, source=inner.text) for query in queries]
    found = []
    for (output,) in (result.outputs for result in results):
        if output.error:
            raise RequestError(output.error)
        text, entries = string_in(output.text.encode()), output.logprobs
        spans = itertools.islice(inner.spans(text or ""), MOST_MENTIONS)
        chances = (likelihood(entries), likelihood(entries[:1])) if entries else (0.0, 0.0)
        ends_list = text is not None and "]" in output.text.rpartition('"')[2]
        found.append(Probed(text, [(start + a, start + b) for a, b in spans], *chances, ends_list))
    return found


def among(spans: list[Span], query: Query, source: Source) -> Task[Probed]:
    """Probe again, with only these pieces of the source to copy from. The answer is a whole one."""
    words, origins = _listing(source.text, spans)
    assert isinstance(query.goal, Probe)
    whole = dataclasses.replace(query, goal=dataclasses.replace(query.goal, least_likely=0.0))
    (again,) = yield from probed([whole], Source.of(words), (0, len(words)))
    meant = [span for own, span in origins.items() if any(overlaps(own, s) for s in again.spans)]
    if not (meant and source.has(text := source.spelling(meant[0]))):
        return Probed(None, [], 0.0, again.presence)
    same = [span for span in meant if span in source.mentions(meant[0])]
    return Probed(text, same or meant[:1], again.chance, again.presence)


def _listing(text: str, spans: list[Span]) -> tuple[str, dict[Span, Span]]:
    """A text of those mentions alone, and the source's span for each of its own."""
    words = [text[slice(*span)] for span in spans]
    starts = itertools.accumulate((len(each) + len(_BETWEEN) for each in words), initial=0)
    own = [(start, start + len(each)) for start, each in zip(starts, words, strict=False)]
    return _BETWEEN.join(words), dict(zip(own, spans, strict=True))


def is_parsed(node: Node) -> bool:
    """Whether a string has a format, as a date has, and so is no copy of the text's words."""
    atoms = (atom for atoms in alternatives_of(node) for atom in atoms)
    return not is_quote(node) and any("format" in atom for atom in atoms)


def is_copied(shown: Iterable[tuple[str, Any]]) -> bool | None:
    """Whether most of the examples' strings stand in their texts. None if they have no string."""
    copies = [
        Source.of(text).has(value) for text, value in shown if value and isinstance(value, str)
    ]
    return sum(copies) >= _MOSTLY * len(copies) if copies else None
