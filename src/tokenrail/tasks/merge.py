"""Merge the records of a text's parts: lists are joined, and single values compete."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tokenrail.cursor.outline import Outline, Value
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.source import MOST_MENTIONS, around
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.text_fields import list_shape, only_shape
from tokenrail.tasks.findings import as_json, overlaps, reports_under
from tokenrail.tasks.parts import Part
from tokenrail.types.results import FieldReport, Origin, Span


@dataclass
class _Found:
    """A JSON value with its report, whose spans count from the start of the whole text."""

    # As it was written, so that no digit is lost. For an object or a list, its opening bracket.
    text: str
    report: FieldReport | None
    children: dict[str | int, "_Found"] = field(default_factory=dict)
    has_won_run_off: bool = False

    @property
    def confidence(self) -> float:
        return (self.report and self.report.confidence) or 0.0

    def json(self) -> str:
        if self.text == "[":
            return f"[{', '.join(child.json() for child in self.children.values())}]"
        if self.text == "{":
            keys = map(as_json, self.children)
            pairs = zip(keys, self.children.values(), strict=True)
            return "{" + ", ".join(f"{key}: {child.json()}" for key, child in pairs) + "}"
        return self.text

    def evidence(self) -> Iterator[Span]:
        """The place that each of its values came from."""
        if self.report and (self.report.span or self.report.spans):
            yield self.report.span or self.report.spans[0]
        for child in self.children.values():
            yield from child.evidence()

    def reports(self, source: Source) -> dict[str, FieldReport]:
        reports = {"": self.report} if self.report else {}
        if self.report and self.report.spans and self.text.startswith('"'):
            # Parts in which the value was not found may mention it too.
            own = self.report.span or self.report.spans[0]
            spans = around(sorted({*self.report.spans, *source.mentions(own)}), own, MOST_MENTIONS)
            reports[""] = dataclasses.replace(self.report, spans=tuple(spans))
        for key, child in self.children.items():
            reports |= reports_under(key, child.reports(source))
        return reports


def merged(
    parts: list[Part], root: Node, source: Source, winners: Mapping[str, Span] | None = None
) -> tuple[str, dict[str, FieldReport]]:
    """The JSON text of the whole source's record, and the reports on its fields.

    `winners` says where the value stands that has won a field's run-off, by the field's pointer.
    """
    record = _merged([_found_in(part, winners or {}) for part in parts], root)
    return record.json(), record.reports(source)


def _found_in(part: Part, winners: Mapping[str, Span]) -> _Found:
    data = part.output.text.encode()

    def moved(span: Span) -> Span:
        return part.start + span[0], part.start + span[1]

    def found(value: Value) -> _Found:
        if report := part.output.fields.get(value.pointer):
            span, spans = report.span and moved(report.span), tuple(map(moved, report.spans))
            report = dataclasses.replace(report, span=span, spans=spans)
        text = value.mark if value.is_container else data[value.start : value.end]
        own = _Found(text.decode(), report, {each.path[-1]: found(each) for each in value.children})
        own.has_won_run_off = value.pointer in winners and winners[value.pointer] in own.evidence()
        return own

    return found(Outline(data).values[0])


def _merged(values: list[_Found], node: Node) -> _Found:
    present = [value for value in values if value.text != "null"]
    if not present:
        return min(values, key=lambda value: value.confidence)
    if array := list_shape(node):
        return _container(present, dict(enumerate(_joined(present, array.high))))
    if shape := only_shape(node, Object):
        members: dict[str | int, list[_Found]] = {name: [] for name in shape.names}
        for key, child in (pair for value in present for pair in value.children.items()):
            members.setdefault(key, []).append(child)
        return _container(
            present,
            {
                key: _merged(each, shape.node(shape.indices[key]))
                if key in shape.indices
                else _best(each)
                for key, each in members.items()
                if each
            },
        )
    return _best(present)


def _container(values: list[_Found], children: dict[str | int, _Found]) -> _Found:
    """An object or a list of these children. It is as sure as the least sure of them."""
    reports = [value.report for value in values if value.report]
    known = [each.report for each in children.values() if each.report] or reports
    confidences = [report.confidence for report in known if report.confidence is not None]
    origins = [report.origin for report in reports if report.origin != "model"]
    origin: Origin = origins[0] if origins else "model"
    report = FieldReport(min(confidences, default=None), origin=origin) if reports else None
    return _Found(values[0].text, report, children)


def _joined(lists: list[_Found], most: int | None) -> list[_Found]:
    """The items of the parts' lists, each once. If they are too many, the surest."""
    items: list[_Found] = []
    by_value: dict[str, _Found] = {}
    earlier: list[tuple[Span, _Found]] = []
    for each in lists:
        placed = []
        for item in each.children.values():
            evidence = list(item.evidence())
            # Two line items or two numbers may be equal, and yet be two.
            is_countable = len(evidence) > 1 or (evidence and item.text[0] in "-0123456789")
            key = " ".join(item.json().casefold().split())
            twins = [other for span, other in earlier if evidence and overlaps(span, evidence[0])]
            if twin := next(iter(twins), None if is_countable else by_value.get(key)):
                _absorb(twin, item)
            else:
                items.append(by_value.setdefault(key, item) if not is_countable else item)
            placed += [(evidence[0], twin or item)] if evidence else []
        earlier = placed
    surest = {id(item) for item in sorted(items, key=lambda item: -item.confidence)[:most]}
    return [item for item in items if id(item) in surest]


def _absorb(item: _Found, twin: _Found) -> None:
    """Let an item stand for another part's reading of it too."""
    if item.json().casefold() == twin.json().casefold():
        item.report = _pooled([item, twin]) if item.report else None
    elif _strength(twin) > _strength(item):
        # The end of a part may have cut the item short.
        item.text, item.report, item.children = twin.text, twin.report, twin.children


def _strength(value: _Found) -> tuple[int, float]:
    return len(list(value.evidence())), value.confidence


def _pooled(equals: list[_Found]) -> FieldReport | None:
    """The first one's report, with the best confidence and the mentions of all."""
    reports = [value.report for value in equals if value.report]
    confidence = max((r.confidence for r in reports if r.confidence is not None), default=None)
    spans = tuple(sorted({span for report in reports for span in report.spans}))
    return dataclasses.replace(reports[0], confidence=confidence, spans=spans) if reports else None


def _best(values: list[_Found]) -> _Found:
    """The run-off's winner, or the surest value that stands in the text.

    Else yes, if any part says so, or the vote.
    """
    stated = [value for value in values if any(value.evidence())]
    groups = collections.defaultdict(list)
    for value in sorted(stated or values, key=lambda v: (not v.has_won_run_off, -v.confidence)):
        groups[value.json()].append(value)
    if stated:
        best = next(iter(groups.values()))
    else:
        best = groups.get("true") or max(groups.values(), key=_votes)
    return dataclasses.replace(best[0], report=_pooled(best))


def _votes(equals: list[_Found]) -> tuple[float, int]:
    return sum(value.confidence for value in equals), len(equals)
