"""Make the rules for a schema's values in tags, in Python's notation or in a bare one.

The rules know types, keys, counts, ranges and patterns. A judge checks the rest where a value ends.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenrail.chat.notations import Notation
from tokenrail.chat.tags import ITEM, Gap, Tags
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression, options, sequence
from tokenrail.grammar.core.judged import Judged
from tokenrail.grammar.core.machine import Continuation, Step, Symbol
from tokenrail.grammar.regex import python, terms
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Term, literal
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.layout import Layout
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape, String
from tokenrail.grammar.structural.arguments import items_of, live, members_of, texts_of
from tokenrail.grammar.structural.reading import value_of
from tokenrail.pacing import cached_property

# Makes the rule for a fixed text.
Spell = Callable[[str], Expression]

_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_ESCAPE = python.parse(r"""\\[\\'"nrt]""")
_UNESCAPED = {quote: python.parse(rf"[^{quote}\\\x00-\x1f]") for quote in "'\""}


def is_loose(node: Node) -> bool:
    """Whether the keywords of `node` itself ask for more than the rules enforce."""
    return any(
        shape.checks
        or (isinstance(shape, Array) and (shape.is_unique or shape.hit))
        or (isinstance(shape, Object) and shape.low > len(shape.required))
        for shape in node.live_shapes
    )


def _judged(written: Expression, node: Node, read: Callable[[str], Any]) -> Expression:
    """Add the check that `node` needs where its value ends, so the model can still put it right."""

    def passes(text: str) -> bool:
        try:
            return node.admits(read(text))
        except ValueError:
            return False

    if written is NOTHING or not is_loose(node):
        return written
    return Judged(rules.build(written), passes)


class Styled(Symbol):
    """The values of a node. As a schema may be recursive, its rule is built on demand."""

    def __init__(self, node: Node, maker: "_Rules") -> None:
        self._node, self._maker = node, maker

    @cached_property
    def rule(self) -> Symbol:
        return rules.build(self._maker.body(self._node))

    def start(self, then: Continuation) -> Iterable[Step]:
        return [(self.rule, then)]

    def shortest(self) -> bytes:
        return self._maker.write(json.loads(self._node.example() or b"")).encode()


class _Rules:
    """Makes the rules for the values of one schema, each once. `write` gives a value's text."""

    def __init__(self, write: Callable[[Any], str], spell: Spell) -> None:
        self.write, self._spell = write, spell
        self._symbols: dict[Node, Styled] = {}

    def symbol(self, node: Node) -> Expression:
        if node.example() is None:
            return NOTHING
        return self._symbols.get(node) or self._symbols.setdefault(node, Styled(node, self))

    def body(self, node: Node) -> Expression:
        raise NotImplementedError


class TagRules(_Rules):
    """The rules for arguments in tags. `layout` is that of their JSON, and of their gaps."""

    def __init__(self, tags: Tags, layout: Layout, spell: Spell = literal) -> None:
        super().__init__(tags.write, spell)
        self._tags, self._layout = tags, layout
        self._notated = NotationRules(tags.notation, EMPTY, spell)

    def body(self, node: Node) -> Expression:
        """The members or the items of the containers that `node` allows."""
        containers, separator = [], literal(self._tags.separator)
        for shape in node.live_shapes:
            if isinstance(shape, Object):
                between = terms.pair(self._gap("members"), separator)
                containers.append(self._padded("members", members_of(shape, between, self._member)))
            elif isinstance(shape, Array) and self._tags.nests("array"):
                between = terms.pair(self._gap("items"), separator)
                containers.append(self._padded("items", items_of(shape, between, self._item)))
        return options(NOTHING, *containers)

    def _gap(self, place: Gap) -> Term:
        return self._layout.before_separator if place in self._tags.gaps else EMPTY

    def _padded(self, place: Gap, inner: Expression) -> Expression:
        return sequence(self._gap(place), inner, self._gap(place))

    def _member(self, key: Term, node: Node, name: str | None) -> Expression:
        tags = self._tags
        if name is not None:
            key = literal(tags.escaped(name))
        elif "{key}" in tags.after_value:
            # No grammar can write a free key twice.
            return NOTHING
        head = sequence(self._spell(tags.before_key), key, self._spell(tags.after_key))
        return sequence(head, self._gap("key"), self._value(node, name or ""))

    def _item(self, node: Node) -> Expression:
        return sequence(self._spell(self._tags.before_item), self._value(node, ITEM))

    def _value(self, node: Node, key: str) -> Expression:
        """A value of `node`, with the texts before and after it."""
        tags = self._tags
        forms = [
            sequence(self._spell(opening), value, self._spell(closer.replace("{key}", key)))
            for opening, value, closer in self._forms(node)
        ]

        def read(text: str) -> Any:
            return value_of(tags.read_value(text + tags.end, 0, key)[0], [node])

        return _judged(options(*forms), node, read)

    def _forms(self, node: Node) -> Iterator[tuple[str, Expression, str]]:
        tags = self._tags
        for opening, closer in tags.strings:
            stops = [tags.stop] if tags.stop else tags.string_stops(closer)
            string = live(terms.both(texts_of(node), terms.without(*stops)))
            is_any = any(isinstance(each, String) and each.is_plain for each in node.live_shapes)
            yield opening, string if is_any else self._padded("value", string), closer
        others = node.without_strings() if tags.has_bare_strings else node
        for json_type, opening in tags.others:
            typed = others.of_type(json_type) if json_type else others
            value = self.symbol(typed) if tags.nests(json_type) else self._in_notation(typed)
            yield opening, value, tags.after_other

    def _in_notation(self, node: Node) -> Expression:
        notation = self._tags.notation
        if node.example() is None:
            return NOTHING
        as_json = NOTHING if notation.quote else frames.value(node, self._layout)
        notated = self._notated.symbol(node) if notation.quote or notation.has_python else NOTHING
        return self._padded("value", options(as_json, notated))


class NotationRules(_Rules):
    """The rules for values as Python writes them, or in the bare notation.

    `gap` may stand on either side of a comma or a colon, and inside brackets.
    """

    def __init__(self, notation: Notation, gap: Term, spell: Spell) -> None:
        super().__init__(notation.write if notation.quote else repr, spell)
        self._notation, self._gap = notation, gap
        self._comma, self._colon = (terms.cat(gap, literal(s), gap) for s in notation.separators)

    def body(self, node: Node) -> Expression:
        written = options(self._string(texts_of(node)), *map(self._shape, node.live_shapes))
        return _judged(written, node, lambda text: self._notation.read(text, 0)[0])

    def _string(self, text: Term) -> Expression:
        if mark := self._notation.quote:
            inner = live(terms.both(text, terms.without(mark)))
            return sequence(self._spell(mark), inner, self._spell(mark))
        spellings = []
        for quote, plain in _UNESCAPED.items():
            if text is EVERYTHING:
                inner = terms.repeat(terms.either(plain, _ESCAPE))
            else:
                # A pattern would have to see through an escape.
                inner = live(terms.both(text, terms.repeat(plain)))
            spellings.append(terms.cat(literal(quote), inner, literal(quote)))
        return terms.either(*spellings)

    def _shape(self, shape: Shape) -> Expression:
        if isinstance(shape, Bare):
            return self._bare(shape.term)
        if isinstance(shape, Listed) and not shape.is_quoted:
            return terms.either(*[literal(word.decode()) for word in shape.written])
        if isinstance(shape, Array):
            return self._between("[", items_of(shape, self._comma, self.symbol), "]")
        if isinstance(shape, Object):
            return self._between("{", members_of(shape, self._comma, self._member), "}")
        return NOTHING

    def _between(self, opener: str, inner: Expression, closer: str) -> Expression:
        return sequence(literal(opener), self._gap, inner, self._gap, literal(closer))

    def _bare(self, term: Term) -> Term:
        if not self._notation.has_python:
            return term
        constants = [
            literal(in_python)
            for in_json, in_python in _PYTHON_CONSTANTS.items()
            if live(terms.both(term, literal(in_json))) is not NOTHING
        ]
        return terms.either(term if self._notation.quote or not constants else NOTHING, *constants)

    def _member(self, key: Term, node: Node, _: str | None) -> Expression:
        written = key if self._notation.quote else self._string(key)
        return sequence(written, self._colon, self.symbol(node))
