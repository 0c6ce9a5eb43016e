"""Which parts of a value have more ways to be written than any output could use up.

While such a part is still to come, no run-time check can leave the masks empty.
"""

from tokenrail.grammar.core import lexemes
from tokenrail.grammar.regex.terms import EVERYTHING
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.memo import memoised
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Shape, String

# Missing an endless part only costs time.
_DEEPEST = 2


@memoised
def endless_keys(shape: Object, depth: int = 0) -> int:
    """The bits of the named keys that have an endless value, or all bits if keys are endless."""
    if shape.high is not None:
        return 0
    for term, _ in shape.undeclared():
        if not shape.source and (term is EVERYTHING or shape.key_lexeme(term).is_endless):
            return -1
    return sum(
        bits
        for index, bits in shape.words[1].items()
        if has_endless_values(shape.node(index), depth)
    )


@memoised
def has_endless_values(node: Node, depth: int = 0) -> bool:
    return any(_is_endless(shape, depth) for shape in node.live_shapes)


def has_endless_items(shape: Array) -> bool:
    is_unbounded = shape.high is None and not shape.is_unique
    return is_unbounded and all(node.example() for node in (*shape.first, shape.rest))


def _is_endless(shape: Shape, depth: int) -> bool:
    if shape.checks:
        return False
    if isinstance(shape, String):
        return shape.lexeme.is_endless
    if isinstance(shape, Bare):
        return lexemes.text(shape.term).is_endless
    if isinstance(shape, Array):
        return has_endless_items(shape)
    return isinstance(shape, Object) and depth < _DEEPEST and bool(endless_keys(shape, depth + 1))
