"""Nodes: everything that one value must satisfy, as a list of shapes.

A schema is compiled only as far as outputs go, and all outputs share the result. These hold:

- A value satisfies a node exactly when it has one of the node's shapes and passes that shape's
  checks. Equal lists of schemas give the same node, which is what ends a recursive schema.
- `Node.example()` is None exactly when no value satisfies the node, or it is past a limit. The
  parser enters only nodes and shapes that have an example, so it never begins a value that it
  cannot end, run-time checks apart.
- A node that needs its own example while that is being sought gets None, since the shortest value
  cannot contain itself. The nodes that failed meanwhile are `doubtful`: if it then finds an
  example another way, they are sought again. So nothing that runs during a search may keep an
  answer that rests on a None, and only the parser asks for `live_shapes`.
- Whatever fills a cache holds `Normaliser.lock`. A cache that is filled never changes, so reading
  one needs no lock. A cancelled search leaves its nodes unknown.
"""

import contextlib
import itertools
import json
import logging
import threading
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tokenrail.grammar import limits
from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.regex import terms
from tokenrail.grammar.schema import atoms as keywords
from tokenrail.grammar.schema import pydantic_types, scalars
from tokenrail.grammar.schema.atoms import ALL_TYPES, ARRAY, NUMBER, OBJECT, STRING, Atoms, Extra
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.distinct import DistinctValues
from tokenrail.grammar.schema.document import Document, Test
from tokenrail.grammar.schema.logic import Logic
from tokenrail.grammar.schema.pydantic_types import StringRule
from tokenrail.grammar.schema.scalars import Listed, NumberRules, Shape, String
from tokenrail.grammar.schema.validator import Schema
from tokenrail.pacing import Cancelled, OutOfWork, cached_property, checkpoint, current_meter

logger = logging.getLogger("tokenrail")
_UNKNOWN, _SEEKING = b"?", b"..."
_NEVER_WRITTEN = "Some values at %s of the schema are never written. %s"
_MOST_SURVEYED_NODES = 50_000
_TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")
_OF_TYPE = {name: {"type": name} for name in _TYPE_NAMES}
_NOT_STRINGS = {"type": ["null", "boolean", "number", "array", "object"]}


class Normaliser:
    """Makes and keeps the nodes of one schema.

    With `is_closed`, an object that lists its keys gets no others, unless it says so. `key_order`
    and `excludes` are those of `JsonSchema`. A quote is any string here: see `SourceNormaliser`.
    """

    source: Source | None = None

    def __init__(
        self,
        document: Document,
        is_closed: bool,
        key_order: str,
        excludes: tuple[str, ...],
        is_shared: bool,
    ) -> None:
        self.document, self.is_closed, self.key_order = document, is_closed, key_order
        # Whether its nodes hold nothing of any one text, so that shared caches may keep them.
        self.is_shared = is_shared
        self.any_text = terms.without(*excludes)
        self.logic = Logic(document)
        self.lock = threading.RLock()
        self._negated: dict[int, Schema] = {}
        self._make_root()

    def _make_root(self) -> None:
        # Why some part of the schema, being too large, is never written.
        self.passed_limit: str | None = None
        # The nodes that had no example while that of one of their ancestors was being sought.
        self.doubtful: list[Node] = []
        # Whether some example may be invalid. Until then, a text made of examples needs no proof.
        self.has_loose_examples = False
        self._given_up: dict[Node, str] = {}
        self._has_started = False
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._work = self._began = 0
        self._depth = 0
        self.root = self.node([self.document.root])

    def node(self, schemas: Iterable[Schema | None]) -> "Node":
        """The node for a value that satisfies all of `schemas`."""
        parts = {
            id(schema): schema
            for schema in schemas
            if schema is False or (schema and schema is not True)
        }
        return self._nodes.get(tuple(parts)) or self._new_node(parts)

    def _new_node(self, parts: dict[int, Schema]) -> "Node":
        return self._nodes.setdefault(tuple(parts), Node(self, list(parts.values())))

    def needs_proof(self) -> bool:
        """Whether a text that is made of examples might be invalid."""
        return self.has_loose_examples or self.logic.needs_final_judge

    @contextlib.contextmanager
    def metered(self) -> Iterator[None]:
        """Count the work inside against the limit on compiling. The lock must be held."""
        checkpoint()
        meter = current_meter()
        if not self._depth:
            self._began = meter.work
        left = limits.COMPILE_WORK - (self._work + meter.work - self._began)
        if left < 0:
            raise limits.too_much_work("to compile", limits.COMPILE_WORK)
        # It may happen during a mask, but is no part of that one's work.
        began, outer = meter.work, meter.most_work
        meter.most_work = began + left
        self._depth += 1
        try:
            yield
        except OutOfWork:
            raise limits.too_much_work("to compile", limits.COMPILE_WORK) from None
        finally:
            self._depth -= 1
            meter.most_work = outer if self._depth else outer + meter.work - began
            if not self._depth:
                self._work += meter.work - self._began

    def give_up(self, node: "Node", reason: str) -> None:
        """Record that some or all of the node's values are past a limit, so never written."""
        is_new = reason != self.passed_limit and reason not in self._given_up.values()
        self.passed_limit = self._given_up[node] = reason
        if self._has_started and is_new:
            logger.warning(_NEVER_WRITTEN, self._place_of(node), reason)

    def start(self) -> None:
        """Mark the schema as accepted. From now on, a part that is given up only logs a warning."""
        self._has_started = True
        for node, reason in list(self._given_up.items())[:1]:
            logger.warning(_NEVER_WRITTEN, self._place_of(node), reason)

    def _place_of(self, node: "Node") -> str:
        return max(map(self.document.pointer, node.schemas), key=len, default="#")

    def never_written(self) -> dict[str, str]:
        """The parts of the schema that are never written, by place, each with the reason.

        A part that is simply `false` is not listed.
        """
        return limits.within_work("to survey a schema", limits.COMPILE_WORK, self._never_written)

    def _never_written(self) -> dict[str, str]:
        found = {}
        for node in itertools.islice(self.root.reachable(), _MOST_SURVEYED_NODES):
            if node.example() is None and False not in node.schemas:
                found[self._place_of(node)] = "No value can satisfy it."
        found |= {self._place_of(node): reason for node, reason in self._given_up.items()}
        return found

    def has_valid_example(self) -> bool:
        example = self.root.example()
        if example is None or not self.has_loose_examples:
            return example is not None
        return self.document.problem(json.loads(example), self.source) is None

    def string_rule(self, atom: dict, facts: dict[str, Any]) -> StringRule:
        if facts["type"] not in ("numeral", "json"):
            return pydantic_types.string_rule(facts)
        # It reads values with the parser's own symbols, which are built on this module.
        from tokenrail.grammar.schema.embedded import texts_of

        return StringRule(texts_of(self.node([facts.get("number") or atom["contentSchema"]])))

    def negated(self, schema: Schema) -> Schema:
        return self._negated.setdefault(id(schema), {"not": schema})

    def contradiction(self) -> str:
        """The innermost part that must be written and cannot be."""
        path = [self.root]
        while True:
            objects = [shape for shape in path[-1].shapes if isinstance(shape, Object)]
            needed = [shape.node(index) for shape in objects for index in shape.required]
            failed = [node for node in needed if node not in path and node.example() is None]
            if not failed:
                return max(map(self._place_of, path), key=len)
            path.append(failed[0])

    def run_time_checks(self) -> list[str]:
        """The places that masks alone do not enforce. "#" stands for all that is past a limit."""
        places: dict[str, None] = {}
        try:
            limits.within_work("to survey a schema", limits.COMPILE_WORK, self._find_checks, places)
        except LimitError:
            places["#"] = None
        return list(places)

    def _find_checks(self, places: dict[str, None]) -> None:
        for count, node in enumerate(self.root.reachable()):
            limits.require(count, "parts of a schema to survey", _MOST_SURVEYED_NODES)
            for shape in node.live_shapes:
                places |= {check.place: None for check in shape.checks}
                if isinstance(shape, Array) and shape.is_unique and shape.choices is None:
                    places[shape.unique_place] = None

    def shapes_of(self, atoms: Atoms) -> list[Shape]:
        checkpoint(2 + len(atoms) // 2)
        types = ALL_TYPES
        for atom in atoms:
            types &= keywords.types_of(atom)
        listed = keywords.listed_values(atoms)
        excluded = {keywords.identity(v) for atom in atoms for v in atom.get(Extra.EXCLUDED, ())}

        def is_allowed(value: Any) -> bool:
            key = keywords.identity(value)
            return key not in excluded and (listed is None or key in listed)

        shapes = list(scalars.constants(types, is_allowed))
        if listed is None:
            shapes += self._free_shapes(atoms, types)
        else:
            values = [
                v
                for key, v in listed.items()
                if key not in excluded and keywords.type_of(v) & types
            ]
            shapes += self._listed_shapes(atoms, types, values)
        if checks := tuple(atom[Extra.CHECK] for atom in atoms if Extra.CHECK in atom):
            for shape in shapes:
                shape.checks += checks
        return shapes

    def _free_shapes(self, atoms: Atoms, types: int) -> Iterator[Shape]:
        if types & NUMBER:
            yield from NumberRules(atoms, types, self.document).shapes()
        if types & STRING:
            yield String(atoms, self)
        if types & ARRAY:
            yield Array(atoms, self)
        if types & OBJECT:
            yield Object(atoms, self)

    def _listed_shapes(self, atoms: Atoms, types: int, values: list[Any]) -> Iterator[Shape]:
        if texts := [value for value in values if isinstance(value, str)]:
            free = String(tuple(a for a in atoms if Extra.EXCLUDED not in a), self)
            checkpoint(len(texts) // 4)
            admitted = filter(free.admits, texts)
            written = {text: scalars.spellings(text, not free.source) for text in admitted}
            if free.checks:
                passing = [
                    t
                    for t in written
                    if all(c.passes(json.dumps(t).encode(), self.source) for c in free.checks)
                ]
                written = {text: written[text] for text in passing}
            words = [word for each in written.values() for word in sorted(each)]
            listed = Listed([text for text, each in written.items() if each], words, True)
            listed.source, listed.is_quote = free.source, free.is_quote
            listed.is_shared = self.is_shared
            yield listed
        if amounts := [value for value in values if type(value) in (int, float)]:
            rules = NumberRules(atoms, types, self.document)
            yield rules.listed(list(filter(rules.admits, amounts)))
        for value in values:
            if isinstance(value, list | dict):
                checkpoint(2 + len(value) + len(atoms) // 2)
            if isinstance(value, list):
                items = [{"const": item} for item in value]
                yield Array(
                    ({"prefixItems": items, "items": False, "minItems": len(items)}, *atoms), self
                )
            elif isinstance(value, dict):
                members = {key: {"const": member} for key, member in value.items()}
                closed = {"properties": members, "additionalProperties": False}
                yield Object(
                    (closed | {"required": list(value), Extra.ANY_ORDER: True}, *atoms), self
                )


class SourceNormaliser(Normaliser):
    """The nodes of a schema whose quotes come from `source`.

    It makes only those from which a quote can be reached. All else is that of `base`.
    """

    def __init__(self, base: Normaliser, source: Source) -> None:
        self._base, self.source, self.is_shared = base, source, False
        self.document, self.logic, self.lock = base.document, base.logic, base.lock
        self.is_closed, self.key_order = base.is_closed, base.key_order
        self.any_text, self._negated = base.any_text, base._negated
        self._make_root()

    def _new_node(self, parts: dict[int, Schema]) -> "Node":
        if all(map(self.document.is_free_of_quotes, parts.values())):
            return self._base.node(parts.values())
        return super()._new_node(parts)

    def needs_proof(self) -> bool:
        return self.has_loose_examples or self._base.needs_proof()

    def never_written(self) -> dict[str, str]:
        return super().never_written() | self._base.never_written()


class Node:
    """All that one JSON value must satisfy."""

    def __init__(self, normaliser: Normaliser, schemas: list[Schema]) -> None:
        self.normaliser, self.schemas = normaliser, schemas
        self._example: bytes | None = _UNKNOWN
        self._shape_examples: dict[Shape, bytes] = {}
        self._was_needed_by_itself = False
        self._shapes: list[Shape] | None = None
        self._live_shapes: list[Shape] | None = None
        # The parser's symbols for this node.
        self.symbols: dict[Hashable, Any] = {}
        self.memo: dict[Hashable, Any] = {}

    @property
    def shapes(self) -> list[Shape]:
        if self._shapes is None:
            with self.normaliser.lock:
                self._shapes = self._shapes or self._find_shapes()
        return self._shapes

    def without_strings(self) -> "Node":
        return self.normaliser.node([*self.schemas, _NOT_STRINGS])

    def of_type(self, name: str) -> "Node":
        return self.normaliser.node([*self.schemas, _OF_TYPE[name]])

    def admits(self, value: Any, source: Source | None = None) -> bool:
        """Whether the validator takes `value`, with its quotes from `source` if there is one."""
        checkpoint()
        return all(test(value, source) for test in self._tests)

    @cached_property
    def _tests(self) -> list[Test]:
        return list(map(self.normaliser.document.test_for, self.schemas))

    def reachable(self) -> Iterator["Node"]:
        """Yield this node and those of its parts. Each is compiled as it is reached."""
        nodes, seen = [self], {self}
        for node in nodes:
            checkpoint()
            yield node
            for shape in node.live_shapes:
                if isinstance(shape, Array | Object):
                    fresh = [
                        child for child in dict.fromkeys(shape.children()) if child not in seen
                    ]
                    seen.update(fresh)
                    nodes += fresh

    @cached_property
    def distinct(self) -> DistinctValues:
        return DistinctValues(self)

    def _find_shapes(self) -> list[Shape]:
        alternatives = self.normaliser.logic.all_of(self.schemas)
        return [shape for atoms in alternatives for shape in self.normaliser.shapes_of(atoms)]

    @property
    def live_shapes(self) -> list[Shape]:
        """The shapes that some value has."""
        if self._live_shapes is None:
            with self.normaliser.lock:
                shapes = self.shapes if self.example() else []
                self._live_shapes = [shape for shape in shapes if self._example_of(shape)]
        return self._live_shapes

    def example(self) -> bytes | None:
        """A short value in compact JSON, or None if the node is unsatisfiable."""
        if self._example is not _UNKNOWN and self._example is not _SEEKING and self._example:
            return self._example
        with self.normaliser.lock:
            if self._example is _SEEKING:
                self._was_needed_by_itself = True
                return None
            if self._example is _UNKNOWN:
                self._seek_example()
            return self._example

    def _seek_example(self) -> None:
        doubtful = self.normaliser.doubtful
        earlier = len(doubtful)
        self._example = _SEEKING
        example = None
        try:
            with self.normaliser.metered():
                example = self._shortest_valid_example()
        except LimitError as error:
            self.normaliser.give_up(self, str(error))
        except RecursionError:
            self.normaliser.give_up(self, "The schema's references nest past the limit on nesting.")
        except Cancelled:
            example = _UNKNOWN
            raise
        finally:
            self._example = example
            if example is None:
                doubtful.append(self)
            elif self._was_needed_by_itself:
                for node in doubtful[earlier:]:
                    node._example = _UNKNOWN
                del doubtful[earlier:]

    def _example_of(self, shape: Shape) -> bytes | None:
        example = self._shape_examples.get(shape)
        if example is None:
            try:
                with self.normaliser.metered():
                    example = shape.example()
            except LimitError as error:
                self.normaliser.give_up(self, str(error))
            if example is not None:
                self._shape_examples[shape] = example
        return example

    def _shortest_valid_example(self) -> bytes | None:
        found = [(text, shape) for shape in self.shapes if (text := self._example_of(shape))]
        found.sort(key=lambda pair: len(pair[0]))
        for text, shape in found:
            if all(check.passes(text, self.normaliser.source) for check in shape.checks):
                return text
        if not found:
            return None
        if valid := self.distinct.get(0):
            return valid.text
        # The model may still find a value that passes.
        self.normaliser.has_loose_examples = True
        return found[0][0]
