"""The fields that hold a number, a date or a time, and the values that a text offers each."""

import collections
import datetime
import functools
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import pydantic

from tokenrail.grammar.schema import atoms as keywords
from tokenrail.grammar.schema.atoms import Atoms
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import alternatives_of, options_of
from tokenrail.grammar.schema.scalars import String
from tokenrail.grammar.schema.text_fields import item_or_self, list_shape
from tokenrail.mentions import lexicon
from tokenrail.mentions.mention import Form, Kind, Mention, Value
from tokenrail.pacing import checkpoint
from tokenrail.tasks.findings import Field, value_in

_KIND_OF_FORMAT: dict[Any, Kind] = {"date": "date", "time": "time", "date-time": "datetime"}
_PARSER = pydantic.TypeAdapter[Any](datetime.date | datetime.datetime | datetime.time)
# A number with such bounds is a rating or a score.
_STARTS_OF_SCALES, _ENDS_OF_SCALES = {-1, 0, 1}, {1, 5, 10}
# A field is one that texts state if so many of its values in the examples stand in their texts.
_MOSTLY = 0.75
# The weight of a value to which the schema makes us add a time of day or a zone.
_COMPLETED = 0.5
# A form of a number that the field's words or examples ask for gains this factor.
_PREFERRED = 1000
_WORDS_FOR_FRACTION = {"fraction", "proportion", "ratio"}


class Candidate(NamedTuple):
    """A mention, with a reading that a field's schema allows."""

    mention: Mention
    # The value as JSON data.
    data: Any
    # The chance that the mention means this value.
    weight: float
    form: Form = ""


def kinds_of(field: Field) -> set[Kind]:
    """The kinds of mention that the field, or each of its items, holds. Empty for any other."""
    node = item_or_self(field.node)
    if options_of(node) or any(shape.is_quote for shape in node.live_shapes):
        return set()
    alternatives = [atoms for atoms in alternatives_of(node) if _types_of(atoms)]
    kinds = [_kind_of(node, atoms) for atoms in alternatives]
    return set(filter(None, kinds)) if all(kinds) else set()


def _types_of(atoms: Atoms) -> int:
    """The types that one alternative of a schema allows, besides null."""
    types = map(keywords.types_of, atoms)
    return functools.reduce(int.__and__, types, keywords.ALL_TYPES & ~keywords.NULL)


def _kind_of(node: Node, atoms: Atoms) -> Kind | None:
    if not _types_of(atoms) & ~keywords.NUMBER:
        return "number"
    for atom in atoms if _types_of(atoms) == keywords.STRING else ():
        facts = node.normaliser.document.facts_of(atom) or atom
        if facts.get("type") == "numeral":
            return "number"
        if kind := _KIND_OF_FORMAT.get(facts.get("format")):
            return kind
    return None


class PointedField:
    """A field whose value, or each of whose items, may be read from a mention."""

    def __init__(
        self,
        field: Field,
        examples: list[tuple[str, Any]],
        mentions_in: Callable[[str], list[Mention]],
    ) -> None:
        self.name, self.is_optional = field.name, field.is_optional
        self.description = description_of(field.node)
        self.array, self.kinds = list_shape(field.node), kinds_of(field)
        self._node = item_or_self(field.node)
        self._strings = [shape for shape in self._node.live_shapes if isinstance(shape, String)]
        self._forms: set[Form] = set()
        shown = [(text, _values_in(value_in(record, field.name))) for text, record in examples]
        # Whether the model has been shown the value in quotes, as an instance's Decimal is.
        has_strings = any(isinstance(value, str) for _, values in shown for value in values)
        self.is_quoted = "number" not in self.kinds or has_strings
        found = [each for text, own in shown for each in self.meanings(own, mentions_in(text))]
        # Whether texts state the value, which is not judged or computed. None if nothing tells.
        self.is_stated = sum(map(bool, found)) >= _MOSTLY * len(found) if found else None
        if not found and self._is_scale():
            self.is_stated = False
        self._forms = self._forms_asked_for([each for each in found if each])

    def _is_scale(self) -> bool:
        atoms = (atom for atoms in alternatives_of(self._node) for atom in atoms)
        bounds = {is_lower: at for atom in atoms for is_lower, at, _ in keywords.bounds(atom)}
        return bounds.get(True) in _STARTS_OF_SCALES and bounds.get(False) in _ENDS_OF_SCALES

    def _forms_asked_for(self, shown: list[list[Candidate]]) -> set[Form]:
        """Such as "unscaled" for `revenue_in_millions`, or for an example that has it so."""
        forms = collections.Counter(min(each.form for each in equals) for equals in shown)
        words = set(lexicon.WORD.findall(f"{self.name} {self.description}".lower()))
        if any(len(word) > 5 and word.removesuffix("s") in lexicon.scales() for word in words):
            forms["unscaled"] += 1
        if words & _WORDS_FOR_FRACTION:
            forms["fraction"] += 1
        return set(forms) - {""}

    def candidates(self, mentions: list[Mention]) -> list[Candidate]:
        """The likeliest reading of each mention, of those that the field allows."""
        if "datetime" in self.kinds:
            # A date that has its time beside it does not mean midnight.
            edges = {at for each in mentions if each.kind == "datetime" for at in each.span}
            mentions = [m for m in mentions if m.kind != "date" or edges.isdisjoint(m.span)]
        readings = filter(None, map(self.readings, mentions))
        return [max(each, key=lambda candidate: candidate.weight) for each in readings]

    def meanings(self, values: list[Any], mentions: list[Mention]) -> list[list[Candidate]]:
        """For each value, the mentions that may mean it, however it is written."""
        by_value = collections.defaultdict(list)
        for mention in mentions if values else ():
            for each in self.readings(mention):
                by_value[self._parsed(each.data)].append(each)
        return [by_value[self._parsed(value)] for value in values]

    def _parsed(self, data: Any) -> Any:
        try:
            return Decimal(str(data)) if "number" in self.kinds else _PARSER.validate_python(data)
        except (ArithmeticError, pydantic.ValidationError):
            return data

    def readings(self, mention: Mention) -> list[Candidate]:
        """Each reading of the mention that the field allows."""
        is_day_alone = mention.kind == "date" and "datetime" in self.kinds
        if not (mention.kind in self.kinds or is_day_alone):
            return []
        checkpoint()
        allowed = []
        for value, weight, form in mention.readings:
            fitting = (each for each in self._as_data(value) if self._admits(each[0]))
            if fit := next(fitting, None):
                gain = _PREFERRED if form in self._forms else 1
                allowed.append(Candidate(mention, fit[0], weight * fit[1] * gain, form))
        # What the schema rules out of a number leaves no doubt. A date's guessed parts remain.
        total = sum(each.weight for each in allowed) if mention.kind == "number" else 1
        return [each._replace(weight=each.weight / total) for each in allowed]

    def _as_data(self, value: Value) -> Iterator[tuple[Any, float]]:
        """The ways to write a value as JSON data, the best first, each with its weight."""
        if isinstance(value, Decimal):
            # As a string, a Decimal keeps all its digits.
            yield f"{value:f}" if self._strings else as_number(value), 1.0
            return
        yield value.isoformat(), 1.0
        share = 1.0
        if not isinstance(value, datetime.datetime | datetime.time):
            value, share = datetime.datetime.combine(value, datetime.time()), _COMPLETED
            yield value.isoformat(), share
        other = value.replace(tzinfo=None if value.tzinfo else datetime.UTC)
        yield other.isoformat(), share * _COMPLETED

    def _admits(self, data: Any) -> bool:
        # Only the shapes know what pydantic asks of a string, such as a date's bounds.
        if isinstance(data, str) and not any(shape.admits(data) for shape in self._strings):
            return False
        return self._node.admits(data)


def as_number(value: Decimal) -> int | float:
    return int(value) if value == int(value) else float(value)


def _values_in(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]
