"""Find the fields that hold a string: probe each, and let those with the same words compete."""

import itertools
from collections.abc import Iterable
from typing import Any

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.text_fields import is_quote, strings_of
from tokenrail.tasks.blocks import line_field
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import Field, FieldGroup, Finding, Place, distance, overlaps
from tokenrail.tasks.line_fields import in_lines
from tokenrail.tasks.printed import as_printed, is_always_there, printed_kind
from tokenrail.tasks.probes import LEAST_LIKELY, PRESENT, SURE, Probed, probed
from tokenrail.types.query import Probe
from tokenrail.types.results import FieldReport, Span


class TextFinder:
    """Finds the fields that hold a string."""

    def __init__(self, group: FieldGroup) -> None:
        self._fields = [field for field in group.fields if field.name and strings_of(field.node)]
        self.names = [field.name for field in self._fields]
        self._path, self._sharing = group.path, _sharing_fields(group.examples)
        self._kinds = {field: printed_kind(field, group.examples) for field in self._fields}
        self._lines = {
            field: lines
            for field, kind in self._kinds.items()
            if not kind and (lines := line_field(field, group.examples))
        }
        self._usual = {field for field in self._fields if is_always_there(field, group.examples)}

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        is_needed = self._lines or any(field.is_optional for field in self._fields)
        if not (place.abilities.can_probe and (is_needed or place.window or place.is_part)):
            return {}
        source = Source.of(place.source)
        queries = [place.asking(self._probe(each), place.up_to(each.name)) for each in self._fields]
        first = yield from probed(queries, source, place.bounds)
        printed = yield from together(
            [
                as_printed(self._kinds[field], query, probe, place, field in self._usual)
                for field, query, probe in zip(self._fields, queries, first, strict=True)
            ]
        )
        found = dict(zip(self._fields, printed, strict=True))
        if self._lines:
            asked = dict(zip(self._fields, queries, strict=True))
            found = yield from in_lines(self._lines, asked, found, place)
        contest = _Contest(found, self._sharing, self._anchor(place, found.values()))
        findings = {}
        for field, probe in found.items():
            if span := contest.kept.get(field):
                if field.is_optional or (
                    contest.is_alone(field) and (place.window or is_quote(field.node))
                ):
                    own = span if is_quote(field.node) else None
                    report = FieldReport(
                        contest.confidence(field), own, spans=source.mentions(span)
                    )
                    findings[field.name] = Finding.of(probe.text, {"": report})
            elif field.is_optional:
                findings[field.name] = _without_words(field, probe)
        return findings

    def _probe(self, field: Field) -> Probe:
        return Probe(field.name, LEAST_LIKELY if field.is_optional else 0.0, self._path)

    def _anchor(self, place: Place, found: Iterable[Probed]) -> Span | None:
        """Where a nested object stands: at its likeliest value that has only one mention."""
        if place.anchor or not self._path:
            return place.anchor
        certain = [(probe.chance, probe.spans[0]) for probe in found if len(probe.spans) == 1]
        return max(certain)[1] if certain else None


def _without_words(field: Field, probe: Probed) -> Finding:
    """An optional field that has kept no words is absent, or else is left to be written."""
    if probe.spans:
        is_open = False
    elif is_quote(field.node):
        # It is longer than the budget, which the record's own request then cuts it to.
        is_open = probe.chance >= LEAST_LIKELY
    else:
        is_open = probe.presence >= PRESENT
    if is_open:
        return Finding(True, lambda _: {"": FieldReport(probe.chance)})
    return Finding.absent(1 - probe.chance)


class _Contest:
    """Gives each field a mention of its words, the required and the likeliest fields first."""

    def __init__(
        self, found: dict[Field, Probed], sharing: set[frozenset[str]], anchor: Span | None
    ) -> None:
        self._found, self._sharing = found, sharing
        self._claims: dict[Field, Span] = {}
        self.kept: dict[Field, Span] = {}
        for field in sorted(found, key=lambda field: (field.is_optional, -found[field].chance)):
            spans, chance = found[field].spans, found[field].chance
            if not spans or (field.is_optional and chance < LEAST_LIKELY):
                continue
            if anchor:
                spans = sorted(spans, key=lambda span: distance(span, anchor))
            free = [span for span in spans if not self._rivals(field, span, self.kept)]
            self._claims[field] = (free or spans)[0]
            if free or not field.is_optional or chance >= SURE:
                self.kept[field] = self._claims[field]

    def is_alone(self, field: Field) -> bool:
        """Whether no field that came before it has its words."""
        earlier = dict(itertools.takewhile(lambda pair: pair[0] != field, self.kept.items()))
        return not self._rivals(field, self.kept[field], earlier)

    def confidence(self, field: Field) -> float:
        """The field's chance, times its share among the fields that claim its words."""
        chance, rivals = (
            self._found[field].chance,
            self._rivals(field, self.kept[field], self._claims),
        )
        return chance and chance**2 / (chance + sum(self._found[each].chance for each in rivals))

    def _rivals(self, field: Field, span: Span, among: dict[Field, Span]) -> list[Field]:
        return [
            other
            for other, theirs in among.items()
            if overlaps(span, theirs)
            and other != field
            and frozenset([field.name, other.name]) not in self._sharing
        ]


def _sharing_fields(examples: Iterable[tuple[str, Any]]) -> set[frozenset[str]]:
    """The pairs of fields of which, in some example, one's text is a part of the other's."""
    pairs = set()
    for text, record in examples:
        values = record.items() if isinstance(record, dict) else ()
        strings = [(name, value) for name, value in values if value and isinstance(value, str)]
        for (inner, part), (outer, whole) in itertools.permutations(strings, 2):
            if part in whole and len([*Source.of(text).spans(part)]) <= 1:
                pairs.add(frozenset([inner, outer]))
    return pairs
