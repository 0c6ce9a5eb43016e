"""Have the model also write a list in the ordinary way, as a second opinion on the marks.

Marks go by what words name, so they miss the items of a list that is named for a role, such as
`attendees` or `suppliers`. A written list has those first, though it then runs on into others.
"""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

from tokenrail.convert.keywords import QUOTE_KEYWORD
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import Place, overlaps
from tokenrail.tasks.marks import Mention
from tokenrail.tasks.mention_kinds import odds_of_shape
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import Span

_MOST_ITEMS, _MOST_TOKENS = 32, 160
_LEAST_LIKELY = 0.2
_TINY = 1e-3
# What stands between two items of one enumeration.
_ENUMERATES = re.compile(
    r"(?: *(?:[,;/&、•*\r\n-]|\b(?:and|or|und|oder|et|ou|y|e)\b))+ *(?:(?:an?|the) )?"
)


class _Item(NamedTuple):
    span: Span
    confidence: float
    # How many enumerations, or lone items, the model wrote before its own.
    rank: int


def with_written(
    mentions: list[Mention], labels: dict[str, str], place: Place
) -> Task[list[Mention]]:
    """The mentions, with the likely items of some lists at the record's top.

    `labels` has each list's label, by its name. Of two mentions that overlap, the likelier stays.
    """
    if not all(mention.is_measured for mention in mentions):
        # A server that gives no logprobs would give none to weigh the items by.
        return mentions
    text, lists = place.source, (yield from together([_written(place, name) for name in labels]))

    def words_of(each: _Item | Mention) -> str:
        return text[slice(*each.span)].casefold()

    # Words that the model puts into several lists belong to none for that reason.
    uses = collections.Counter(words for items in lists for words in set(map(words_of, items)))
    for label, items in zip(labels.values(), lists, strict=True):
        for item in (item for item in items if uses[words_of(item)] == 1):
            marked = [m.chances.get(label, 0) for m in mentions if words_of(m) == words_of(item)]
            chance = _chance_of(item, max(marked, default=0), text)
            rivals = [each for each in mentions if overlaps(each.span, item.span)]
            if chance >= max([_LEAST_LIKELY, *(max(each.chances.values()) for each in rivals)]):
                mentions = [each for each in mentions if each not in rivals]
                mentions.append(Mention(item.span, {label: chance}, is_measured=True))
    return sorted(mentions, key=lambda each: each.span)


def _written(place: Place, name: str) -> Task[list[_Item]]:
    """The quotes that the model writes for a list, when it is asked for that alone."""
    quote = {"type": "string", QUOTE_KEYWORD: True}
    array = {"type": "array", "items": quote, "uniqueItems": True, "maxItems": _MOST_ITEMS}
    schema = JsonSchema({"type": "object", "properties": {name: array}, "required": [name]})
    changes = {"max_tokens": _MOST_TOKENS, "stop": (), "min_tokens": 0}
    sampling = place.query.sampling.model_copy(update=changes)
    (result,) = yield [dataclasses.replace(place.query, constraint=schema, sampling=sampling)]
    items: list[_Item] = []
    for index in range(_MOST_ITEMS):
        report = result.outputs[0].fields.get(pointer_of([name, index])[1:])
        if not (report and report.span and report.confidence and report.origin == "model"):
            break
        rank = 0
        if items:
            between = place.source[items[-1].span[1] : report.span[0]]
            rank = items[-1].rank + (0 if _ENUMERATES.fullmatch(between) else 1)
        items.append(_Item(report.span, report.confidence, rank))
    return items


def _chance_of(item: _Item, marked: float, text: str) -> float:
    """The chance that an item belongs in its list. `marked` is its chance as a mark, or 0."""
    # A logistic regression, fitted to SmolLM2-360M's lists on training rows of several sets.
    odds = -0.75 + 0.4 * math.log(max(item.confidence, _TINY)) - 1.75 * math.log(1 + item.rank)
    if marked:
        odds += 2.2 + 0.75 * math.log(max(marked, _TINY) / max(1 - marked, _TINY))
    else:
        odds += 0.45 * odds_of_shape(text, *item.span)
    return 1 / (1 + math.exp(-odds))
