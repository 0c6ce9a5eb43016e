"""A guess at the tokens that a real value takes, beyond those of the shortest one."""

from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.memo import memoised
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape
from tokenrail.pacing import checkpoint

_WORD, _SCALAR, _LIST = 2, 6, 16
_KEY_AND_MARKS = 6
_DEEPEST = 3


@memoised
def member_allowance(shape: Object, index: int, depth: int = 0) -> int:
    """The tokens to allow for one member.

    An optional member has no place in the shortest output, so its key counts too.
    """
    shapes = shape.node(index).live_shapes
    checkpoint(1 + len(shapes) // 4)
    for_value = max((_allowance(each, depth) for each in shapes), default=0)
    return for_value + (_KEY_AND_MARKS if shapes and index not in shape.required else 0)


def _allowance(shape: Shape, depth: int) -> int:
    if isinstance(shape, Object) and shape.names and depth < _DEEPEST:
        first = range(min(len(shape.names), _LIST))
        return sum(member_allowance(shape, index, depth + 1) for index in first)
    if isinstance(shape, Array | Object):
        return _LIST
    is_word = isinstance(shape, Bare) and (shape.example() or b"").isalpha()
    return _WORD if is_word or isinstance(shape, Listed) else _SCALAR
