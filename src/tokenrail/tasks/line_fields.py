"""Share out a text's lines among the quotes that have lines to themselves."""

from collections.abc import Container

from tokenrail.grammar.quotes import Source
from tokenrail.tasks.blocks import LineField, find_block
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.example_lines import lines_of
from tokenrail.tasks.findings import Field, Place, overlaps
from tokenrail.tasks.probes import LEAST_LIKELY, SURE, Probed, among
from tokenrail.types.query import Query
from tokenrail.types.results import Span


def in_lines(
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
            found[field] = yield from among(free, asked[field], Source.of(text))
    return found


def _as_block(
    field: LineField, query: Query, probe: Probed, place: Place, taken: list[Span]
) -> Task[Probed]:
    """Take a run of lines in place of the probe's words, unless the model is sure of those.

    If the examples have several lines, it may be just as sure of the first alone.
    """
    is_sure = probe.chance >= SURE and not (field.shown.can_teach and field.shown.is_block)
    if is_sure or probe.presence < LEAST_LIKELY or not place.abilities.can_score:
        return probe
    source = Source.of(place.source)
    block = yield from find_block(place, query, field, next(iter(probe.spans), None), taken)
    if not block or not source.has(source.spelling(block.span)):
        return probe
    if block.span in probe.spans:
        return probe._replace(chance=max(probe.chance, block.chance))
    return Probed(source.spelling(block.span), [block.span], block.chance, probe.presence)
