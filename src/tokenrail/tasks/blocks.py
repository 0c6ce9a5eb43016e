"""Find a quote that fills several short lines, as a postal address does.

Asked for one, a small model gives one of its lines, or begins to copy an example's. But it can say
of each line what that is a part of.
"""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

import regex

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.tasks.classify import scores_in
from tokenrail.tasks.driver import Task
from tokenrail.tasks.findings import Field, Place, as_json, is_plain_quote, overlaps, value_in
from tokenrail.tasks.questions import as_words
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Span

_ADDRESS = regex.compile(r"\baddress\b", regex.IGNORECASE)
_NOT_A_WHOLE_ONE = regex.compile(
    r"\b(e-?mail|ip|mac|web|url|wallet|memory|street|line|city|town|code)\b", regex.IGNORECASE
)
_LINE = regex.compile(r"\S(?:[^\n]*\S)?")
_WORD = regex.compile(r"[\p{L}\p{M}]{3}|\p{Lu}{2} \d|[\p{Han}\p{Hangul}]")
_NUMBER_OR_LINK = regex.compile(r"\d{8}|\w@\w|www\.|://", regex.IGNORECASE)
_POSTCODE = regex.compile(r"\d{4,6}(?:-\d{3,4})?|\p{Lu}{1,2}\d[\p{Lu}\d]? \d\p{Lu}[\p{Lu}\d]")
_LABEL = regex.compile(r"[^:：]*[:：]\s*")
# In characters. A longer line is running text.
_LONGEST_LINE = 72
_MOST_LINES = 150
_MOST_OF_A_LINE = 0.6
# What else stands beside such lines.
_RIVALS = (" phone", " email", " date", " price", " company")
# In the log: the least fit of a block's best line, and how much less its other lines may have.
_LEAST_FIT, _SPREAD = -3.5, 3.0
# In the log: how much likelier a value must be for leaving out a part of a line.
_MARGIN = 3.0


class Block(NamedTuple):
    span: Span
    chance: float


def block_noun(field: Field, examples: list[tuple[str, Any]]) -> str | None:
    """The last word of a quote's name, if it is an address or fills whole lines in the examples."""
    if not is_plain_quote(field.node):
        return None
    name = as_words(field.name).lower()
    if _ADDRESS.search(name):
        is_block = not _NOT_A_WHOLE_ONE.search(name) and "mail" not in description_of(field.node)
        return "address" if is_block else None
    shown = [(text, value) for text, record in examples if (value := value_in(record, field.name))]
    if shown and 2 * sum(_fills_lines(*each) for each in shown) > len(shown):
        return name.rpartition(" ")[2] or None
    return None


def _fills_lines(text: str, value: str) -> bool:
    for start, end in Source.of(text).spans(value):
        lines = text[start:end].splitlines()
        is_whole = not (text[:start].rpartition("\n")[2] + text[end:].partition("\n")[0]).strip()
        if is_whole and lines[1:] and all(len(line) <= _LONGEST_LINE for line in lines):
            return True
    return False


def find_block(
    place: Place, query: Query, noun: str, own: Span | None, taken: list[Span]
) -> Task[Block | None]:
    """The run of lines that are parts of a `noun`.

    `own` is what the probe `query` copied, and `taken` what those of other fields did.
    """
    text = place.source
    lines = [each.span() for each in _LINE.finditer(text, *place.bounds)][:_MOST_LINES]
    touched = [at for at, line in enumerate(lines) if own and overlaps(line, own)]
    if any(lines[at][1] - lines[at][0] > _LONGEST_LINE for at in touched):
        return None
    fits = yield from _fits(place, noun, lines)
    fits = {at: fit for at, fit in fits.items() if at in touched or not _is_taken(lines[at], taken)}
    if not fits:
        return None
    best = max(fits, key=fits.__getitem__)
    if fits[best] < _LEAST_FIT:
        return None
    kept = {at for at, fit in fits.items() if fit > fits[best] - _SPREAD}
    # A line that ends with a comma goes on in the next.
    kept |= {at for at in fits if at + 1 in kept and text[lines[at][1] - 1] == ","}
    # A postcode has no word to ask about. It counts if the probe has it, or if it follows the
    # lines and has a postcode's form.
    wordless = {at for at, line in enumerate(lines) if not _WORD.search(text, *line)}
    kept |= wordless.intersection(touched)
    kept |= {at for at in wordless if at - 1 in kept and _POSTCODE.fullmatch(text, *lines[at])}
    # So does a line between two others, unless it names a serial number or a link.
    plain = wordless | {at for at, line in enumerate(lines) if _is_asked(text, line)}
    kept |= {at for at in plain if {at - 1, at + 1} <= kept}
    # Of two addresses, only the probe knows which one the field means.
    first = last = next((at for at in touched if at in kept), best)
    while first - 1 in kept and _goes_on(text, lines[first - 1], lines[first]):
        first -= 1
    while last + 1 in kept and _goes_on(text, lines[last], lines[last + 1]):
        last += 1
    if own and first == last in touched:
        # Within one line, the probe knows better where the words start and end.
        return None
    chance = math.exp(
        statistics.mean(fits.get(at, fits[best]) for at in range(first, last + 1)) / 2
    )
    start, end = lines[first]
    if (label := _LABEL.match(text, start, end)) and noun in label[0].lower():
        start = label.end()
    if start == end:
        return None if first == last else Block((lines[first + 1][0], lines[last][1]), chance)
    return Block((yield from _trimmed(place, query, (start, end), lines[last], own)), chance)


def _is_taken(line: Span, taken: list[Span]) -> bool:
    """Whether another field has most of the line. A city may well be a part of an address."""
    start, end = line
    return any(min(end, b) - max(start, a) > _MOST_OF_A_LINE * (end - start) for a, b in taken)


def _goes_on(text: str, line: Span, following: Span) -> bool:
    """Whether one line may go on in another. A blank line or a label begins something else."""
    is_adjacent = text.count("\n", line[1], following[0]) == 1
    return is_adjacent and (text[line[1] - 1] == "," or not _LABEL.match(text, *following))


def _is_asked(text: str, line: Span) -> bool:
    """Whether the line is short, and has words and no serial number or link."""
    is_worded = _WORD.search(text, *line) and not _NUMBER_OR_LINK.search(text, *line)
    return bool(is_worded) and line[1] - line[0] <= _LONGEST_LINE


def _fits(place: Place, noun: str, lines: list[Span]) -> Task[dict[int, float]]:
    """For each short line with words, the log of the chance that it is a part of a `noun`."""
    text = place.source
    asked = {at: text[slice(*line)] for at, line in enumerate(lines) if _is_asked(text, line)}
    if len(asked) < 2:
        return {}
    message = f"Text: {text[slice(*place.bounds)]}\n\nWhat is each line of this text?"
    goal = Scoring(tuple(dict.fromkeys([f" {noun}", *_RIVALS])), is_whole_answer=False)
    about = dataclasses.replace(place.query, prompt=[{"role": "user", "content": message}])
    results = yield [
        dataclasses.replace(about, goal=goal, beginning=f"{as_json(line)} is part of the")
        for line in asked.values()
    ]
    scores = dict(zip(asked, map(scores_in, results), strict=True))
    return {at: own[0] for at, own in scores.items() if own[0] == max(own)}


def _trimmed(place: Place, query: Query, first: Span, last: Span, own: Span | None) -> Task[Span]:
    """The lines, without a label or other words at either end that the model is sure to omit."""
    source, whole = Source.of(place.source), (first[0], last[1])
    label = _LABEL.match(source.text, *first)
    starts = {first[0], *([label.end()] if label else ()), *(own or ())[:1]}
    ends = {last[1], *(own or ())[1:]}
    spans = [
        (start, end)
        for start in sorted(starts)
        for end in sorted(ends)
        if first[0] <= start < first[1] and max(start, last[0]) < end <= last[1]
    ]
    if spans == [whole]:
        return whole
    spellings = {f" {as_json(source.spelling(span))}".removesuffix('"'): span for span in spans}
    (result,) = yield [dataclasses.replace(query, goal=Scoring(tuple(spellings)))]
    scores = {
        span: score - _MARGIN * sum(a != b for a, b in zip(span, whole, strict=True))
        for span, score in zip(spellings.values(), scores_in(result), strict=True)
    }
    return max(scores, key=scores.__getitem__)
