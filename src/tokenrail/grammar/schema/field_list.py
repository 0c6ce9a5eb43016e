"""A schema as a short list of fields for a prompt. Shown raw, a small model copies its keywords."""

import json
from collections.abc import Iterator

from tokenrail.grammar import limits
from tokenrail.grammar.schema import atoms as keywords
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import alternatives_of, described_options, description_in
from tokenrail.grammar.schema.scalars import Listed
from tokenrail.pacing import checkpoint

_DEEPEST = 4
_MOST_CHOICES = 200
_FORMATS = {
    "date": "date as YYYY-MM-DD",
    "date-time": "date and time as YYYY-MM-DDThh:mm:ss",
    "time": "time as hh:mm:ss",
    "duration": "ISO 8601 duration",
}
_TYPES = {keywords.BOOLEAN: "true or false", keywords.INTEGER: "integer", keywords.NUMBER: "number"}


def description_of(node: Node) -> str:
    """The value's own description, which is not that of one of its options."""
    of_options = {option.description for option in described_options(node)}
    texts = (description_in((atom,)) for atom in _atoms(node))
    return next((text for text in texts if text and text not in of_options), "")


def kind_of(node: Node) -> str:
    """Describe what to write for `node`. Empty for just any string or an object."""
    return limits.within_work("to list its fields", limits.COMPILE_WORK, _kind_of, node)


def _kind_of(node: Node, depth: int = 0) -> str:
    checkpoint(2 + len(node.live_shapes))
    formats = (
        (node.normaliser.document.facts_of(atom) or atom).get("format") for atom in _atoms(node)
    )
    kinds = [_FORMATS.get(name, name) for name in formats if isinstance(name, str)]
    choices = [v for shape in node.live_shapes if isinstance(shape, Listed) for v in shape.values]
    if choices:
        shown = [json.dumps(choice, ensure_ascii=False) for choice in choices[:_MOST_CHOICES]]
        more = ", and others" if len(choices) > _MOST_CHOICES else ""
        kinds.append(f"one of {', '.join(shown)}{more}")
    else:
        types = (keywords.types_of(atom) & ~keywords.NULL for atom in _atoms(node))
        kinds += [_TYPES[each] for each in types if each in _TYPES]
    for shape in node.live_shapes:
        if isinstance(shape, Array):
            each = _kind_of(shape.rest, depth + 1) if depth < _DEEPEST else ""
            kinds.append(f"list, each {each}" if each else "list")
    return " or ".join(dict.fromkeys(kinds))


def field_lines(node: Node) -> list[str]:
    """A line for each key of the objects in `node`, with their own fields indented below it."""
    return limits.within_work("to list its fields", limits.COMPILE_WORK, lambda: list(_lines(node)))


def _lines(node: Node, outer: tuple[list[str], ...] = ()) -> Iterator[str]:
    """The lines of `node`. `outer` has the keys around it, so that recursion is listed once."""
    checkpoint()
    if len(outer) > _DEEPEST:
        return
    for value, description in described_options(node):
        yield f"- {json.dumps(value, ensure_ascii=False)}: {description}"
    for shape in node.live_shapes:
        if isinstance(shape, Array):
            for item in [*shape.first, shape.rest]:
                yield from _lines(item, (*outer, [])) if item.schemas else ()
        elif isinstance(shape, Object) and shape.names not in outer:
            for index, name in enumerate(shape.names):
                if (member := shape.node(index)).example() is None:
                    continue
                kind, description = _kind_of(member), description_of(member)
                yield f"- {name}{kind and f' ({kind})'}{description and f': {description}'}"
                yield from (f"  {line}" for line in _lines(member, (*outer, shape.names)))


def _atoms(node: Node) -> list[dict]:
    return [atom for atoms in alternatives_of(node) for atom in atoms]
