"""Flatten references, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies into alternatives."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from tokenrail.convert.subschemas import REFERENCES
from tokenrail.grammar import limits
from tokenrail.grammar.schema import atoms
from tokenrail.grammar.schema.atoms import ALL_TYPES, OBJECT, Atoms, Extra
from tokenrail.grammar.schema.document import Check, Document
from tokenrail.grammar.schema.negation import ways_to_break
from tokenrail.grammar.schema.validator import Schema
from tokenrail.pacing import Cancelled, checkpoint

_COMBINATORS = frozenset(
    [
        *REFERENCES,
        *("allOf", "anyOf", "oneOf", "not", "if", "unevaluatedProperties", "unevaluatedItems"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ]
)
# References can double either of these at each level.
_MOST_OPTIONS, _MOST_ATOMS = 20_000, 2_000
_MOST_COMBINED_OPTIONS = 3
# Copying them is quick, but it also takes memory.
_ATOMS_PER_UNIT = 64
_MOST_COMPARED_ALTERNATIVES = 200
_MOST_PRODUCT_PAIRS = 16 * limits.ALTERNATIVES


class _TooMany(Exception):
    """More alternatives than the limit."""


class _Summary(NamedTuple):
    """A cheap outer bound on a schema: its types, and its values where they are listed."""

    types: int = ALL_TYPES
    values: frozenset[Hashable] | None = None

    def __and__(self, other: "_Summary") -> "_Summary":
        if other.values is None and not self.types & ~other.types:
            return self
        values = other.values if self.values is None else self.values
        if values is not None and other.values is not None:
            values &= other.values
        return _Summary(0 if values == frozenset() else self.types & other.types, values)


_ANY_VALUE = _Summary()


class _Glance(NamedTuple):
    """What is cheap to know of an alternative, kept while it is compared with many others."""

    atoms: Atoms
    summary: _Summary
    required: list[str]
    # The summaries of its members, as they are needed.
    members: dict[str, _Summary]


class Logic:
    """Flattens the schemas of one document into alternatives.

    Its caches go by `id`, and hold on to each schema so that its id stays its own.
    """

    def __init__(self, document: Document) -> None:
        self._document = document
        self.needs_final_judge = False
        self._alternatives: dict[int, tuple[Schema, list[Atoms]]] = {}
        self._negations: dict[int, tuple[Schema, Schema]] = {}
        self._summaries: dict[int, tuple[Schema, _Summary]] = {}
        self._own_summaries: dict[int, tuple[dict, _Summary]] = {}

    def all_of(self, schemas: Iterable[Schema]) -> list[Atoms]:
        alternatives: list[Atoms] = [()]
        for schema in schemas:
            try:
                alternatives = self._product(alternatives, self._expand(schema))
            except _TooMany:
                alternatives = self._checked(alternatives, schema, "")
        return alternatives

    def _checked(self, alternatives: list[Atoms], schema: Schema, keyword: str) -> list[Atoms]:
        check = {Extra.CHECK: Check(self._document, schema, schema, keyword)}
        checkpoint(sum(map(len, alternatives)) // _ATOMS_PER_UNIT)
        return [(*alternative, check) for alternative in alternatives]

    def _expand(self, schema: Schema) -> list[Atoms]:
        if isinstance(schema, bool):
            return [()] if schema else []
        self._document.drop_foreign_keywords(schema)
        if _COMBINATORS.isdisjoint(schema):
            return [(schema,)]
        if id(schema) not in self._alternatives:
            # A schema that needs itself for the same value is never satisfied by that route.
            self._alternatives[id(schema)] = schema, []
            try:
                self._alternatives[id(schema)] = schema, self._combine(schema)
            except Cancelled:
                del self._alternatives[id(schema)]
                raise
        alternatives = self._alternatives[id(schema)][1]
        # Whoever asks for them goes through them all.
        checkpoint(1 + len(alternatives) // 16)
        return alternatives

    def _combine(self, schema: dict) -> list[Atoms]:
        alternatives: list[Atoms] = [(schema,)]
        if self._document.draft <= 7 and "$ref" in schema:
            alternatives, factors = [()], [("$ref", lambda: self._follow(schema, "$ref"))]
        else:
            factors = list(self._factors(schema))
        for keyword, factor in factors:
            try:
                alternatives = self._product(alternatives, factor())
            except _TooMany:
                alternatives = self._checked(alternatives, schema, keyword)
        if "oneOf" in schema and alternatives and alternatives[0][:1] == (schema,):
            alternatives = self._exactly_one(alternatives, schema)
        if self._document.has_unevaluated:
            alternatives = [(*each, *_unevaluated(schema, each)) for each in alternatives]
        return alternatives

    def _factors(self, schema: dict) -> Iterator[tuple[str, Callable[[], list[Atoms]]]]:
        for keyword in REFERENCES:
            if keyword in schema:
                yield keyword, lambda keyword=keyword: self._follow(schema, keyword)  # type: ignore[misc]
        if "allOf" in schema:
            yield "allOf", lambda: self.all_of(schema["allOf"])
        if "anyOf" in schema:
            yield "anyOf", lambda: self._any_of(schema["anyOf"])
        if "not" in schema:
            yield "not", lambda: self._none_of(schema["not"])
        if "if" in schema:
            yield "if", lambda: self._conditional(schema)
        for name, needed in atoms.dependencies(schema):
            absent = {"properties": {name: False}}
            options = [absent, {"type": "object", "required": [name], "allOf": [needed]}]
            yield "dependencies", lambda options=options: self._any_of(options)  # type: ignore[misc]

    def _follow(self, schema: dict, keyword: str) -> list[Atoms]:
        target = self._document.target(schema, keyword)
        if target is not None:
            return self._expand(target)
        if keyword == "$ref":
            return self._checked([()], schema, keyword)
        # Its target depends on the path from the root, so only the final validator can judge.
        self.needs_final_judge = True
        return [({Extra.CHECK: Check(self._document, True, schema, keyword)},)]

    def _any_of(self, options: list[Schema]) -> list[Atoms]:
        alternatives = [alternative for option in options for alternative in self._expand(option)]
        if self._document.has_unevaluated and len(options) <= _MOST_COMBINED_OPTIONS:
            # Options that hold together evaluate more than either does alone.
            for size in range(2, len(options) + 1):
                for chosen in itertools.combinations(options, size):
                    alternatives += self.all_of(chosen)
        return alternatives

    def _conditional(self, schema: dict) -> list[Atoms]:
        holds = self._product(self._expand(schema["if"]), self._expand(schema.get("then", True)))
        fails = self._product(self._none_of(schema["if"]), self._expand(schema.get("else", True)))
        return holds + fails

    def _none_of(self, schema: Schema) -> list[Atoms]:
        if isinstance(schema, bool):
            return self._expand(not schema)
        if id(schema) not in self._negations:
            self._document.drop_foreign_keywords(schema)
            self._negations[id(schema)] = schema, list(ways_to_break(schema, self._document))
        ways = self._negations[id(schema)][1]
        checkpoint(len(ways) // 8)
        alternatives = [alternative for way in ways for alternative in self._expand(way)]
        if not self._document.has_unevaluated:
            return alternatives
        checkpoint(sum(map(len, alternatives)) // 8)
        return [tuple({**atom, Extra.UNDER_NOT: atom} for atom in each) for each in alternatives]

    def _exactly_one(self, context: list[Atoms], schema: dict) -> list[Atoms]:
        try:
            options = [self._product(context, self._expand(each)) for each in schema["oneOf"]]
        except _TooMany:
            return self._checked(context, schema, "oneOf")
        if sum(map(len, options)) > _MOST_COMPARED_ALTERNATIVES:
            merged = list(itertools.chain(*options))
            return (
                merged if self._have_own_values(merged) else self._checked(merged, schema, "oneOf")
            )
        chosen: list[Atoms] = []
        for index, alternatives in enumerate(options):
            checkpoint(len(options) // 64)
            rivals = [each for other, each in enumerate(schema["oneOf"]) if other != index]
            for alternative in alternatives:
                try:
                    chosen += self._without(alternative, rivals)
                except _TooMany:
                    chosen += self._checked([alternative], schema, "oneOf")
        return chosen

    def _have_own_values(self, alternatives: list[Atoms]) -> bool:
        listed = [atoms.listed_values(alternative) for alternative in alternatives]
        values = [value for each in listed for value in each or ()]
        return None not in listed and len(set(values)) == len(values)

    def _without(self, alternative: Atoms, rivals: list[Schema]) -> list[Atoms]:
        remaining, glance = [alternative], self._glance(alternative)
        checkpoint(len(rivals) // 8)
        for rival in rivals:
            if any(self._may_hold(glance, self._glance(each)) for each in self._expand(rival)):
                remaining = self._product(remaining, self._none_of(rival))
                if len(remaining) > limits.ALTERNATIVES // 16:
                    raise _TooMany
        return remaining

    def _product(self, first: list[Atoms], second: list[Atoms]) -> list[Atoms]:
        if first == [()]:
            return second
        if len(second) > _MOST_OPTIONS or any(len(each) > _MOST_ATOMS for each in second):
            raise _TooMany
        if len(first) == 1 and not 1 < len(second) <= limits.ALTERNATIVES:
            # Too few or too many to be worth pruning.
            checkpoint((len(first[0]) * len(second) + sum(map(len, second))) // _ATOMS_PER_UNIT)
            return [first[0] + each for each in second]
        may_grow = min(len(first), len(second)) > 1
        if may_grow and len(first) * len(second) > _MOST_PRODUCT_PAIRS:
            raise _TooMany
        pairs = itertools.product(map(self._glance, first), map(self._glance, second))
        joined = [a.atoms + b.atoms for a, b in pairs if self._may_hold(a, b)]
        checkpoint(sum(map(len, joined)) // _ATOMS_PER_UNIT)
        if may_grow and len(joined) > limits.ALTERNATIVES:
            raise _TooMany
        return joined

    def _glance(self, alternative: Atoms) -> _Glance:
        checkpoint(1 + len(alternative) // 4)
        summary = _ANY_VALUE
        for atom in alternative:
            summary &= self._own_summary(atom)
        required = list(
            dict.fromkeys(name for atom in alternative for name in atom.get("required", ()))
        )
        return _Glance(alternative, summary, required, {})

    def _member_summary(self, glance: _Glance, name: str) -> _Summary:
        if name not in glance.members:
            checkpoint(len(glance.atoms) // 8)
            member = _ANY_VALUE
            for atom in glance.atoms:
                if name in atom.get("properties", ()):
                    member &= self._summary(atom["properties"][name])
                elif "additionalProperties" in atom and "patternProperties" not in atom:
                    member &= self._summary(atom["additionalProperties"])
            glance.members[name] = member
        return glance.members[name]

    def _may_hold(self, first: _Glance, second: _Glance) -> bool:
        """Whether some value may satisfy both. False only if a glance shows that none does."""
        required = first.required + second.required
        checkpoint(1 + len(required) // 8)
        if (types := (first.summary & second.summary).types) != OBJECT:
            return types != 0
        return all(
            (self._member_summary(first, name) & self._member_summary(second, name)).types
            for name in required
        )

    def _own_summary(self, atom: dict) -> _Summary:
        """The summary of an atom's `type`, `enum` and `const`."""
        if known := self._own_summaries.get(id(atom)):
            return known[1]
        summary = _Summary(atoms.types_of(atom))
        if (listed := atoms.listed_values([atom])) is not None:
            types = sum({atoms.type_of(value) for value in listed.values()})
            summary = _Summary(summary.types & types, frozenset(listed))
        self._own_summaries[id(atom)] = atom, summary
        return summary

    def _summary(self, schema: Schema) -> _Summary:
        if isinstance(schema, bool):
            return _Summary(ALL_TYPES if schema else 0)
        if id(schema) not in self._summaries:
            self._summaries[id(schema)] = schema, _Summary()
            try:
                checkpoint()
                self._summaries[id(schema)] = schema, self._summarise(schema)
            except Cancelled:
                del self._summaries[id(schema)]
                raise
        return self._summaries[id(schema)][1]

    def _summarise(self, schema: dict) -> _Summary:
        summary = _Summary()
        if "$ref" in schema and (target := self._document.target(schema, "$ref")) is not None:
            summary = self._summary(target)
        if "$ref" in schema and self._document.draft <= 7:
            return summary
        summary &= self._own_summary(schema)
        for part in schema.get("allOf", ()):
            summary &= self._summary(part)
        for options in (schema.get("anyOf"), schema.get("oneOf")):
            types = 0
            for option in options or [True]:
                types |= self._summary(option).types
            summary &= _Summary(types)
        return summary


def _unevaluated(schema: dict, alternative: Atoms) -> Iterator[dict]:
    """`unevaluated*` as `additional*`, now that it is known which schemas hold."""
    checkpoint(1 + sum(1 + len(atom.get("properties", ())) for atom in alternative) // 16)
    evaluating = [atom for atom in alternative if Extra.UNDER_NOT not in atom]
    if "unevaluatedProperties" in schema and all(
        "additionalProperties" not in a for a in evaluating
    ):
        closed = {"additionalProperties": schema["unevaluatedProperties"]}
        for keyword in ("properties", "patternProperties"):
            closed[keyword] = {name: True for atom in evaluating for name in atom.get(keyword, ())}
        yield closed
    items = [atoms.item_schemas(atom) for atom in evaluating]
    if "unevaluatedItems" in schema and all(rest is None for _, rest in items):
        contained = [atom["contains"] for atom in evaluating if "contains" in atom]
        yield {
            "prefixItems": [True] * max((len(first) for first, _ in items), default=0),
            "items": {"anyOf": [schema["unevaluatedItems"], *contained]},
        }
