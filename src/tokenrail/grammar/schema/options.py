"""The options of a value that is one of a few: an enum, a boolean, or a list of those."""

import collections
import itertools
from typing import Any, NamedTuple

from tokenrail.grammar.regex import search
from tokenrail.grammar.schema import atoms as keywords
from tokenrail.grammar.schema.atoms import Atoms
from tokenrail.grammar.schema.containers import Array
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape

_CONSTANTS = {"true": True, "false": False, "null": None}


class Option(NamedTuple):
    """A string, a number, a boolean or None, and what the schema says of it."""

    value: Any
    description: str = ""


class OptionList(NamedTuple):
    """A list whose items are options, with the fewest and the most that it may have."""

    item: Node
    options: list[Option]
    fewest: int
    most: int | None


def options_of(node: Node) -> list[Option]:
    """All the node's values in the schema's order, or none if it does not list them all."""
    values: list[Any] = []
    for shape in node.live_shapes:
        if isinstance(shape, Listed) and shape.is_quote:
            # Which of them may be written depends on the text.
            return []
        if not (own := shape.values if isinstance(shape, Listed) else _constants_of(shape)):
            return []
        values += own
    allowed = set(map(keywords.identity, values))
    listed: dict[Any, Any] = {}
    for atoms in alternatives_of(node):
        listed |= keywords.listed_values(atoms) or {}
    listed |= {keywords.identity(value): value for value in _CONSTANTS.values()}
    values = [value for key, value in listed.items() if key in allowed]
    # The multiples in a short range are listed by no schema, and no dict can tell True from 1.
    if len(set(values)) < len(allowed):
        return []
    described = {keywords.identity(value): text for value, text in described_options(node)}
    return [Option(value, described.get(keywords.identity(value), "")) for value in values]


def option_list_of(node: Node) -> OptionList | None:
    """None unless the value is a list of labels that can be taken as a set, or else null."""
    shapes = [shape for shape in node.live_shapes if _constants_of(shape) != [None]]
    if len(shapes) != 1 or not isinstance(array := shapes[0], Array) or array.first or array.hit:
        return None
    options = options_of(array.rest)
    if not options or any(isinstance(option.value, bool | None) for option in options):
        return None
    # In a list of a fixed length, or one that must repeat a label, the places matter.
    if not array.is_unique and (array.low == array.high or array.low > len(options)):
        return None
    return OptionList(array.rest, options, array.low, array.high)


def described_options(node: Node) -> list[Option]:
    """The alternatives of a union that are one value each, and have a description."""
    found = []
    for atoms in _own_atoms(alternatives_of(node)):
        values = list((keywords.listed_values(atoms) or {}).values())
        if len(values) == 1 and (description := description_in(atoms)):
            found.append(Option(values[0], description))
    return found


def alternatives_of(node: Node) -> list[Atoms]:
    """The node's schemas with their unions and references flattened."""
    with node.normaliser.lock:
        return node.normaliser.logic.all_of(node.schemas)


def default_of(node: Node | None) -> Any:
    """The value of a field that is left out. It is None if the schema names none."""
    atoms = (atom for atoms in (alternatives_of(node) if node else ()) for atom in atoms)
    return next((atom["default"] for atom in atoms if "default" in atom), None)


def description_in(atoms: Atoms) -> str:
    """The first description, on one line."""
    texts = (atom.get("description") for atom in atoms)
    return " ".join(next((text for text in texts if isinstance(text, str)), "").split())


def _own_atoms(alternatives: list[Atoms]) -> list[Atoms]:
    """Each alternative without what it has in common with another."""
    counts = collections.Counter(id(atom) for atoms in alternatives for atom in atoms)
    own = [tuple(atom for atom in atoms if counts[id(atom)] == 1) for atoms in alternatives]
    return own if len(own) > 1 else []


def _constants_of(shape: Shape) -> list[Any]:
    """Empty unless all the shape's values are among true, false and null."""
    if not isinstance(shape, Bare):
        return []
    texts = list(itertools.islice(search.matches(shape.term), len(_CONSTANTS) + 1))
    return [_CONSTANTS[text] for text in texts] if set(texts) <= _CONSTANTS.keys() else []
