"""Match a record with the expected one, value by value, as a person would."""

import collections
import contextlib
import datetime
import functools
import unicodedata
from collections.abc import Hashable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import pydantic

from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import default_of, options_of
from tokenrail.grammar.schema.text_fields import only_shape
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks.findings import Field
from tokenrail.tasks.pointed_fields import kinds_of

_MOMENT = pydantic.TypeAdapter[Any](datetime.datetime | datetime.time)


class Match(NamedTuple):
    """An expected value, a value that was found, or one of each for the same place."""

    # The keys that lead to it, through any lists.
    field: tuple[str, ...]
    # The JSON pointer of the place in the record that was found.
    pointer: str
    expected: Any
    found: Any
    is_right: bool


class _Place(NamedTuple):
    # None where the schema does not tell what the value is.
    node: Node | None
    field: tuple[str, ...] = ()
    pointer: str = ""

    def member(self, key: str) -> "_Place":
        shape = self.node and only_shape(self.node, Object)
        node = next(iter(shape.member_nodes(key)), None) if shape else None
        return _Place(node, (*self.field, key), self.pointer + pointer_of([key])[1:])

    def item(self, index: int | None) -> "_Place":
        """With no index, it is an item that the list lacks."""
        array = self.node and only_shape(self.node, Array)
        nodes = [*array.first[index or 0 :], array.rest] if array else [None]
        return _Place(nodes[0], self.field, self.pointer + ("" if index is None else f"/{index}"))


class Matcher:
    """Matches records of one schema, as JSON data. None, "" and an empty list are no values."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._kind_of = functools.cache(_kind_of)

    def matches(self, expected: Any, found: Any) -> list[Match]:
        return list(self._matches(_Place(self._root), expected, found))

    def _matches(self, place: _Place, expected: Any, found: Any) -> Iterator[Match]:
        expected, found = (None if _is_blank(each) else each for each in (expected, found))
        kinds = {_container_of(each) for each in (expected, found) if each is not None}
        if len(kinds) > 1:
            yield from self._matches(place, expected, None)
            yield from self._matches(place, None, found)
        elif kinds == {dict}:
            yield from self._of_objects(place, expected, found)
        elif kinds == {list}:
            yield from self._of_lists(place, expected or [], found or [])
        elif kinds:
            is_right = self._key(place, expected) == self._key(place, found)
            yield Match(place.field, place.pointer, expected, found, is_right)

    def _of_objects(self, place: _Place, expected: Any, found: Any) -> Iterator[Match]:
        shape = place.node and only_shape(place.node, Object)
        for key in dict.fromkeys(
            [*(shape.names if shape else ()), *(expected or ()), *(found or ())]
        ):
            member = place.member(key)
            default = default_of(member.node)
            values = (
                None if each is None else each.get(key, default) for each in (expected, found)
            )
            yield from self._matches(member, *values)

    def _of_lists(self, place: _Place, expected: list[Any], found: list[Any]) -> Iterator[Match]:
        """Items are paired whatever their order, unless the list is a tuple."""
        array = place.node and only_shape(place.node, Array)
        if array and array.first:
            wanted, given = dict(enumerate(expected)), dict(enumerate(found))
            partners = {index: index for index in wanted.keys() & given.keys()}
        else:
            wanted, given = (self._distinct(place.item(None), each) for each in (expected, found))
            partners = self._partners(place.item(None), wanted, given)
        for index, item in given.items():
            partner = wanted.pop(partners[index]) if index in partners else None
            yield from self._matches(place.item(index), partner, item)
        for item in wanted.values():
            yield from self._matches(place.item(None), item, None)

    def _distinct(self, place: _Place, items: list[Any]) -> dict[int, Any]:
        """The items by their indices. A name counts once, but two equal amounts or rows are two."""
        firsts: dict[Hashable, int] = {}
        for index, item in enumerate(items):
            key = self._key(place, item) if isinstance(item, str) else None
            firsts.setdefault(key if isinstance(key, str) else index, index)
        return {index: items[index] for index in firsts.values()}

    def _partners(
        self, place: _Place, wanted: dict[int, Any], given: dict[int, Any]
    ) -> dict[int, int]:
        """For given items, the wanted ones with which the most values are right in all."""
        from scipy.optimize import linear_sum_assignment

        if not (wanted and given):
            return {}
        rows, columns = (
            [self._leaves(place, x) for x in each.values()] for each in (given, wanted)
        )
        shared = [[(row & column).total() for column in columns] for row in rows]
        given_indices, wanted_indices = list(given), list(wanted)
        return {
            given_indices[row]: wanted_indices[column]
            for row, column in zip(*linear_sum_assignment(shared, maximize=True), strict=True)
            if shared[row][column]
        }

    def _leaves(self, place: _Place, value: Any) -> collections.Counter[Hashable]:
        leaves = collections.Counter[Hashable]()
        if isinstance(value, dict):
            for key, member in value.items():
                leaves += self._leaves(place.member(key), member)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                leaves += self._leaves(place.item(index), item)
        elif not _is_blank(value):
            leaves[place.field, self._key(place, value)] = 1
        return leaves

    def _key(self, place: _Place, value: Any) -> Hashable:
        """What two values that mean the same have in common."""
        if value is None or isinstance(value, bool):
            return (value,)
        kind = self._kind_of(place.node) if isinstance(value, str) else "number"
        with contextlib.suppress(ArithmeticError, pydantic.ValidationError):
            if kind == "number":
                return Decimal(str(value))
            if kind == "moment":
                return _MOMENT.validate_python(value)
        if kind == "label":
            return value
        return "".join(unicodedata.normalize("NFKC", str(value)).casefold().split())


def _kind_of(node: Node | None) -> str:
    """What the node's strings are."""
    if node is None:
        return "text"
    if kinds := kinds_of(Field("", node, True)):
        return "number" if "number" in kinds else "moment"
    return "label" if options_of(node) else "text"


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _container_of(value: Any) -> type | None:
    return next((kind for kind in (dict, list) if isinstance(value, kind)), None)
