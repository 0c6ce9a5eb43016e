"""Atoms: schemas of which only the keywords about the value itself are left to enforce.

An alternative is a tuple of atoms that all hold. An atom may have keys of `Extra` too.
"""

import enum
import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tokenrail.grammar.schema.validator import Schema
from tokenrail.pacing import checkpoint

Atoms = tuple[dict, ...]

NULL, BOOLEAN, INTEGER, FRACTION, STRING, ARRAY, OBJECT = (1 << bit for bit in range(7))
NUMBER = INTEGER | FRACTION
SCALAR = NULL | BOOLEAN | NUMBER | STRING
ALL_TYPES = SCALAR | ARRAY | OBJECT
_TYPES = {"null": NULL, "boolean": BOOLEAN, "integer": INTEGER, "number": NUMBER}
_TYPES |= {"string": STRING, "array": ARRAY, "object": OBJECT}
_TYPE_OF_CLASS = {type(None): NULL, bool: BOOLEAN, int: INTEGER, str: STRING}
_TYPE_OF_CLASS |= {list: ARRAY, dict: OBJECT}


class Extra(enum.Enum):
    """The keys that tokenrail adds to atoms, for what no keyword says."""

    TYPES = "a mask of the types above"
    EXCLUDED = "scalars that the value must not be"
    NOT_PATTERN = "a term that a string must not match"
    NOT_MULTIPLE = "a number that must not divide the value, and the schema that it is from"
    ANY_ORDER = "the keys of this atom's `properties` may come in any order"
    CHECK = "a run-time check"
    UNDER_NOT = "the atom that this copies; what it evaluates does not count"

    __hash__ = object.__hash__


def types_of(atom: dict) -> int:
    names = atom.get("type")
    if names is None:
        return atom.get(Extra.TYPES, ALL_TYPES)
    if isinstance(names, str):
        return _TYPES.get(names, 0)
    return functools.reduce(int.__or__, (_TYPES.get(name, 0) for name in names), 0)


def type_of(value: Any) -> int:
    return _TYPE_OF_CLASS.get(type(value)) or (INTEGER if value == math.floor(value) else FRACTION)


def identity(value: Any) -> Hashable:
    """A key that is equal for values that JSON Schema calls equal: 1 and 1.0, not 1 and true."""
    if isinstance(value, list):
        checkpoint(len(value) // 16)
        return (ARRAY, *map(identity, value))
    if isinstance(value, dict):
        checkpoint(len(value) // 16)
        return frozenset((key, identity(member)) for key, member in value.items())
    return (BOOLEAN, value) if isinstance(value, bool) else value


def listed_values(atoms: Iterable[dict]) -> dict[Hashable, Any] | None:
    """The values that every `enum` and `const` allows, by identity. None if there is neither."""
    allowed = None
    for atom in atoms:
        for values in (atom.get("enum"), [atom["const"]] if "const" in atom else None):
            if values is not None:
                checkpoint(len(values) // 16)
                listed = {identity(value): value for value in values}
                if allowed is not None:
                    listed = {key: value for key, value in allowed.items() if key in listed}
                allowed = listed
    return allowed


def bounds(atom: dict) -> Iterator[tuple[bool, int | float, bool]]:
    """Each numeric bound: whether it is a lower one, its value, and whether it is exclusive."""
    for is_lower, keyword, exclusive in (
        (True, "minimum", atom.get("exclusiveMinimum")),
        (False, "maximum", atom.get("exclusiveMaximum")),
    ):
        if keyword in atom:
            yield is_lower, atom[keyword], exclusive is True
        if exclusive is not None and not isinstance(exclusive, bool):
            yield is_lower, exclusive, True


def counts(atoms: Iterable[dict], noun: str) -> tuple[int, int | None]:
    """The range that `min<noun>` and `max<noun>` leave."""
    low, high, least, most = 0, None, "min" + noun, "max" + noun
    for atom in atoms:
        if least in atom:
            low = max(low, int(atom[least]))
        if most in atom:
            high = int(atom[most] if high is None else min(high, atom[most]))
    return low, high


def item_schemas(atom: dict) -> tuple[list[Schema], Schema | None]:
    """The schemas of an array's first items and that of the rest, in any draft's syntax."""
    items = atom.get("items")
    if isinstance(items, list):
        return items, atom.get("additionalItems")
    return atom.get("prefixItems", []), items


def dependencies(schema: dict) -> Iterator[tuple[str, Schema]]:
    """Each property whose presence brings in a schema, and that schema."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, needed in schema.get(keyword, {}).items():
            yield name, {"required": needed} if isinstance(needed, list) else needed
