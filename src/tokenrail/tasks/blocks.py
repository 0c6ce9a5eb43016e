"""Find a quote that fills short lines, as a postal address or the name in a letterhead does.

Asked for one, a small model gives one of its lines, or begins to copy an example's. But it can say
of each line what that is a part of, and the examples show what such lines look like.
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
from tokenrail.tasks.example_lines import LONGEST_LINE, ExampleLines, lines_of
from tokenrail.tasks.findings import Field, Place, as_json, is_plain_quote, overlaps
from tokenrail.tasks.questions import as_words
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Span

_ADDRESS = regex.compile(r"\baddress\b", regex.IGNORECASE)
_NOT_A_WHOLE_ONE = regex.compile(
    r"\b(e-?mail|ip|mac|web|url|wallet|memory|street|line|city|town|code)\b", regex.IGNORECASE
)
_WORD = regex.compile(r"[\p{L}\p{M}]{3}|\p{Lu}{2} \d|[\p{Han}\p{Hangul}]")
_NUMBER_OR_LINK = regex.compile(r"\d{8}|\w@\w|www\.|://", regex.IGNORECASE)
_POSTCODE = regex.compile(r"\d{4,6}(?:-\d{3,4})?|\p{Lu}{1,2}\d[\p{Lu}\d]? \d\p{Lu}[\p{Lu}\d]")
_LABEL = regex.compile(r"[^:：]*[:：]\s*")
# A number in brackets at the end, such as a firm's in a register.
_ASIDE = regex.compile(r"\s+\([^()]*\d[^()]*\)\Z")
_MOST_OF_A_LINE = 0.6
# What else stands beside such lines.
_RIVALS = (" phone", " email", " date", " price", " company")
# In the log: the least fit of a block's best line, and how much less its other lines may have.
_LEAST_FIT, _SPREAD = -3.5, 3.0
# In the log: the least odds of a run that the examples point to, and those of a likely one.
_LEAST_ODDS, _GOOD_ODDS = -2.5, 1.5
# A block whose lines are less like the examples' than this is left to the model alone.
_LEAST_LIKENESS = 0.25
# In the log: how much likelier a value must be for leaving out a part of a line.
_MARGIN = 3.0


class Block(NamedTuple):
    span: Span
    chance: float


class LineField(NamedTuple):
    """A quote that has lines to itself. If it has several, each is a part of a `noun`."""

    noun: str | None
    shown: ExampleLines


class _Run(NamedTuple):
    """Some lines in a row, by their indices."""

    first: int
    last: int
    chance: float


def line_field(field: Field, examples: list[tuple[str, Any]]) -> LineField | None:
    """What is known of a quote that is an address, or that fills whole lines in the examples."""
    if not is_plain_quote(field.node):
        return None
    name, shown = as_words(field.name).lower(), ExampleLines(field, examples)
    noun = (name.rpartition(" ")[2] or None) if shown.is_block else None
    if _ADDRESS.search(name):
        is_block = not _NOT_A_WHOLE_ONE.search(name) and "mail" not in description_of(field.node)
        noun = "address" if is_block else None
    return LineField(noun, shown) if noun or shown.can_teach else None


def find_block(
    place: Place, query: Query, field: LineField, own: Span | None, taken: list[Span]
) -> Task[Block | None]:
    """The run of lines that holds the field.

    `own` is what the probe `query` copied, and `taken` what those of other fields did.
    """
    text, (noun, shown) = place.source, field
    lines = lines_of(text, place.bounds)
    touched = [at for at, line in enumerate(lines) if own and overlaps(line, own)]
    is_in_prose = any(lines[at][1] - lines[at][0] > LONGEST_LINE for at in touched)
    if not lines or is_in_prose or (own and not touched):
        return None
    fits = (yield from _fits(place, noun, lines)) if noun else {}
    free = [at for at, line in enumerate(lines) if at in touched or not _is_taken(line, taken)]
    fits = {at: fits[at] for at in free if at in fits}
    run = _run_like_examples(text, lines, free, touched, fits, field) if shown.can_teach else None
    # The examples show whole lines, so the probe's own ends then count for nothing.
    own = None if run else own
    if not (run := run or _run_that_fits(text, lines, touched, fits)):
        return None
    (start, end), last = lines[run.first], lines[run.last]
    if noun and (label := _LABEL.match(text, start, end)) and noun in label[0].lower():
        start = label.end()
    if start == end:
        is_lone = run.first == run.last
        return None if is_lone else Block((lines[run.first + 1][0], last[1]), run.chance)
    start, end = yield from _trimmed(place, query, (start, end), last, own)
    keeps_aside = noun or any(value.endswith(")") for value in shown.values)
    aside = None if keeps_aside else _ASIDE.search(text, start + 1, end)
    return Block((start, aside.start() if aside else end), run.chance)


def _run_like_examples(
    text: str,
    lines: list[Span],
    free: list[int],
    touched: list[int],
    fits: dict[int, float],
    field: LineField,
) -> _Run | None:
    """The likeliest run of the `free` lines, by the examples and by the model together."""
    likeness = field.shown.likeness_of([text[slice(*line)] for line in lines])
    odds = {}
    for at in (at for at in free if lines[at][1] - lines[at][0] <= LONGEST_LINE):
        # Two logistic regressions, fitted to SmolLM2-360M's answers on training receipts.
        if field.noun:
            fit, has_comma = max(fits.get(at, -6) + 6, 0), text[lines[at][1] - 1] == ","
            odds[at] = (
                -6.3 + 11.6 * likeness[at] + 1.4 * (at in touched) + 1.2 * fit + 2.4 * has_comma
            )
        else:
            odds[at] = -5.7 + 20.5 * (likeness[at] - field.shown.share) + 4.2 * (at in touched)
    # For each line, the best run that ends with it: its odds and its first line.
    ending: dict[int, tuple[float, int]] = {}
    for at, own in odds.items():
        before, first = ending.get(at - 1, (0.0, at))
        may_join = before > 0 and (field.noun or {at - 1, at} <= set(touched))
        is_joined = may_join and _goes_on(text, lines[at - 1], lines[at])
        ending[at] = (before + own, first) if is_joined else (own, at)
    runs = [(total, first, last) for last, (total, first) in ending.items()]
    # Of two that are likely, only the probe knows which one the field means.
    likely = [run for run in runs if run[0] > _GOOD_ODDS]
    meant = [run for run in likely if any(run[1] <= at <= run[2] for at in touched)]
    total, first, last = max(meant or runs, default=(-math.inf, 0, 0))
    is_like = max(likeness[first : last + 1]) >= _LEAST_LIKENESS
    if total < _LEAST_ODDS or (field.noun and not is_like):
        return None
    return _Run(first, last, 1 / (1 + math.exp(-total / (last - first + 1) / 2)))


def _run_that_fits(
    text: str, lines: list[Span], touched: list[int], fits: dict[int, float]
) -> _Run | None:
    """The run of lines around the one that the model finds to fit best."""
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
    if first == last in touched:
        # Within one line, the probe knows better where the words start and end.
        return None
    mean = statistics.mean(fits.get(at, fits[best]) for at in range(first, last + 1))
    return _Run(first, last, math.exp(mean / 2))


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
    return bool(is_worded) and line[1] - line[0] <= LONGEST_LINE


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
