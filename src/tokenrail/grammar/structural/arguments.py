"""The parts that all values outside JSON are made of: bare strings, members and items."""

from collections.abc import Callable

from tokenrail.errors import ConstraintError
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression, options, repetition, sequence
from tokenrail.grammar.core.any_order import AnyOrder
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex import python, search, terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term, literal
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Listed, String
from tokenrail.pacing import checkpoint

# Where no quotes stand around a key, it can only be a word.
_BARE_KEY = python.parse(r"[\w.$@-]{1,64}")


def texts_of(node: Node) -> Term:
    """The term for the strings that `node` allows, unquoted."""
    texts = []
    for shape in node.live_shapes:
        if isinstance(shape, String) and shape.source:
            raise ConstraintError(
                "This model writes a tool's string arguments outside JSON, where a Quote cannot be "
                "enforced. Make the parameter a plain string."
            )
        if isinstance(shape, String):
            texts.append(shape.whole_term)
        elif isinstance(shape, Listed) and shape.is_quoted:
            texts += map(literal, shape.values)
    return terms.either(*texts)


def live(term: Term) -> Term:
    return term if search.is_live(term) else NOTHING


def members_of(
    shape: Object, separator: Term, member: Callable[[Term, Node, str | None], Expression]
) -> Expression:
    """The members of an object, with `separator` between them.

    `member` writes a key and its value. It also gets the key's name, if the schema has it.
    """
    members: list[Symbol] = []
    required = 0
    for index, name in enumerate(shape.names):
        checkpoint(1 + len(shape.required) // 512)
        written = member(literal(name), shape.node(index), name)
        if index in shape.required:
            if written is NOTHING:
                return NOTHING
            required |= 1 << len(members)
        members += [] if written is NOTHING else [rules.build(written)]
    unnamed = terms.both(_BARE_KEY, terms.negate(terms.either(*map(literal, shape.names))))
    other = options(
        NOTHING,
        *[member(live(terms.both(key, unnamed)), node, None) for key, node in shape.undeclared()],
    )
    free = None if other is NOTHING else rules.build(other)
    counts = (shape.low, shape.high)
    return AnyOrder(members, required, free, rules.build(separator), counts, shape.is_ordered)


def items_of(shape: Array, separator: Term, item: Callable[[Node], Expression]) -> Expression:
    """The items of an array, with `separator` between them.

    `contains` and `uniqueItems` are left to the judge.
    """

    def written(node: Node) -> Expression:
        return options(item(node), item(shape.hit) if shape.hit else NOTHING)

    first = [*shape.first, shape.rest][: shape.high]
    most = None if shape.high is None else shape.high - len(first)
    later = sequence(separator, written(shape.rest))
    tail = EMPTY if later is NOTHING else repetition(later, max(shape.low - len(first), 0), most)
    for index, node in reversed(list(enumerate(first))):
        tail = sequence(separator if index else EMPTY, written(node), tail)
        tail = options(tail, NOTHING if index < shape.low else EMPTY)
    return tail
