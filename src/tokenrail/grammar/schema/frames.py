"""The parser's symbols and continuations for JSON."""

import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator

from tokenrail.grammar import limits
from tokenrail.grammar.core import lexemes
from tokenrail.grammar.core.machine import (
    CHECK_MARGIN,
    DEAD_END,
    OPAQUE,
    REPEATS,
    Continuation,
    Step,
    Symbol,
    Then,
)
from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Term
from tokenrail.grammar.schema.allowances import member_allowance
from tokenrail.grammar.schema.atoms import identity
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.endless import endless_keys, has_endless_items, has_endless_values
from tokenrail.grammar.schema.layout import Layout, layout, shortest, token
from tokenrail.grammar.schema.memo import memoised
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.patterned_keys import PatternedKeys
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape, String
from tokenrail.grammar.schema.written import Seen, last_bare, last_value
from tokenrail.pacing import checkpoint

_NOTHING_SEEN = Seen()
_OPENERS = {Array: "[", Object: "{", String: '"'}
_WITH_LEXEME = (String, Listed)
# The bytes held in reserve for making a key new.
_KEY_MARGIN = 8
_KEYS_PER_UNIT = 64
_MOST_SOLUTIONS = 8
_AMPLE_TOKENS = 256
_BEGUN_NUMERAL = re.compile(r"-?\d{1,400}(?:\.\d{0,400})?")


class Value(Symbol):
    """A gap, and then a value of `node`."""

    __slots__ = ("_first", "_openers", "_shortest", "gap", "layout", "node")

    def __init__(self, node: Node, gap: Term, layout: Layout) -> None:
        self.node, self.gap, self.layout = node, gap, layout
        self._shortest = b""
        self._openers: dict[Shape, lexemes.Lexeme] = {}
        self._first: int | None = -1

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.first_bytes() is not None

    def first_bytes(self) -> int | None:
        if self._first == -1:
            # Before a listed number stands only the gap, which may be empty.
            firsts = [self._opener(shape).first_bytes() for shape in self.node.live_shapes]
            self._first = (
                None if None in firsts else functools.reduce(int.__or__, filter(None, firsts), 0)
            )
        return self._first

    def start(self, then: Continuation) -> Iterable[Step]:
        return [self.begin(shape, then) for shape in self.node.live_shapes]

    def begin(self, shape: Shape, then: Continuation) -> Step:
        opener = self._openers.get(shape) or self._opener(shape)
        if shape.checks or (type(shape) is Array and shape.has_rival_items):
            then = _Checked(shape, self.node.normaliser.source, then)
        if type(shape) is Object:
            return opener, Members(shape, self.layout, then)
        if type(shape) is Array:
            return opener, Items(shape, self.layout, then)
        return opener, Then(shape.lexeme, then) if isinstance(shape, _WITH_LEXEME) else then

    def _opener(self, shape: Shape) -> lexemes.Lexeme:
        mark: Term | str = _OPENERS.get(type(shape), "")
        if isinstance(shape, Bare):
            mark = shape.term
        elif isinstance(shape, Listed):
            mark = shape.opener.decode()
        return self._openers.setdefault(shape, token(self.gap, mark))

    @property
    def is_endless(self) -> bool:
        return has_endless_values(self.node)

    def shortest(self) -> bytes:
        if not self._shortest:
            restyle, example = self.layout.restyle, self.node.example() or b""
            with limits.charged():
                text = limits.within_work("to compile", limits.COMPILE_WORK, restyle, example)
            self._shortest = shortest(self.gap) + text
        return self._shortest


class SpacedOrIndented(Value):
    """A value in the default whitespace. Its first gap decides the layout, and the rest is forced.

    Small models answer better in the layout that they would choose, and most choose to indent.
    """

    __slots__ = ()

    def start(self, then: Continuation) -> Iterable[Step]:
        indented = Value(self.node, self.gap, layout("indented"))
        containers = [shape for shape in self.node.live_shapes if isinstance(shape, Array | Object)]
        return [*super().start(then), *(indented.begin(shape, then) for shape in containers)]


def document(node: Node, whitespace: str) -> Value:
    kind = SpacedOrIndented if whitespace == "default" else Value
    return kind(node, EMPTY, layout(whitespace))


def value(node: Node, layout: Layout, gap: Term = EMPTY) -> Value:
    symbol = node.symbols.get((gap, layout))
    return symbol or node.symbols.setdefault((gap, layout), Value(node, gap, layout))


class _Checked(Then):
    """Runs a value's run-time checks where the value ends."""

    __slots__ = ("_shape", "_source")
    is_check = True

    def __init__(self, shape: Shape, source: Source | None, then: Continuation) -> None:
        super().__init__(None, then)
        self._shape, self._source = shape, source
        self.pending |= OPAQUE | DEAD_END

    def settle(self, text: bytearray) -> Continuation | None:
        written = last_value(text)
        passes = all(check.passes(written, self._source) for check in self._shape.checks)
        return self if passes else None

    @property
    def has_solutions(self) -> bool:
        return self._shape.solve is not None

    def solutions(self, text: bytearray) -> list[bytes] | None:
        solve = self._shape.solve
        if solve is None or not _BEGUN_NUMERAL.fullmatch(written := last_bare(text).decode()):
            return None
        return [ending.encode() for ending in itertools.islice(solve(written), _MOST_SOLUTIONS)]

    def owed(self) -> tuple[int, Continuation]:
        return CHECK_MARGIN, self.then


class _Container(Continuation):
    """What remains of an array or an object, after its opening bracket or `count` members."""

    __slots__ = ("count", "layout", "seen", "then")
    closer = ""
    count: int
    layout: Layout
    seen: Seen
    then: Continuation

    def _missing(self) -> list[bytes] | None:
        raise NotImplementedError

    def _close(self) -> Step:
        when_empty, after_members = self.layout.closers[self.closer]
        return after_members if self.count else when_empty, self.then

    def _open_string(self) -> lexemes.Lexeme:
        return self.layout.later_string if self.count else self.layout.first_string

    def _size_of_ending(self) -> int:
        return next((len(text) for text, _, _ in self.finish(0)), lexemes.ENDLESS)

    def finish(self, label: int) -> Iterator[tuple[bytes, int, Continuation]]:
        try:
            missing = self._missing()
        except LimitError:
            return
        if missing is None:
            return
        text = b",".join([b"", *missing] if self.count else missing) + self.closer.encode()
        if self.count or missing:
            gap = b"" if self.count else shortest(self.layout.after_open)
            text = gap + self.layout.restyle(text, is_inside=True)
        yield text, 0, self.then


class Items(_Container):
    """What remains of an array."""

    __slots__ = ("hits", "offered", "shape")
    closer = "]"

    def __init__(self, shape: Array, layout: Layout, then: Continuation) -> None:
        self.shape, self.layout, self.then = shape, layout, then
        self.count, self.hits, self.seen = 0, 0, _NOTHING_SEEN
        # The bits of the shape's listed strings that are still unused.
        self.offered = -1
        self.pending = then.pending
        if then.pending & DEAD_END and has_endless_items(shape):
            self.pending &= ~DEAD_END

    def plus(self, hits: int) -> "Items":
        shape = self.shape
        if (
            shape.high is None
            and not shape.is_unique
            and hits == self.hits
            and self.count > max(shape.low, len(shape.first))
        ):
            # The count no longer matters, so each later item meets the states of the one before.
            return self
        items = Items(shape, self.layout, self.then)
        items.count, items.hits = self.count + 1, hits
        items.seen, items.offered = self.seen, self.offered
        return items

    def follow(self, label: int) -> Iterator[Step]:
        shape, layout = self.shape, self.layout
        if shape.may_close(self.count, self.hits):
            yield self._close()
        for node, hits in shape.options(self.count, self.hits):
            if shape.choices is not None:
                words = shape.words[0]
                if offered := self.offered & (1 << len(words.words)) - 1:
                    yield self._open_string(), Then(words.offering(offered), _Chosen(self))
                continue
            if (
                shape.is_unique
                and self.count
                and not node.distinct.may_exceed(self.count, self.seen)
            ):
                continue
            after = _Distinct(self, hits) if shape.is_unique else self.plus(hits)
            if self.count:
                item = value(node, layout.inner, layout.after_comma)
                yield layout.comma, Then(item, after)
            else:
                yield value(node, layout.inner, layout.after_open), after

    def _missing(self) -> list[bytes] | None:
        return self.shape.missing(self.count, self.hits, self.seen)

    def owed(self) -> tuple[int, Continuation]:
        shape, size = self.shape, self.layout.mark_size
        if self.count < len(shape.first) or self.hits < shape.least_hits or shape.hit:
            return size + self._size_of_ending(), self.then
        if self.count < shape.low:
            size += (shape.low - self.count) * (size + _item_size(shape, self.layout))
        return size, self.then


@memoised
def _item_size(shape: Array, layout: Layout) -> int:
    """Bytes that are enough for any item that `minItems` asks for."""
    others = itertools.islice(shape.rest.distinct.besides(()), shape.low) if shape.is_unique else ()
    texts = [shape.rest.example() or b"", *(value.text for value in others)]
    return max(len(layout.inner.restyle(text)) for text in texts)


class _Chosen(Continuation):
    """Follows one of a unique array's listed strings, and takes it off the list."""

    __slots__ = ("_items",)

    def __init__(self, items: Items) -> None:
        self._items, self.pending = items, items.pending

    def owed(self) -> tuple[int, Continuation]:
        return 0, self._items

    def follow(self, label: int) -> Iterable[Step]:
        items = self._items.plus(0)
        items.offered &= ~items.shape.words[1][label]
        items.seen = items.seen.plus((items.shape.choices or [])[label])
        return [(None, items)]


class _Distinct(Then):
    """Follows an item of any other unique array, and refuses a repeat."""

    __slots__ = ("_hits", "_items")
    is_check = True

    def __init__(self, items: Items, hits: int) -> None:
        super().__init__(None, items.plus(hits))
        self._items, self._hits = items, hits
        self.pending |= REPEATS | (DEAD_END if items.count else 0)

    def taken(self) -> list[Collection]:
        return [self._items.seen.superset]

    def owed(self) -> tuple[int, Continuation]:
        return CHECK_MARGIN, self.then

    def settle(self, text: bytearray) -> Continuation | None:
        try:
            item = identity(json.loads(last_value(text)))
        except (ValueError, RecursionError):
            return None
        if item in self._items.seen:
            return None
        items = self._items.plus(self._hits)
        items.seen = items.seen.plus(item)
        return items


class Members(_Container):
    """What remains of an object."""

    __slots__ = ("required_left", "shape", "used")
    closer = "}"

    def __init__(self, shape: Object, layout: Layout, then: Continuation) -> None:
        self.shape, self.layout, self.then = shape, layout, then
        self.count, self.seen = 0, _NOTHING_SEEN
        # The required keys still to come, and the bits of the shape's words that are written.
        self.required_left, self.used = shape.required, 0
        self._set_pending()

    def _set_pending(self) -> None:
        self.pending = self.then.pending
        if self.pending & DEAD_END and endless_keys(self.shape) & ~self.used:
            self.pending &= ~DEAD_END

    def plus(self, name: str | None, index: int | None = None) -> "Members":
        members = Members(self.shape, self.layout, self.then)
        members.count, members.required_left, members.used = (
            self.count + 1,
            self.required_left,
            self.used,
        )
        members.seen = self.seen if name is None else self.seen.plus(name)
        if len(self.required_left) > _KEYS_PER_UNIT:
            # This is for `choices` and `owed` too, which go through them once more.
            checkpoint(len(self.required_left) // _KEYS_PER_UNIT)
        if index is not None:
            members.required_left = [other for other in self.required_left if other != index]
            members.used |= self.shape.words[1][index]
        if self.shape.is_ordered:
            members.used |= self.shape.bits_before[-1 if index is None else index]
        members._set_pending()
        return members

    def choices(self) -> tuple[int, bool]:
        """The bits of the named keys that may come next, and whether an undeclared one may."""
        shape = self.shape
        words, bits = shape.words
        has_room = shape.high is None or self.count + len(self.required_left) < shape.high
        offered = (
            (1 << len(words.words)) - 1 if has_room else sum(bits[i] for i in self.required_left)
        )
        if shape.is_ordered and self.required_left:
            offered, has_room = offered & shape.bits_before[self.required_left[0] + 1], False
        for index in self.required_left:
            if (waiting := shape.waiting_for.get(index)) is not None:
                offered, has_room = offered & ~waiting, False
        return offered & ~self.used, has_room

    def follow(self, label: int) -> Iterator[Step]:
        if not self.required_left and self.count >= self.shape.low:
            yield self._close()
        offered, may_add = self.choices()
        if offered:
            yield self._open_string(), Then(self.shape.words[0].offering(offered), _Named(self))
        if may_add and (keys := self.shape.patterned_keys):
            if keys.start:
                yield self._open_string(), Then(keys.start, _Patterned(self, keys))
        elif may_add:
            for term, node in self.shape.undeclared():
                key = self.shape.key_lexeme(term)
                yield self._open_string(), Then(key, _Undeclared(self, term, node))

    def value_step(self, node: Node, after: "Members") -> Step:
        layout = self.layout
        member = value(node, layout.inner, layout.after_colon)
        return layout.colon, Then(member, after)

    def allowance(self) -> int:
        """Tokens that the members to come should have, beyond their shortest values.

        A model mostly keeps to the schema's order, so a key that it passed over gets none.
        """
        bits, total = self.shape.words[1], 0
        for index in reversed(range(len(self.shape.names))):
            if self.used & bits.get(index, 0) or total > _AMPLE_TOKENS:
                break
            total += member_allowance(self.shape, index)
        return total

    def _missing(self) -> list[bytes] | None:
        return self.shape.missing(self.required_left, self.count, self.seen)

    def owed(self) -> tuple[int, Continuation]:
        shape, layout = self.shape, self.layout
        if self.count + len(self.required_left) < shape.low:
            return layout.mark_size + self._size_of_ending(), self.then
        sizes = _member_sizes(shape, layout)[0] if self.required_left else {}
        return layout.mark_size + sum(map(sizes.__getitem__, self.required_left)), self.then


@memoised
def _member_sizes(shape: Object, layout: Layout) -> tuple[dict[int, int], int]:
    """Bytes that are enough for each required member, and for a colon and any named key's value."""
    values = [_value_size(shape.node(index), layout) for index in range(len(shape.names))]
    keys = {index: len(json.dumps(shape.names[index])) for index in shape.required}
    sizes = {index: layout.mark_size + key + values[index] for index, key in keys.items()}
    return sizes, max(values)


def _value_size(node: Node, layout: Layout) -> int:
    return 1 + value(node, layout.inner, layout.after_colon).reserve


class _Named(Continuation):
    """Follows a key that the schema names."""

    __slots__ = ("_members",)

    def __init__(self, members: Members) -> None:
        self._members, self.pending = members, members.pending

    def first_bytes(self) -> int | None:
        return self._members.layout.colon.first

    def owed(self) -> tuple[int, Continuation]:
        return _member_sizes(self._members.shape, self._members.layout)[1], self._members

    def follow(self, label: int) -> Iterable[Step]:
        members, shape = self._members, self._members.shape
        # Only `minProperties` needs to know which named keys are written.
        after = members.plus(shape.names[label] if shape.low else None, label)
        return [members.value_step(shape.node(label), after)]


class _Undeclared(Continuation):
    """Follows any other key, and refuses a repeat or a named key in disguise."""

    __slots__ = ("_members", "_node")
    is_check = checks_key = True

    def __init__(self, members: Members, key: Term, node: Node) -> None:
        self._members, self._node = members, node
        is_any_key = key is EVERYTHING and not members.shape.source
        self.pending = members.pending | REPEATS | (0 if is_any_key else DEAD_END)

    def taken(self) -> list[Collection]:
        return [self._members.shape.indices, self._members.seen.superset]

    def owed(self) -> tuple[int, Continuation]:
        return _KEY_MARGIN + _value_size(self._node, self._members.layout), self._members

    def follow(self, label: int) -> Iterable[Step]:
        return [self._members.value_step(self._node, self._members.plus(None))]

    def settle(self, text: bytearray) -> Continuation | None:
        members, written = self._members, last_value(text)
        name = json.loads(written) if b"\\" in written else written[1:-1].decode()
        if name in members.shape.indices or name in members.seen:
            return None
        return Then(*members.value_step(self._value_node(name), members.plus(name)))

    def _value_node(self, name: str) -> Node:
        return self._node


class _Patterned(_Undeclared):
    """Follows a key of `PatternedKeys`. The label says which patterns it has matched."""

    __slots__ = ("_keys",)

    def __init__(self, members: Members, keys: PatternedKeys) -> None:
        super().__init__(members, NOTHING, members.shape.node_matching(keys.matched[0]))
        self._keys = keys

    def owed(self) -> tuple[int, Continuation]:
        return _KEY_MARGIN + _patterned_size(
            self._members.shape, self._members.layout
        ), self._members

    def follow(self, label: int) -> Iterable[Step]:
        members = self._members
        node = members.shape.node_matching(self._keys.matched[label])
        return [members.value_step(node, members.plus(None))]

    def _value_node(self, name: str) -> Node:
        return self._members.shape.member_nodes(name)[0]


@memoised
def _patterned_size(shape: Object, layout: Layout) -> int:
    """Bytes that are enough for the value of any patterned key.

    A value under several patterns is taken to need no more than all their values together.
    """
    return CHECK_MARGIN + sum(_value_size(node, layout) for _, node in shape.undeclared())
