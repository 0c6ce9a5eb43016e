"""The shapes of arrays and objects."""

import itertools
import json
from collections.abc import Container, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from tokenrail.grammar import limits
from tokenrail.grammar.core.lexemes import Lexeme
from tokenrail.grammar.core.words import Words, shared_words
from tokenrail.grammar.regex import derivatives, ecma, search, terms
from tokenrail.grammar.regex.terms import EVERYTHING, Term
from tokenrail.grammar.schema import atoms as keywords
from tokenrail.grammar.schema.atoms import Atoms, Extra
from tokenrail.grammar.schema.patterned_keys import Matched, PatternedKeys
from tokenrail.grammar.schema.scalars import (
    Listed,
    Shape,
    String,
    check_of,
    origin,
    spellings,
    string_lexeme,
)
from tokenrail.grammar.schema.validator import Schema
from tokenrail.pacing import cached_property, checkpoint

if TYPE_CHECKING:
    from tokenrail.grammar.schema.nodes import Node, Normaliser

_STRINGS = {"type": "string"}
# With more patterns than this, the classes of keys are too many to list.
_MOST_SPLITTING_PATTERNS, _MOST_KEY_CLASSES = 2, 256
# The bits that offer a unique array's strings grow with the square of their number.
_MOST_CHOICES = 20_000
_ABOUT_OTHER_KEYS = frozenset(["additionalProperties", "unevaluatedProperties", "propertyNames"])


def _joined(parts: list[bytes], brackets: bytes) -> bytes:
    size = sum(map(len, parts))
    checkpoint(min(size, limits.SHORTEST_OUTPUT_BYTES) // 1024)
    limits.require(size, "bytes of the shortest output", limits.SHORTEST_OUTPUT_BYTES)
    return brackets[:1] + b",".join(parts) + brackets[1:]


class Array(Shape):
    """The shape of arrays. With `contains`, an item is a `hit` or `rest`, and hits are counted."""

    def __init__(self, atoms: Atoms, normaliser: "Normaliser") -> None:
        self.memo: dict[Hashable, Any] = {}
        self.low, self.high = keywords.counts(atoms, "Items")
        rules = [keywords.item_schemas(atom) for atom in atoms]
        checkpoint(len(rules) * max((len(first) for first, _ in rules), default=0) // 8)
        self.first = [
            normaliser.node([first[index] if index < len(first) else rest for first, rest in rules])
            for index in range(max((len(first) for first, _ in rules), default=0))
        ]
        others = [rest for _, rest in rules]
        self.rest = normaliser.node(others)
        self.hit: Node | None = None
        self.least_hits, self.most_hits = 0, None
        for atom in atoms:
            if "contains" not in atom:
                continue
            if self.first or self.hit:
                names = ("contains", "minContains", "maxContains")
                self.checks += (check_of(normaliser.document, atom, *names),)
                continue
            self.hit = normaliser.node([*others, atom["contains"]])
            self.least_hits, self.most_hits = keywords.counts(
                [{"minContains": 1} | atom], "Contains"
            )
            if self.most_hits is not None:
                self.rest = normaliser.node([*others, normaliser.negated(atom["contains"])])
        self._unique = [atom for atom in atoms if atom.get("uniqueItems")]
        self._document = normaliser.document

    @property
    def is_unique(self) -> bool:
        return bool(self._unique) and (self.high is None or self.high > 1)

    @property
    def has_rival_items(self) -> bool:
        """Whether an item may take the only value that a later one of another schema could have."""
        return self.is_unique and bool(self.first or self.hit)

    @cached_property
    def choices(self) -> list[str] | None:
        """The only items of a unique array, if they are listed strings. Masks then skip repeats."""
        shapes = self.rest.shapes
        if not self.is_unique or self.first or self.hit or len(shapes) != 1:
            return None
        shape = shapes[0]
        is_plain = isinstance(shape, Listed) and shape.is_quoted and not shape.checks
        is_few = isinstance(shape, Listed) and len(shape.values) <= _MOST_CHOICES
        return shape.values if isinstance(shape, Listed) and is_plain and is_few else None

    @cached_property
    def words(self) -> tuple[Words, dict[int, int]]:
        return _words(self.choices or [])

    @property
    def unique_place(self) -> str:
        return check_of(self._document, self._unique[0], "uniqueItems").place

    def options(self, count: int, hits: int) -> Iterator[tuple["Node", int]]:
        """What the item after `count` others may be, and the hits after it."""
        room = None if self.high is None else self.high - count
        if room == 0:
            return
        if count < len(self.first):
            candidates = [(self.first[count], hits)]
        else:
            has_slack = room is None or room > self.least_hits - hits
            candidates = [(self.rest, hits)] if has_slack else []
            most = self.least_hits if self.most_hits is None else self.most_hits
            candidates += [(self.hit, hits + 1)] if self.hit and hits < most else []
        yield from (candidate for candidate in candidates if candidate[0].example() is not None)

    def item_nodes(self, index: int) -> list["Node"]:
        """The nodes that the item at `index` may have."""
        return self.first[index : index + 1] or [self.rest, *filter(None, [self.hit])]

    def may_close(self, count: int, hits: int) -> bool:
        return count >= self.low and hits >= self.least_hits

    def missing(self, count: int, hits: int, seen: Container[Hashable]) -> list[bytes] | None:
        """The fewest items that let the array close, or None if none do."""
        limits.require(
            max(self.low, self.least_hits),
            "bytes of the shortest output",
            limits.SHORTEST_OUTPUT_BYTES,
        )
        nodes: list[Node] = []
        while not self.may_close(count + len(nodes), hits):
            checkpoint()
            options = list(self.options(count + len(nodes), hits))
            if not options or (hits < self.least_hits and options[-1][1] == hits):
                return None
            node, hits = options[-1 if hits < self.least_hits else 0]
            nodes.append(node)
            if count + len(nodes) > len(self.first) and not self.hit:
                nodes += [node] * (self.low - count - len(nodes))
        checkpoint(len(nodes) // 64)
        if self.is_unique:
            return self._distinct_items(nodes, seen)
        examples = {node: node.example() or b"" for node in set(nodes)}
        return [examples[node] for node in nodes]

    def _distinct_items(self, nodes: list["Node"], seen: Container[Hashable]) -> list[bytes] | None:
        unseen = {node: node.distinct.besides(seen) for node in nodes}
        # A node with few values chooses first, or another might take its only one.
        checkpoint(len(unseen) ** 2 // 32)
        scarcity = {
            node: sum(map(bool, map(node.distinct.get, range(len(unseen))))) for node in unseen
        }
        items, taken, size = [b""] * len(nodes), set(), 0
        for place, node in sorted(enumerate(nodes), key=lambda pair: scarcity[pair[1]]):
            if value := next((each for each in unseen[node] if each.identity not in taken), None):
                items[place] = value.text
                taken.add(value.identity)
            elif node.distinct.is_exhaustive:
                return None
            else:
                items[place], node.normaliser.has_loose_examples = node.example() or b"", True
            size += len(items[place])
            limits.require(size, "bytes of the shortest output", limits.SHORTEST_OUTPUT_BYTES)
        return items

    def example(self) -> bytes | None:
        is_crossed = self.most_hits is not None and self.most_hits < self.least_hits
        if is_crossed or (self.high is not None and self.high < max(self.low, self.least_hits)):
            return None
        items = self.missing(0, 0, ())
        return None if items is None else _joined(items, b"[]")

    def children(self) -> list["Node"]:
        return [*self.first, self.rest, *filter(None, [self.hit])][: self.high]


def _words(texts: list[str]) -> tuple[Words, dict[int, int]]:
    """`texts` labelled by their indices, and the bits that offer each."""
    words = Words((word, index) for index, text in enumerate(texts) for word in spellings(text))
    return words, words.bits_by_label()


def _ways_to_match(count: int) -> list[Matched]:
    """The sets of patterns that a key may match: all sets of a few, or else none or one."""
    if count <= _MOST_SPLITTING_PATTERNS:
        return list(itertools.product((True, False), repeat=count))
    checkpoint(count * count // 128)
    return [tuple(at == only for at in range(count)) for only in range(-1, count)]


class Object(Shape):
    """The shape of objects.

    A key waits for the required keys before it in its `properties`, and an undeclared key for all
    of them.
    """

    def __init__(self, atoms: Atoms, normaliser: "Normaliser") -> None:
        self._normaliser = normaliser
        self.memo: dict[Hashable, Any] = {}
        self.low, self.high = keywords.counts(atoms, "Properties")
        self._rules = list(self._read_rules(atoms))
        self._key_lexemes: dict[Term, Lexeme] = {}
        self._name_term, listed = self._read_property_names(atoms)
        required = dict.fromkeys(name for atom in atoms for name in atom.get("required", ()))
        self.indices: dict[str, int] = {}
        # Where the `properties` that first declares each key ends.
        self._list_ends: list[int] = []
        for atom in atoms:
            if Extra.ANY_ORDER not in atom and normaliser.key_order != "any":
                self._add(atom.get("properties", ()))
                self._list_ends += [len(self.indices)] * (len(self.indices) - len(self._list_ends))
        self._add(itertools.chain(required, *[rule[0] for rule in self._rules], listed or ()))
        limits.require(len(self.indices), "properties of one object", limits.PROPERTIES)
        checkpoint(len(self.indices) // 8)
        self.names = list(self.indices)
        self.required = sorted(self.indices[name] for name in required)
        self._is_open = listed is None
        # Whether a key that is passed over is gone. `minProperties` might need it later.
        self.is_ordered = normaliser.key_order == "strict" and self.low <= len(required)
        self._nodes: dict[int, Node] = {}
        self._lists_its_keys = normaliser.is_closed and self._says_nothing_of_other_keys(atoms)

    def _says_nothing_of_other_keys(self, atoms: Atoms) -> bool:
        # A negated keyword about other keys is a check.
        negated = [atom[Extra.CHECK].keyword for atom in atoms if Extra.CHECK in atom]
        if self.checks or not _ABOUT_OTHER_KEYS.isdisjoint(itertools.chain(negated, *atoms)):
            return False
        listing = [
            atom
            for atom in atoms
            if any(each is not False for each in atom.get("properties", {}).values())
        ]
        return bool(listing) and (
            len(atoms) == 1 or any(self._normaliser.document.has(origin(atom)) for atom in listing)
        )

    def _is_closed(self) -> bool:
        """Whether only the listed keys and those of `patternProperties` are written."""
        if not self._lists_its_keys or self.low <= len(self.required):
            return self._lists_its_keys
        has_patterns = any(patterns for _, patterns, _ in self._rules)
        usable = sum(self.node(index).example() is not None for index in range(len(self.names)))
        return has_patterns or usable >= self.low

    def _add(self, names: Iterator[str] | dict) -> None:
        for name in names:
            self.indices.setdefault(name, len(self.indices))

    def _read_rules(self, atoms: Atoms) -> Iterator[tuple[dict, list[tuple[Term, Schema]], Schema]]:
        for atom in atoms:
            declared, others = atom.get("properties", {}), atom.get("additionalProperties")
            patterns = [
                (ecma.parse(p), sub) for p, sub in atom.get("patternProperties", {}).items()
            ]
            enforced = [(term, sub) for term, sub in patterns if term is not None]
            if len(enforced) < len(patterns):
                self._check_members(atom)
                others = None
            if declared or enforced or others is not None:
                yield declared, enforced, others

    def _check_members(self, atom: dict) -> None:
        members = {name: dict(atom.get(name, {})) for name in ("properties", "patternProperties")}
        names = ("patternProperties", "properties", "additionalProperties")
        copy = {**atom, **members, Extra.UNDER_NOT: atom}
        self.checks += (check_of(self._normaliser.document, copy, *names),)

    def _read_property_names(self, atoms: Atoms) -> tuple[Term, list[str] | None]:
        """What every key matches, and the keys themselves if they are listed."""
        naming = [atom for atom in atoms if "propertyNames" in atom]
        if not naming:
            return self._normaliser.any_text, None
        shapes = self._normaliser.node([_STRINGS, *[a["propertyNames"] for a in naming]]).shapes
        sources = {shape.source for shape in shapes if isinstance(shape, String)}
        if all(isinstance(shape, String) for shape in shapes) and len(sources) == 1:
            self.source = sources.pop()
        if any(sources) or any(shape.checks for shape in shapes):
            document = self._normaliser.document
            self.checks += tuple(check_of(document, atom, "propertyNames") for atom in naming)
        listed = [name for shape in shapes if isinstance(shape, Listed) for name in shape.values]
        free = [shape.whole_term for shape in shapes if isinstance(shape, String)]
        return terms.either(*free, *map(terms.literal, listed)), None if free else listed

    def node(self, index: int) -> "Node":
        if index not in self._nodes:
            name = self.names[index]
            checkpoint((len(self._rules) + len(self._patterns)) // 8)
            is_named = self._name_term is EVERYTHING or derivatives.matches(self._name_term, name)
            is_named = is_named and (self.source is None or self.source.has(name))
            schemas: list[Schema] = [is_named and (name.isascii() or bool(spellings(name)))]
            for declared, patterns, others in self._rules:
                applying = [declared[name]] if name in declared else []
                applying += [schema for term, schema in patterns if derivatives.matches(term, name)]
                schemas += applying or [others]
            self._nodes[index] = self._normaliser.node(schemas)
        return self._nodes[index]

    @cached_property
    def _patterns(self) -> list[Term]:
        return [term for _, patterns, _ in self._rules for term, _ in patterns]

    def node_matching(self, matched: Matched) -> "Node":
        """The node for the value of an undeclared key that matches just the `matched` patterns."""
        checkpoint((len(self._rules) + len(matched)) // 16)
        flags, schemas = iter(matched), []
        for _, patterns, others in self._rules:
            schemas += [schema for _, schema in patterns if next(flags)] or [others]
        is_barred = all(schema is None for schema in schemas) and self._is_closed()
        return self._normaliser.node([False] if is_barred else schemas)

    @cached_property
    def _classes(self) -> list[tuple[Term, "Node"]]:
        """Undeclared keys, split by the patterns that they match, and what each part's values are.

        Of many patterns in one schema, only the keys that match at most one are listed.
        """
        patterns, classes = self._patterns, []
        of_rules = [_ways_to_match(len(of_rule)) for _, of_rule, _ in self._rules]
        every = (sum(ways, ()) for ways in itertools.product(*of_rules))
        every = (matched for matched, _ in zip(every, range(_MOST_KEY_CLASSES), strict=False))
        for matched in every if self._is_open else ():
            if False not in (node := self.node_matching(matched)).schemas:
                matching = list(itertools.compress(patterns, matched))
                others = terms.either(
                    *[p for p, is_own in zip(patterns, matched, strict=True) if not is_own]
                )
                classes.append((terms.both(self._name_term, *matching, terms.negate(others)), node))
        return [(term, node) for term, node in classes if search.is_live(term)]

    @cached_property
    def patterned_keys(self) -> PatternedKeys | None:
        """What reads the undeclared keys in place of `undeclared`, if the patterns are many."""
        if len(self._patterns) <= _MOST_SPLITTING_PATTERNS or self.source or not self._is_open:
            return None
        examples = [next(search.matches(term), "") for term, _ in self.undeclared()]
        return PatternedKeys(
            self._name_term,
            self._patterns,
            examples,
            lambda matched: bool(self.node_matching(matched).example()),
        )

    def undeclared(self) -> list[tuple[Term, "Node"]]:
        return [
            (term, node)
            for term, node in self._classes
            if node.example() is not None and (not self.source or self.key_lexeme(term).first)
        ]

    def key_lexeme(self, term: Term) -> Lexeme:
        """The lexeme for the class of undeclared keys that match `term`."""
        if term not in self._key_lexemes:
            self._key_lexemes.setdefault(term, string_lexeme(term, self.source))
        return self._key_lexemes[term]

    def keys_matching(self, term: Term) -> Iterator[str]:
        if self.source is None:
            return search.matches(term)
        quotes = itertools.islice(self.source.quotes(), limits.SEARCH_STATES)
        return (quote for quote in dict.fromkeys(quotes) if derivatives.matches(term, quote))

    def member_nodes(self, name: str) -> list["Node"]:
        """The nodes that the value of the key `name` may have. Empty if that key is not allowed."""
        if name in self.indices:
            return [self.node(self.indices[name])]
        if not (self._is_open and derivatives.matches(self._name_term, name)):
            return []
        checkpoint(len(self._patterns) // 4)
        node = self.node_matching(tuple(derivatives.matches(p, name) for p in self._patterns))
        return [] if False in node.schemas else [node]

    @cached_property
    def words(self) -> tuple[Words, dict[int, int]]:
        usable = [self.node(index).example() is not None for index in range(len(self.names))]
        spelled = tuple(
            (word, index)
            for index, name in enumerate(self.names)
            if usable[index]
            for word in spellings(name)
        )
        words = (
            Words(spelled, is_shared=True) if self._normaliser.is_shared else shared_words(spelled)
        )
        return words, words.bits_by_label()

    @cached_property
    def bits_before(self) -> list[int]:
        """For each key, and for the end, the bits of the keys before it."""
        bits = (self.words[1].get(index, 0) for index in range(len(self.names)))
        return list(itertools.accumulate(bits, initial=0))

    @cached_property
    def waiting_for(self) -> dict[int, int]:
        """For each required key that is declared, the bits of the keys that must come after it."""
        bits, later, waiting = self.words[1], 0, {}
        required = set(self.required)
        for index in reversed(range(len(self._list_ends))):
            later = 0 if self._list_ends[index] == index + 1 else later
            if index in required:
                waiting[index] = later
            later |= bits.get(index, 0)
        return waiting

    def missing(self, owed: list[int], count: int, seen: Container[str]) -> list[bytes] | None:
        """The fewest members that let the object close, or None if none do."""
        checkpoint(len(owed) // 4)
        members = [(self.names[index], self.node(index).example()) for index in owed]
        if count + len(members) < self.low:
            limits.require(self.low, "properties of one object", limits.PROPERTIES)
            spare = self._spare_members(seen)
            members += itertools.islice(spare, self.low - count - len(members))
        if count + len(members) < self.low or any(value is None for _, value in members):
            return None
        size = sum(len(value or b"") for _, value in members)
        limits.require(size, "bytes of the shortest output", limits.SHORTEST_OUTPUT_BYTES)
        return [json.dumps(k, ensure_ascii=False).encode() + b":" + (v or b"") for k, v in members]

    def _spare_members(self, seen: Container[str]) -> Iterator[tuple[str, bytes | None]]:
        checkpoint(len(self.names) // 8)
        required = set(self.required)
        optional = [
            (name, example)
            for index, name in enumerate(self.names)
            if index not in required and name not in seen
            if (example := self.node(index).example()) is not None
        ]
        yield from sorted(optional, key=lambda member: len(member[0]) + len(member[1]))
        for term, node in self.undeclared():
            for name in self.keys_matching(term):
                if name not in seen and name not in self.indices:
                    yield name, node.example()

    def example(self) -> bytes | None:
        if self.high is not None and self.high < max(self.low, len(self.required)):
            return None
        members = self.missing(self.required, 0, ())
        return None if members is None else _joined(members, b"{}")

    def children(self) -> list["Node"]:
        return [*map(self.node, range(len(self.names))), *(node for _, node in self._classes)]
