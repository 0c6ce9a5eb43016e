"""Have the model also begin a list in the ordinary way, as a second opinion on the marks.

Marks go by what words name, so they miss the items of a list that is named for a role, such as
`attendees` or `suppliers`. A written list has those first, and then runs on into others. So it is
followed, one probe for each item, only while the text itself enumerates them.
"""

import collections
import math
from typing import NamedTuple

from tokenrail.grammar.quotes import Source
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import Place, as_json, overlaps
from tokenrail.tasks.marks import Mention
from tokenrail.tasks.probes import LEAST_LIKELY, Probed, probed
from tokenrail.tasks.splitting import ENUMERATES
from tokenrail.types.query import Probe
from tokenrail.types.results import Span

_MOST_ITEMS = 32
_LEAST_KEPT = 0.2
_TINY = 1e-3


class BegunList(NamedTuple):
    """A list's name, its label in the marks, and the probe of its first item if that has run."""

    name: str
    label: str
    first: Probed | None


class _Item(NamedTuple):
    span: Span
    # How likely its probe found it.
    chance: float


def with_written(
    mentions: list[Mention], lists: list[BegunList], place: Place, path: tuple[str, ...]
) -> Task[list[Mention]]:
    """The mentions, with the likely items of some lists of the object at `path`.

    Of two mentions that overlap, the likelier stays.
    """
    if not all(mention.is_measured for mention in mentions):
        # A server that gives no logprobs would give none to weigh the items by.
        return mentions
    written = yield from together([_enumeration(each, place, path) for each in lists])

    def words_of(each: _Item | Mention) -> str:
        return place.source[slice(*each.span)].casefold()

    # Words that the model puts into several lists belong to none for that reason.
    uses = collections.Counter(words for items in written for words in set(map(words_of, items)))
    for (_, label, _), items in zip(lists, written, strict=True):
        for item in (item for item in items if uses[words_of(item)] == 1):
            marked = [m.chances.get(label, 0) for m in mentions if words_of(m) == words_of(item)]
            chance = _chance_of(item, max(marked, default=0))
            rivals = [each for each in mentions if overlaps(each.span, item.span)]
            if chance >= max([_LEAST_KEPT, *(max(each.chances.values()) for each in rivals)]):
                mentions = [each for each in mentions if each not in rivals]
                mentions.append(Mention(item.span, {label: chance}, is_measured=True))
    return sorted(mentions, key=lambda each: each.span)


def _enumeration(begun: BegunList, place: Place, path: tuple[str, ...]) -> Task[list[_Item]]:
    """The list's first item, and the next ones for as long as the text has them in a row."""
    text, goal, key = place.source, Probe(begun.name, LEAST_LIKELY, path), place.up_to(begun.name)

    def probe_after(beginning: str) -> Task[Probed]:
        (found,) = yield from probed([place.asking(goal, beginning)], Source.of(text), place.bounds)
        return found

    probe = begun.first or (yield from probe_after(key))
    items, strings, spans = [], [], probe.spans
    while spans and probe.chance >= LEAST_LIKELY:
        # Of several mentions, any may be the one that the enumeration goes on from.
        ends = [end for _, end in spans if ENUMERATES.match(text, end, place.bounds[1])]
        items.append(_Item(spans[0], probe.chance))
        if probe.ends_list or not ends or len(items) == _MOST_ITEMS:
            break
        strings.append(as_json(probe.text))
        probe = yield from probe_after(f"{key} [{', '.join(strings)},")
        spans = [s for s in probe.spans if any(ENUMERATES.fullmatch(text, e, s[0]) for e in ends)]
    return items


def _chance_of(item: _Item, marked: float) -> float:
    """The chance that an item belongs in its list. `marked` is its chance as a mark, or 0."""
    # A logistic regression, fitted to SmolLM2-360M's lists on training rows of several sets.
    odds = 0.2 + 0.5 * math.log(item.chance)
    if marked:
        odds += 1.65 + 0.65 * math.log(max(marked, _TINY) / max(1 - marked, _TINY))
    return 1 / (1 + math.exp(-odds))
