"""Find the records of a list: the words that name each item, and then its fields around them."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.text_fields import (
    is_quote,
    list_shape,
    only_shape,
    strings_of,
)
from tokenrail.mentions.find import find_mentions
from tokenrail.tasks.classify import shares_in
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import (
    Field,
    FieldGroup,
    Finder,
    Finding,
    Place,
    as_json,
    distance,
    fields_of,
)
from tokenrail.tasks.items import Item, list_finding
from tokenrail.tasks.nested import Inner, inner_group, object_finding
from tokenrail.tasks.pointed_fields import kinds_of
from tokenrail.tasks.probes import PRESENT, Probed, is_copied, is_parsed, probed
from tokenrail.tasks.splitting import ENUMERATES, last_boundary, segments
from tokenrail.types.query import Probe, Query, Scoring
from tokenrail.types.results import FieldReport, Span

# An item's window reaches at most so many characters past its own line or sentence.
_REACH = 300
_LEAST_LIKELY_FIRST, _LEAST_LIKELY_ITEM = 0.1, 0.15
_MORE_OR_END = Scoring(('"}, {"', '"}]'), is_whole_answer=False)


class _RecordList(NamedTuple):
    """A list of records. The `anchor` is the field whose words name an item."""

    field: Field
    shape: Object
    anchor: Field
    path: tuple[str, ...]
    others: Finder
    # Whether the anchor is known to be copied from the text.
    is_copied: bool


class RecordListFinder:
    """Finds the items of a list in the text's order, and then each one's fields around it."""

    def __init__(self, group: FieldGroup, inner: Inner) -> None:
        self._lists: list[_RecordList] = []
        for field in group.fields:
            array = list_shape(field.node)
            shape = array and only_shape(array.rest, Object)
            if shape and (anchor := _anchor_of(shape)):
                others = [each for each in fields_of(shape) if each != anchor]
                items = inner_group(group, field.name, others)
                shown = [(text, item.get(anchor.name)) for text, item in items.examples]
                copied = is_quote(anchor.node) or is_copied(shown)
                if copied is not False:
                    self._lists.append(
                        _RecordList(field, shape, anchor, items.path, inner(items), bool(copied))
                    )
        self.names = [each.field.name for each in self._lists]

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        if not place.abilities.can_probe:
            return {}
        found = yield from together([_find_list(each, place) for each in self._lists])
        return {name: each for name, each in zip(self.names, found, strict=True) if each}


def _anchor_of(shape: Object) -> Field | None:
    """The first text field: a required one if there is any, and a quote if there is any."""
    texts = [
        field
        for field in fields_of(shape)
        if strings_of(field.node) and not (is_parsed(field.node) or kinds_of(field))
    ]
    return min(texts, key=lambda f: (f.is_optional, not is_quote(f.node)), default=None)


def _find_list(records: _RecordList, place: Place) -> Task[Finding | None]:
    source, name = Source.of(place.source), records.anchor.name
    first = place.inside(records.field.name, "[{")
    goal, begun = Probe(name, _LEAST_LIKELY_FIRST, records.path), first.up_to(name)
    if not records.is_copied:
        (own,) = yield from probed([place.asking(goal, begun)], source, place.bounds)
        if not own.spans and own.presence >= PRESENT:
            # The model words its items itself, so they stand nowhere in the text.
            return None
    anchors, absence = yield from _anchors(place.asking(goal, begun), name, source, place)
    # In a whole list, a model writes an item's numbers better than it scores them alone.
    first = dataclasses.replace(
        first, abilities=dataclasses.replace(place.abilities, can_score=False)
    )
    spans = [anchor.spans[0] for anchor in anchors]
    windows = _windows(source.text, place.bounds, spans)
    # What stands far before the first item is about something else.
    stretches = _stretches(
        source.text, (min(windows, default=place.bounds)[0], place.bounds[1]), spans
    )
    tasks = [
        records.others.find(
            dataclasses.replace(
                first,
                before=f"{first.up_to(name)} {as_json(anchor.text)}, ",
                window=window,
                anchor=anchor.spans[0],
                stretch=stretch,
            )
        )
        for anchor, window, stretch in zip(anchors, windows, stretches, strict=True)
    ]
    items = _items(records, anchors, windows, (yield from together(tasks)), source)
    return list_finding(records.field, list(items), absence, place.is_part)


def _anchors(
    query: Query, name: str, source: Source, place: Place
) -> Task[tuple[list[Probed], float]]:
    """The words that name each item, each after the last, and the chance that no more follow."""
    anchors: list[Probed] = []
    (start, end), goes_on = place.bounds, 1.0
    while True:
        (found,) = yield from probed([query], source, (start, end))
        chance = found.chance * goes_on
        if not found.spans or chance < (_LEAST_LIKELY_ITEM if anchors else _LEAST_LIKELY_FIRST):
            return anchors, 1 - chance
        anchors.append(found._replace(chance=chance))
        start, written = found.spans[0][1], f"{query.beginning} {as_json(found.text)[:-1]}"
        if place.abilities.can_score:
            (result,) = yield [dataclasses.replace(query, goal=_MORE_OR_END, beginning=written)]
            goes_on, _ = shares_in(result, _MORE_OR_END)
        query = dataclasses.replace(query, beginning=f'{written}"}}, {{{as_json(name)}:')


def _windows(text: str, bounds: Span, anchors: list[Span]) -> list[Span]:
    """For each item, its own line or sentence and those around it that have no other item.

    The first and the last reach as far outwards as any item does, so that a table's rows take
    nothing from its head or its foot.
    """
    low, high = bounds
    edges = [low, *(low + end for _, end in segments(text[low:high]))]
    own = [
        (edges[bisect.bisect_right(edges, start) - 1], edges[bisect.bisect_left(edges, end)])
        for start, end in anchors
    ]
    starts, ends = [start for start, _ in own], [end for _, end in own]
    gaps = [start - end for end, start in zip(ends, starts[1:], strict=False) if start >= end]
    reach = min(max(gaps, default=_REACH), _REACH)
    windows = []
    for start, end in own:
        before, after = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
        first = max(ends[before - 1] if before else low, start - reach)
        last = min(starts[after] if after < len(starts) else high, end + reach)
        windows.append(
            (edges[bisect.bisect_left(edges, first)], edges[bisect.bisect_right(edges, last) - 1])
        )
    return windows


def _stretches(text: str, bounds: Span, anchors: list[Span]) -> Iterator[Span]:
    """For each item, the text from its own clause up to the next item's.

    Items that are named in a row, as in "Ana and Ben speak French", share what follows them.
    """
    inner = [
        last_boundary(text, end, start)
        for (_, end), (start, _) in itertools.pairwise(anchors)
        if "\n" in text[end:start] or not ENUMERATES.fullmatch(text, end, start)
    ]
    cuts = [bounds[0], *inner, bounds[1]]
    for start, end in anchors:
        yield cuts[bisect.bisect_right(cuts, start) - 1], cuts[bisect.bisect_left(cuts, end)]


def _items(
    records: _RecordList,
    anchors: list[Probed],
    windows: list[Span],
    others: list[dict[str, Finding]],
    source: Source,
) -> Iterator[Item]:
    """An item for each anchor, unless an earlier one has its words and all its evidence."""
    evidence: dict[str, set[Any]] = {}
    for anchor, window, findings in zip(anchors, windows, others, strict=True):
        key, span = (anchor.text or "").casefold(), anchor.spans[0]
        own = {
            (name, report.span or report.spans)
            for name, each in findings.items()
            if each.is_settled and not each.is_empty
            for report in each.reports(each.rule.get("const")).values()
        }
        if nearest := _nearest_figure(source.text, window, span):
            # It is the likeliest evidence of a number that is yet to be written.
            own |= {(name, nearest) for name, each in findings.items() if not each.is_settled}
        if key in evidence and own <= evidence[key]:
            continue
        evidence.setdefault(key, set()).update(own)
        report = FieldReport(anchor.chance, span, spans=source.mentions(span))
        named = {records.anchor.name: Finding.of(anchor.text, {"": report})}
        yield Item(object_finding(records.shape, named | findings), anchor.chance)


def _nearest_figure(text: str, window: Span, anchor: Span) -> Span | None:
    """The number, date or time of the window that is nearest to the anchor."""
    start, end = window
    spans = ((start + m.span[0], start + m.span[1]) for m in find_mentions(text[start:end]))
    return min(spans, key=lambda span: distance(span, anchor), default=None)
