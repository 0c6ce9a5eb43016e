"""Find the fields that hold a list of strings.

Names and terms are marked in the text, where the fields compete for them. Whole clauses, and items
in the model's own words, are written in the ordinary way once a probe has shown that there are any.
"""

import collections
import dataclasses
import re
import statistics
from collections.abc import Iterator
from typing import Any

from tokenrail.errors import PromptTooLong
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.source import MOST_MENTIONS, around
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import alternatives_of
from tokenrail.grammar.schema.text_fields import is_quote, item_or_self, list_shape, strings_of
from tokenrail.tasks.driver import Task
from tokenrail.tasks.findings import Field, FieldGroup, Finding, Place, overlaps, value_in
from tokenrail.tasks.items import Item, list_finding
from tokenrail.tasks.marking_prompt import Example
from tokenrail.tasks.marks import Mention, MentionReader, Unfinished
from tokenrail.tasks.probes import LEAST_LIKELY, PRESENT, Probed, is_copied, is_parsed, probed
from tokenrail.tasks.questions import as_words
from tokenrail.tasks.written_lists import BegunList, with_written
from tokenrail.types.query import Probe
from tokenrail.types.results import FieldReport

# An item that has more words than this is a clause, and no name or term.
LONGEST_TERM = 7
# A mention that is less likely than this to be of its type is left out.
_LEAST_LIKELY_MENTION = 0.125
_OF_CLAUSES = re.compile(
    r"\b(sentence|clause|passage|paragraph|statement|excerpt|claim|evidence|quote)s?\b|\?$",
    re.IGNORECASE,
)
# More lists of quotes than this are taken for kinds of entities, which saves a probe for each.
_FEW_LISTS = 3


class ListFinder:
    """Finds the lists of strings among an object's fields."""

    def __init__(self, group: FieldGroup) -> None:
        self._group = group
        self._fields = [
            field
            for field in group.fields
            if (array := list_shape(field.node))
            and strings_of(array.rest)
            and not is_parsed(array.rest)
        ]
        self.names = [field.name for field in self._fields]
        # The fields whose items are terms of the text, and those for which only a probe can tell.
        self._terms: list[Field] = []
        self._unknown: list[Field] = []
        self._may_repeat: list[Field] = []
        for field in self._fields:
            lists = [(text, value_in(record, field.name) or []) for text, record in group.examples]
            shown = [(text, item) for text, items in lists for item in items if item]
            if _may_have_terms(field, shown):
                self._terms.append(field)
                is_entity = is_quote(item_or_self(field.node)) and len(self._fields) > _FEW_LISTS
                self._unknown += [] if shown or is_entity else [field]
            if any(len(set(items)) < len(items) for _, items in lists):
                self._may_repeat.append(field)
        self._reader = self._make_reader() if self._terms else None

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        if not place.abilities.can_probe:
            return {}
        terms, place = self._terms, dataclasses.replace(place, window=place.stretch or place.window)
        asked = [field for field in self._fields if field not in terms or field in self._unknown]
        source, path = Source.of(place.source), self._group.path
        queries = [
            place.asking(Probe(f.name, LEAST_LIKELY, path), place.up_to(f.name)) for f in asked
        ]
        first = dict(zip(asked, (yield from probed(queries, source, place.bounds)), strict=True))
        worded = _in_own_words({field: first[field] for field in self._unknown})
        marked = [field for field in terms if field not in worded]
        findings = {f.name: self._written(f, first.get(f), place) for f in self._fields}
        try:
            if marked and self._reader:
                mentions = yield from self._reader.read(place)
                begun = self._to_begin(marked, first, place)
                mentions = yield from with_written(mentions, begun, place, path)
                # The words that name a list's item are taken.
                anchor = place.anchor
                mentions = [m for m in mentions if not (anchor and overlaps(m.span, anchor))]
                findings |= {
                    field.name: finding
                    for field, finding in lists_of(terms, mentions, source, place.is_part)
                    if field in marked
                }
        except (PromptTooLong, Unfinished):
            # The context is too small for the marking, whose prompt is longer than the record's.
            pass
        return findings

    def _to_begin(
        self, marked: list[Field], first: dict[Field, Probed], place: Place
    ) -> list[BegunList]:
        """The marked lists that the model is to begin in the ordinary way as well."""
        # Each later part of a long text would offer items of its own, whether it has any or not.
        if len(self._fields) > _FEW_LISTS or not place.document.startswith(place.source):
            return []
        labels = labels_of(self._terms)
        return [BegunList(f.name, labels[f], first.get(f)) for f in marked if f.name]

    def _written(self, field: Field, first: Probed | None, place: Place) -> Finding:
        """The finding of a list that is left to the model, unless a first item is unlikely."""
        if first and (
            first.chance < LEAST_LIKELY
            if is_quote(item_or_self(field.node))
            else first.presence < PRESENT
        ):
            return list_finding(field, [], 1 - first.chance, place.is_part)
        return Finding(True if field in self._may_repeat else {"uniqueItems": True}, lambda _: {})

    def _make_reader(self) -> MentionReader:
        fields, labels = self._terms, labels_of(self._terms)
        examples = [
            Example(
                text, {labels[f]: [*filter(None, value_in(record, f.name) or [])] for f in fields}
            )
            for text, record in self._group.examples
        ]
        types = {
            labels[f]: description_of(f.node) or description_of(item_or_self(f.node))
            for f in fields
        }
        is_named = all(field.name for field in fields)
        return MentionReader(types, examples, self._group.instructions or "", is_named)


def _may_have_terms(field: Field, shown: list[tuple[str, str]]) -> bool:
    """Whether the items may be names or terms of the text, by the examples or the description."""
    # Marks know nothing of a pattern, which guides a list that is written.
    if any(
        "pattern" in atom for atoms in alternatives_of(item_or_self(field.node)) for atom in atoms
    ):
        return False
    if not shown:
        return not _OF_CLAUSES.search(f"{as_words(field.name)} {description_of(field.node)}")
    is_short = statistics.median(len(item.split()) for _, item in shown) <= LONGEST_TERM
    return is_short and bool(is_quote(item_or_self(field.node)) or is_copied(shown))


def _in_own_words(first: dict[Field, Probed]) -> list[Field]:
    """The lists whose first item is no term of the text, unless they are few."""
    begun = {field: probe for field, probe in first.items() if probe.presence >= PRESENT}
    worded = [
        field
        for field, probe in begun.items()
        if not probe.spans or len((probe.text or "").split()) > LONGEST_TERM
    ]
    # Among many lists of names, a small model makes up an item for one that should be empty.
    return worded if 3 * len(worded) >= len(first) else []


def labels_of(fields: list[Field]) -> dict[Field, str]:
    """Each field's name as words with no brackets, and with a number if another's are the same."""
    labels: dict[Field, str] = {}
    for number, field in enumerate(fields, 1):
        words = as_words(field.name).translate(str.maketrans("", "", "()[]")).strip() or "mention"
        labels[field] = f"{words} {number}" if words in labels.values() else words
    return labels


def lists_of(
    fields: list[Field], mentions: list[Mention], source: Source, is_part: bool
) -> Iterator[tuple[Field, Finding]]:
    """Give each mention's words to the likeliest field that allows them, once."""
    labels = labels_of(fields)
    by_words = collections.defaultdict(list)
    for mention in mentions:
        by_words[source.spelling(mention.span).casefold()].append(mention)
    items: dict[Field, list[Item]] = {field: [] for field in fields}
    doubts = dict.fromkeys(fields, 0.0)
    for same in by_words.values():
        offers = [
            (chance, field, mention.span, value)
            for mention in same
            for field in fields
            if (chance := mention.chances.get(labels[field], 0.0))
            if (value := _allowed(item_or_self(field.node), source, mention)) is not None
        ]
        chance, winner, span, value = max(
            offers, key=lambda offer: offer[0], default=(0, None, None, None)
        )
        if winner and span and chance >= _LEAST_LIKELY_MENTION:
            spans = sorted({*source.mentions(span), *(mention.span for mention in same)})
            confidence = chance if same[0].is_measured else None
            report = FieldReport(confidence, span, spans=tuple(around(spans, span, MOST_MENTIONS)))
            items[winner].append(Item(Finding.of(value, {"": report}), confidence))
        for chance, field, _, _ in offers:
            doubts[field] = max(doubts[field], chance)
    for field in fields:
        yield field, list_finding(field, items[field], 1 - doubts[field], is_part)


def _allowed(item: Node, source: Source, mention: Mention) -> Any:
    """The mention's plain spelling or else its own, if the list's items may have either."""
    spellings = source.spelling(mention.span), source.text[slice(*mention.span)]
    return next((each for each in spellings if item.admits(each, source)), None)
