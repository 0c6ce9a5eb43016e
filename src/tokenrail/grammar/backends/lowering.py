"""Symbols to plain context-free rules, in which an object's keys have one order."""

from collections.abc import Iterable

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.backends import basic_terms
from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.cfg.rules import Item, Rule
from tokenrail.grammar.core.any_order import AnyOrder
from tokenrail.grammar.core.choices import OneOf
from tokenrail.grammar.core.judged import Judged
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.core.tokens import TokenSet
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term, cat, literal
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.layout import Layout
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape, String, spellings
from tokenrail.grammar.structural.styled import Styled
from tokenrail.pacing import checkpoint

_QUOTE = literal('"')


def _in_order(*parts: Expression) -> Expression:
    return NOTHING if NOTHING in parts else Concatenation(parts)


def _any_of(parts: Iterable[Expression]) -> Expression:
    possible = tuple(part for part in parts if part is not NOTHING)
    return Alternation(possible) if possible else NOTHING


class Lowering:
    """Rewrites a symbol as plain context-free rules.

    `definitions` has the rules, the first being the start. `is_loose` says that they allow too
    much.

    With `is_flat`, a value that may be anything is a scalar, so that the rules do not recurse.
    """

    def __init__(self, start: Symbol, is_flat: bool) -> None:
        self.definitions: dict[str, Expression] = {}
        self.is_loose = False
        # The rules whose terms a greedy lexer might split wrongly.
        self.undelimited: set[str] = set()
        self._is_flat = is_flat
        self._names: dict[Symbol, str] = {}
        self._pending: list[Symbol] = []
        self._item(start)
        for symbol in self._pending:
            self.definitions[self._names[symbol]] = self._body(symbol)

    def _define(self, body: Expression) -> str:
        limits.require(len(self.definitions), "rules for another back end", limits.EXPORT_RULES)
        name = f"r{len(self.definitions)}"
        self.definitions[name] = body
        return name

    def _item(self, item: Item) -> Expression:
        checkpoint()
        if isinstance(item, Term):
            return self._basic(item)
        if item not in self._names:
            self._names[item] = self._define(EMPTY)
            self._pending.append(item)
        return self._names[item]

    def _basic(self, term: Term) -> Term:
        exact = basic_terms.exactly(term)
        self.is_loose |= exact is None
        return exact or basic_terms.loosely(term)

    def _body(self, symbol: Symbol) -> Expression:
        if isinstance(symbol, OneOf):
            return terms.either(*map(literal, symbol.texts))
        if isinstance(symbol, Styled):
            return self._item(symbol.rule)
        if isinstance(symbol, Judged):
            return self._item(symbol.inner)
        if isinstance(symbol, TokenSet):
            raise ConstraintError("it names tokens")
        if isinstance(symbol, AnyOrder):
            self.is_loose = True
            member = _any_of(map(self._item, filter(None, [*symbol.members, symbol.other])))
            later = _in_order(self._item(symbol.separator), member)
            more = EMPTY if later is NOTHING else Repetition(self._define(later), 0, None)
            return _any_of([_in_order(member, more), EMPTY])
        if isinstance(symbol, Rule):
            self.undelimited.add(self._names[symbol])
            once = _any_of(_in_order(*map(self._item, option)) for option in symbol.options)
            if symbol.high == 1 or once is NOTHING:
                return EMPTY if once is NOTHING else once
            return Repetition(once, symbol.low, symbol.high)
        assert isinstance(symbol, frames.Value)
        shapes = symbol.node.live_shapes
        if self._is_flat and not symbol.node.schemas:
            shapes = [shape for shape in shapes if not isinstance(shape, Array | Object)]
        return _any_of(self._shape(shape, symbol.gap, symbol.layout) for shape in shapes)

    def _shape(self, shape: Shape, gap: Term, layout: Layout) -> Expression:
        checkpoint(2)
        if isinstance(shape, Bare):
            return cat(gap, self._basic(shape.term))
        if isinstance(shape, Listed):
            words = terms.either(*[literal(word.decode()) for word in shape.written])
            return cat(gap, _QUOTE if shape.is_quoted else EMPTY, words)
        if isinstance(shape, String):
            self.is_loose |= shape.source is not None
            return cat(gap, self._string(shape.whole_term))
        if isinstance(shape, Array):
            brackets, members, may_be_empty = (
                "[]",
                self._items(shape, layout),
                shape.may_close(0, 0),
            )
        else:
            assert isinstance(shape, Object)
            brackets, members = "{}", self._members(shape, layout)
            may_be_empty = not shape.required and not shape.low
        empty = cat(layout.when_empty, literal(brackets[1])) if may_be_empty else NOTHING
        filled = _in_order(members, cat(layout.before_close, literal(brackets[1])))
        return _in_order(cat(gap, literal(brackets[0])), _any_of([empty, filled]))

    def _string(self, term: Term) -> Term:
        return cat(_QUOTE, basic_terms.escaped(self._basic(term)), _QUOTE)

    def _items(self, shape: Array, layout: Layout) -> Expression:
        self.is_loose |= shape.hit is not None or shape.choices is not None
        comma = cat(layout.before_separator, literal(","))

        def item(index: int) -> Expression:
            nodes = shape.item_nodes(index)
            gap = layout.after_comma if index else layout.after_open
            values = [frames.value(node, layout.inner, gap) for node in nodes if node.example()]
            return _in_order(comma if index else EMPTY, _any_of(map(self._item, values)))

        spelled_out = max(len(shape.first), 1)
        tail: Expression = EMPTY
        if shape.high is not None and shape.high <= spelled_out:
            spelled_out = shape.high
        elif (later := item(spelled_out)) is not NOTHING:
            most = None if shape.high is None else shape.high - spelled_out
            tail = Repetition(self._define(later), max(shape.low - spelled_out, 0), most)
        for index in reversed(range(spelled_out)):
            tail = _in_order(item(index), tail)
            if index and index >= shape.low:
                tail = self._define(_any_of([tail, EMPTY]))
        return tail if spelled_out else NOTHING

    def _members(self, shape: Object, layout: Layout) -> Expression:
        self.is_loose |= shape.low > max(len(shape.required), 1) or shape.high is not None
        comma = cat(layout.before_separator, literal(","), layout.after_comma)
        colon = cat(layout.before_separator, literal(":"))

        def member(gap: Term, key: Term, node: Node) -> Expression:
            value = frames.value(node, layout.inner, layout.after_colon)
            return _in_order(cat(gap, key), colon, self._item(value))

        extras = [(self._string(term), node) for term, node in shape.undeclared()]
        later = _any_of(member(comma, *extra) for extra in extras)
        tail: Expression = EMPTY if later is NOTHING else Repetition(self._define(later), 0, None)
        head = _in_order(_any_of(member(layout.after_open, *extra) for extra in extras), tail)
        required = set(shape.required)
        for index, name in reversed(list(enumerate(shape.names))):
            node = shape.node(index)
            if node.example() is None:
                continue
            key = cat(_QUOTE, terms.either(*[literal(w.decode()) for w in sorted(spellings(name))]))
            is_optional = index not in required
            first = _in_order(member(layout.after_open, key, node), tail)
            head = self._define(_any_of([first, head if is_optional else NOTHING]))
            written = _any_of([member(comma, key, node), EMPTY if is_optional else NOTHING])
            tail = self._define(_in_order(written, tail))
        return head
