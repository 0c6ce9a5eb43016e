"""Find numbers, dates and times: the model points at a mention, and code has read its value.

A candidate's odds against the field's being absent are those that the model gives its value in the
record, times the factor by which the words around it fit the field. Fields then take mentions, the
best pair first.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import regex

from tokenrail.errors import PromptTooLong
from tokenrail.grammar.quotes.source import MOST_MENTIONS
from tokenrail.mentions.conventions import Conventions
from tokenrail.mentions.find import find_mentions
from tokenrail.mentions.mention import Mention
from tokenrail.tasks.classify import scores_in
from tokenrail.tasks.driver import Task
from tokenrail.tasks.findings import FieldGroup, Finding, Place, Reports, overlaps, value_in
from tokenrail.tasks.naming import Namer
from tokenrail.tasks.pointed_fields import Candidate, PointedField, as_number, kinds_of
from tokenrail.types.query import Scoring
from tokenrail.types.results import FieldReport, Span

# A value that cannot have this fraction of the likeliest one's chance gets an estimate.
_TOLERANCE = 0.01
# A field's likeliest values are named, and so many of their mentions in all.
_MOST_VALUES, _MOST_NAMED = 4, 8
# No context makes up for a chance below this, so such a value is not worth naming.
_HOPELESS = 5e-5
# A chance that is nearer to 0 or 1 than this says no more.
_LEAST_CHANCE = 1e-5
# A field whose value the model finds so likely keeps its mention, even if another has it too.
_SURE = 0.9
# If null and all the candidates together are less likely than this, the model means another value.
_HARDLY = 0.01
# No text has this field, so a model that can be trusted with null gives it null.
_ABSENT_FIELD = "unrelated_serial_number"
# The odds from which a required amount or date is taken, where the others need 1.
_LEAST_ODDS_IF_REQUIRED = 0.02
# The factor on the odds of a mention that is on another line than the words that name its item.
_OTHER_LINE = 0.2
# A longer enum is more than some servers take.
_MOST_LISTED = 200
# The mentions of so many parts of a text are kept, for the fields of their nested objects.
_PARTS_AT_ONCE = 16
_NUMERAL = regex.compile(r"\d(?:[\d.,]*\d)?")


class _Claim(NamedTuple):
    """A field's claim to a mention."""

    field: PointedField
    candidate: Candidate
    # The chance that the model gives the value in the record.
    chance: float
    odds: float


class PointingFinder:
    """Finds the fields that hold a number, a date or a time, or a list of those."""

    def __init__(self, group: FieldGroup) -> None:
        self._instructions = group.instructions or ""
        of_example = functools.cache(lambda text: find_mentions(text, self._conventions(text)))
        fields = [field for field in group.fields if kinds_of(field)]
        self._fields = [PointedField(field, group.examples, of_example) for field in fields]
        self.names = [field.name for field in self._fields]
        self._single = [field for field in self._fields if not field.array]
        self._namer = Namer(self._single)
        self._sharing = {
            pair
            for text, record in (group.examples if self._single[1:] else ())
            for pair in self._sharing_in(record, of_example(text))
        }

    def _conventions(self, document: str) -> Conventions:
        """Those of the document. If it names no year, the caller's instructions may."""
        own = Conventions.of(document)
        return own._replace(years=own.years or Conventions.of(self._instructions).years)

    def _sharing_in(self, record: Any, mentions: list[Mention]) -> Iterator[frozenset[str]]:
        """The pairs of fields that have one mention between them in an example."""
        spans = {
            field.name: {each.mention.span for each in field.meanings([value], mentions)[0]}
            for field in self._single
            if (value := value_in(record, field.name)) is not None
        }
        for first, second in itertools.combinations(spans, 2):
            if len(spans[first]) == 1 and spans[first] == spans[second]:
                yield frozenset([first, second])

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        if "conventions" not in place.known:
            place.known["conventions"] = self._conventions(place.document)
            place.known["mentions"] = functools.lru_cache(_PARTS_AT_ONCE)(
                functools.partial(find_mentions, conventions=place.known["conventions"])
            )
        text = _Text(place, place.known["mentions"](place.source))
        # Scoring draws no token, so it could honour neither of these.
        params = place.query.sampling
        is_scored = place.abilities.can_score and not (params.temperature or params.logit_bias)
        try:
            findings = (yield from self._pointed(text)) if is_scored else {}
        except PromptTooLong:
            # Writing the record may still fit, and else its own error says most.
            return {}
        others = [field for field in self._fields if field.name not in findings]
        return findings | {field.name: text.narrowed(field) for field in others}

    def _pointed(self, text: "_Text") -> Task[dict[str, Finding]]:
        place = text.place
        offered = {field: text.candidates(field) for field in self._single}
        chances = yield from _chances(place, offered)
        own_minded = yield from _meaning_another_value(place, chances)
        shortlists = {
            field: _shortlist(field, offered[field], chances[field])
            for field in self._single
            if field not in own_minded
        }
        asked: dict[Mention, list[PointedField]] = {}
        for field, shortlist in shortlists.items():
            for candidate in shortlist:
                asked.setdefault(candidate.mention, []).append(field)
        fits = yield from self._namer.fits(place, asked)
        claims = [
            _Claim(field, each, chance, _odds(chance, fits[each.mention, field]) * text.prior(each))
            for field, shortlist in shortlists.items()
            for each in shortlist
            for chance in [chances[field][each.data]]
        ]
        won = self._contest(claims)
        findings = {field.name: text.left_open(field) for field in self._single}
        for field in shortlists:
            own = [claim for claim in claims if claim.field is field]
            if field in won:
                confidence = self._confidence(won[field], own, claims)
                findings[field.name] = text.settled(won[field].candidate, confidence)
            elif field.is_optional and field.is_stated is not False:
                findings[field.name] = Finding.absent(1 / (1 + sum(each.odds for each in own)))
        return findings

    def _contest(self, claims: list[_Claim]) -> dict[PointedField, _Claim]:
        """Give each field its best mention that no better claim has taken."""
        won: dict[PointedField, _Claim] = {}
        for claim in sorted(claims, key=lambda claim: -claim.odds):
            is_free = claim.chance >= _SURE or not self._rivals(claim, won.values())
            if claim.field not in won and is_free and _is_enough(claim):
                won[claim.field] = claim
        return won

    def _rivals(self, claim: _Claim, among: Iterable[_Claim]) -> list[_Claim]:
        mention = claim.candidate.mention
        return [
            other
            for other in among
            if other.field is not claim.field
            and other.candidate.mention.kind == mention.kind
            and overlaps(other.candidate.mention.span, mention.span)
            and frozenset([claim.field.name, other.field.name]) not in self._sharing
        ]

    def _confidence(self, won: _Claim, own: list[_Claim], claims: list[_Claim]) -> float:
        """The value's share of the field's odds and of the mention's, times its weight."""
        value = won.candidate.mention.value
        equals = [each for each in own if each.candidate.mention.value == value]
        of_field = sum(each.odds for each in equals) / (1 + sum(each.odds for each in own))
        of_mention = won.odds / (won.odds + sum(each.odds for each in self._rivals(won, claims)))
        return of_field * of_mention * won.candidate.weight


def _chances(
    place: Place, offered: dict[PointedField, list[Candidate]]
) -> Task[dict[PointedField, dict[Any, float]]]:
    """How likely the model is to write each candidate's value for its field, and to write None."""
    spellings: dict[PointedField, dict[Any, set[str]]] = {}
    for field, candidates in offered.items():
        spellings[field] = {None: {"null"}}
        for each in candidates:
            words = place.source[slice(*each.mention.span)]
            spellings[field].setdefault(each.data, set()).update(_spellings(field, each, words))
    labels = {field: sorted(set().union(*each.values())) for field, each in spellings.items()}
    scored = yield from _scored(place, {field.name: each for field, each in labels.items()})
    return {
        field: {
            data: sum(map(scored[field.name].__getitem__, sorted(texts)))
            for data, texts in own.items()
        }
        for field, own in spellings.items()
    }


def _scored(place: Place, labels: dict[str, list[str]]) -> Task[dict[str, dict[str, float]]]:
    """For each field's name, the chance of each of its labels as the value."""
    goals = {
        name: Scoring(tuple(f" {each}" for each in own), tolerance=_TOLERANCE)
        for name, own in labels.items()
    }
    results = yield [place.asking(goal, place.up_to(name)) for name, goal in goals.items()]
    return {
        name: dict(zip(own, map(math.exp, scores_in(result)), strict=True))
        for (name, own), result in zip(labels.items(), results, strict=True)
    }


def _spellings(field: PointedField, candidate: Candidate, words: str) -> set[str]:
    """How a model may write the value: as JSON has it, or as the text does."""
    texts = {str(candidate.data), " ".join(words.split())}
    if candidate.mention.kind == "number":
        exact = Decimal(str(candidate.data))
        # Of "7 141,28", the first digits alone would be another number.
        numerals = _NUMERAL.findall(words)
        texts = {f"{exact:f}", f"{exact.normalize():f}", *(() if numerals[1:] else numerals)}
    # A tokenizer joins the closing quote to what follows it, so that counts as the value's end.
    return {f'"{text}' for text in texts} if field.is_quoted else texts


def _meaning_another_value(
    place: Place, chances: dict[PointedField, dict[Any, float]]
) -> Task[list[PointedField]]:
    """The fields for which the model has worked out a value of its own, such as a sum.

    A small model that makes one up looks the same, but does so even for a field that no text has.
    """
    fields = [field for field, own in chances.items() if sum(own.values()) < _HARDLY]
    if not fields:
        return []
    scored = yield from _scored(place, {_ABSENT_FIELD: ["null"]})
    return fields if scored[_ABSENT_FIELD]["null"] >= _SURE else []


def _shortlist(
    field: PointedField, candidates: list[Candidate], chances: dict[Any, float]
) -> list[Candidate]:
    """Some mentions of the likeliest values: the first of each, then the second, and so on."""
    by_value: dict[Any, list[Candidate]] = {}
    for each in candidates:
        if chances[each.data] >= _HOPELESS or (field.is_stated and not field.is_optional):
            by_value.setdefault(each.mention.value, []).append(each)
    best = heapq.nlargest(
        _MOST_VALUES,
        by_value.values(),
        key=lambda equals: max(chances[each.data] * each.mention.plausibility for each in equals),
    )
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*best))
    return list(itertools.islice(filter(None, in_turns), _MOST_NAMED))


def _odds(chance: float, fit: float) -> float:
    return max(chance, _LEAST_CHANCE) / max(1 - chance, _LEAST_CHANCE) * math.exp(fit)


def _is_enough(claim: _Claim) -> bool:
    """Whether the claim is better than leaving its field out, or leaving it to the model."""
    field = claim.field
    if field.is_stated is False:
        return claim.odds >= 1 and claim.chance >= 0.5
    if field.is_optional:
        return claim.odds >= 1
    # A model may hit on a small whole number without having read it.
    is_telling = not isinstance(claim.candidate.data, int) or claim.candidate.data > 20
    return bool(field.is_stated) or claim.odds >= (_LEAST_ODDS_IF_REQUIRED if is_telling else 1)


class _Text:
    """The mentions at one place, and the findings that they make."""

    def __init__(self, place: Place, mentions: list[Mention]) -> None:
        self.place, self._mentions = place, mentions
        start, end = place.bounds
        first, last = (
            bisect.bisect_left(mentions, at, key=lambda m: m.span[0]) for at in (start, end)
        )
        self._within = [mention for mention in mentions[first:last] if mention.span[1] <= end]

    def candidates(self, field: PointedField) -> list[Candidate]:
        """Those within the place's window, the likelier mentions of a value first."""
        return sorted(field.candidates(self._within), key=self._rank)

    def _rank(self, candidate: Candidate) -> tuple[float, int]:
        anchor = self.place.anchor
        return -self.prior(candidate), abs(candidate.mention.span[0] - anchor[1]) if anchor else 0

    def prior(self, candidate: Candidate) -> float:
        """The factor on a candidate's odds for how it is written and where it stands."""
        mention, anchor = candidate.mention, self.place.anchor
        if anchor:
            start, end = sorted([anchor[0], mention.span[0]])
            if self.place.source.find("\n", start, end) >= 0:
                return mention.plausibility * _OTHER_LINE
        return mention.plausibility

    def settled(self, candidate: Candidate, confidence: float) -> Finding:
        return Finding.of(candidate.data, {"": self._report(candidate, confidence)})

    def left_open(self, field: PointedField, rule: Any = True) -> Finding:
        """The model writes the value under `rule`. It has a span if some mention means it."""
        return Finding(rule, functools.partial(self._reports, field))

    def narrowed(self, field: PointedField) -> Finding:
        """The model writes the value, and must take it from a mention if the field is stated."""
        may_be_empty = field.array.low == 0 if field.array else field.is_optional
        is_of_item = field.is_stated is None and self.place.anchor is not None
        is_stated = (may_be_empty or is_of_item) if field.is_stated is None else field.is_stated
        # With no mask to hold a model to it, a tighter rule would only fail good records.
        if not (is_stated and self.place.abilities.can_probe):
            return self.left_open(field)
        readings = [each for mention in self._within for each in field.readings(mention)]
        values = list(dict.fromkeys(each.data for each in readings))
        count = len({each.mention for each in readings})
        fewest = field.array.low if field.array else 1
        if not values and may_be_empty:
            return Finding.of([] if field.array else None, {"": FieldReport(1.0)})
        if count < fewest or len(values) > _MOST_LISTED:
            return self.left_open(field)
        # A value can be in a list twice only if the text has it twice.
        is_unique = len(values) == len(readings)
        if is_of_item and not may_be_empty and all(isinstance(each, int) for each in values):
            # A line that gives no count means one.
            values = list(dict.fromkeys([*values, 1]))
        if "number" in field.kinds:
            # Held to a Decimal's quotes, a model that means a number would rather write null.
            values = list(dict.fromkeys([*values, *(as_number(Decimal(v)) for v in values)]))
        rule: dict[str, Any] = {"enum": [*values, None]}
        if field.array:
            rule = {"items": rule, "maxItems": count, "uniqueItems": is_unique}
        return self.left_open(field, rule)

    def _reports(self, field: PointedField, value: Any) -> Reports:
        """The reports on what the model wrote. Equal items take their mentions in turn."""
        items = value if isinstance(value, list) else [value]
        reports, taken = {"": FieldReport(None)}, set[Span]()
        for index, equals in enumerate(field.meanings(items, self._within)):
            if meant := sorted(equals, key=self._rank):
                own = next((each for each in meant if each.mention.span not in taken), meant[0])
                taken.add(own.mention.span)
                # The model has chosen the form, and so only doubts about the text remain.
                forms = [each for each in field.readings(own.mention) if each.form != own.form]
                weight = own.weight / (1 - sum(each.weight for each in forms))
                pointer = f"/{index}" if field.array else ""
                reports[pointer] = self._report(own, None if weight > _SURE else weight)
        return reports

    def _report(self, own: Candidate, confidence: float | None) -> FieldReport:
        value = own.mention.value
        equals = (
            each for each in self._mentions if each.value == value and each.plausibility >= 0.5
        )
        spans = {own.mention.span, *(each.span for each in itertools.islice(equals, MOST_MENTIONS))}
        return FieldReport(confidence, own.mention.span, spans=tuple(sorted(spans)))
