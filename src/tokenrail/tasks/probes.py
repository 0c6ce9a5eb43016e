"""Ask for each text field of a record on its own, and keep what the model believes in.

A *probe* begins the record with one field, and has the model write its best string for it. Fields
that copy the same words then compete for them.
"""

import dataclasses
import itertools
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from tokenrail.errors import RequestError
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.source import MOST_MENTIONS
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import alternatives_of
from tokenrail.grammar.schema.text_fields import is_quote, strings_of
from tokenrail.mentions.mention import Kind
from tokenrail.models.probes import likelihood, string_in
from tokenrail.tasks.blocks import LineField, find_block, line_field
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.example_lines import lines_of
from tokenrail.tasks.findings import Field, FieldGroup, Finding, Place, distance, overlaps, value_in
from tokenrail.tasks.printed import listing, printed_kind, spans_of
from tokenrail.types.query import Probe, Query
from tokenrail.types.results import FieldReport, Span

# Copied words that are less likely than this are left out.
LEAST_LIKELY = 0.02
# A field that is this likely keeps its words, even if another has them too.
_SURE = 0.9
# A field in the model's own words is left out if the model is less sure than this that it is there.
PRESENT = 0.5
_MOSTLY = 0.75
# A date or a number that takes the place of other words keeps this much of its chance.
_SECOND_CHOICE = 0.2
# So many examples show that a field is there as a rule.
_ENOUGH = 3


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
        self._usual = {field for field in self._fields if _is_always_there(field, group.examples)}

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        is_needed = self._lines or any(field.is_optional for field in self._fields)
        if not (place.abilities.can_probe and (is_needed or place.window or place.is_part)):
            return {}
        source = Source.of(place.source)
        queries = [place.asking(self._probe(each), place.up_to(each.name)) for each in self._fields]
        first = yield from probed(queries, source, place.bounds)
        printed = yield from together(
            [
                _as_printed(self._kinds[field], query, probe, place, field in self._usual)
                for field, query, probe in zip(self._fields, queries, first, strict=True)
            ]
        )
        found = dict(zip(self._fields, printed, strict=True))
        if self._lines:
            asked = dict(zip(self._fields, queries, strict=True))
            found = yield from _in_lines(self._lines, asked, found, place)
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


def _is_always_there(field: Field, examples: list[tuple[str, Any]]) -> bool:
    """Whether there are enough examples to tell, and each has a value for the field."""
    return len(examples) >= _ENOUGH and all(value_in(record, field.name) for _, record in examples)


def _as_printed(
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
    again = yield from _among(spans, query, source)
    if not again.spans:
        return probe
    # The model meant these words, if it only wrote more or fewer of them.
    was_meant = any(overlaps(span, first) for span in again.spans for first in probe.spans)
    chance = max(again.chance, probe.chance) * (1.0 if was_meant else _SECOND_CHOICE)
    # A part of a long text need not have what every whole example has.
    if is_usual and probe.presence >= _SURE and not place.is_part:
        chance = max(chance, LEAST_LIKELY)
    return Probed(again.text, again.spans, chance, probe.presence)


def _among(spans: list[Span], query: Query, source: Source) -> Task[Probed]:
    """Probe again, with only these pieces of the source to copy from. The answer is a whole one."""
    words, origins = listing(source.text, spans)
    assert isinstance(query.goal, Probe)
    whole = dataclasses.replace(query, goal=dataclasses.replace(query.goal, least_likely=0.0))
    (again,) = yield from probed([whole], Source.of(words), (0, len(words)))
    meant = [span for own, span in origins.items() if any(overlaps(own, s) for s in again.spans)]
    if not (meant and source.has(text := source.spelling(meant[0]))):
        return Probed(None, [], 0.0, again.presence)
    same = [span for span in meant if span in source.mentions(meant[0])]
    return Probed(text, same or meant[:1], again.chance, again.presence)


def _in_lines(
    fields: dict[Field, LineField],
    asked: dict[Field, Query],
    found: dict[Field, Probed],
    place: Place,
) -> Task[dict[Field, Probed]]:
    """What was `found`, with better answers for the `fields` that have lines to themselves."""
    text, lines = place.source, lines_of(place.source, place.bounds)
    # For each field whose probe has only copied a label or a greeting: the other lines.
    misled = {}
    for field, (_, shown) in fields.items():
        varying = [line for line in lines if not shown.is_fixed(text[slice(*line)])]
        touched = {line for line in lines for span in found[field].spans if overlaps(line, span)}
        if touched and touched.isdisjoint(varying):
            misled[field] = varying
    found = found | {field: Probed(None, [], 0.0, found[field].presence) for field in misled}

    def taken(without: Container[Field]) -> list[Span]:
        others = (probe for field, probe in found.items() if field not in without)
        return [probe.spans[0] for probe in others if probe.spans and probe.chance >= LEAST_LIKELY]

    # Single lines go first, as a block would run over them.
    blocks = [field for field in fields if fields[field].noun]
    for turn, unsettled in ([f for f in fields if f not in blocks], fields), (blocks, blocks):
        tasks = [_as_block(fields[f], asked[f], found[f], place, taken(unsettled)) for f in turn]
        found |= zip(turn, (yield from together(tasks)), strict=True)
    for field, varying in misled.items():
        claimed = taken([field])
        free = [line for line in varying if not any(overlaps(line, span) for span in claimed)]
        if free and not found[field].spans:
            found[field] = yield from _among(free, asked[field], Source.of(text))
    return found


def _as_block(
    field: LineField, query: Query, probe: Probed, place: Place, taken: list[Span]
) -> Task[Probed]:
    """Take a run of lines in place of the probe's words, unless the model is sure of those.

    If the examples have several lines, it may be just as sure of the first alone.
    """
    is_sure = probe.chance >= _SURE and not (field.shown.can_teach and field.shown.is_block)
    if is_sure or probe.presence < LEAST_LIKELY or not place.abilities.can_score:
        return probe
    source = Source.of(place.source)
    block = yield from find_block(place, query, field, next(iter(probe.spans), None), taken)
    if not block or not source.has(source.spelling(block.span)):
        return probe
    if block.span in probe.spans:
        return probe._replace(chance=max(probe.chance, block.chance))
    return Probed(source.spelling(block.span), [block.span], block.chance, probe.presence)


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
            if free or not field.is_optional or chance >= _SURE:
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
