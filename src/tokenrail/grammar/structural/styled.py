"""A schema's values in one of the styles, as symbols of the parser."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.context import Context
from tokenrail.grammar.cfg.expressions import Expression, options, sequence
from tokenrail.grammar.core.judged import Judged
from tokenrail.grammar.core.machine import Continuation, Step, Symbol
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term, literal
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Listed, String
from tokenrail.grammar.structural import arguments as shared
from tokenrail.grammar.structural import reading
from tokenrail.grammar.structural.styles import JSON_TYPES, BareKeys, Style, Tags, parts_of
from tokenrail.pacing import cached_property
from tokenrail.types.constraints import JsonSchema


def arguments(schema: JsonSchema, style: Style, context: Context) -> Symbol:
    recognizer = context.schema(schema)
    root = recognizer.symbol
    assert isinstance(root, frames.Value)
    node = root.node if isinstance(style, BareKeys) else root.node.of_type("object")
    if node.example() is None:
        raise ConstraintError("A schema in an XML style must describe an object.")
    kind = _BareKeyWriter if isinstance(style, BareKeys) else _TagWriter
    writer = kind(style, root, context)
    # The top is built at once, so that the context learns of the control tokens in it.
    symbol = rules.build(writer.body(node))
    with limits.charged():
        context.has_judges |= any(map(_is_loose, node.reachable()))
    if not (_is_loose(node) or recognizer.needs_proof()):
        return symbol
    return context.judged(symbol, lambda text: not recognizer.problem(writer.as_json(text, node)))


def _is_loose(node: Node) -> bool:
    """Whether the keywords of `node` itself ask for more than the rules enforce."""
    return any(
        shape.checks
        or (isinstance(shape, Array) and (shape.is_unique or shape.hit))
        or (isinstance(shape, Object) and shape.low > len(shape.required))
        for shape in node.live_shapes
    )


class Styled(Symbol):
    """The values of a node. As a schema may be recursive, its rule is built on demand."""

    def __init__(self, node: Node, writer: "_Writer") -> None:
        self._node, self._writer = node, writer

    @cached_property
    def rule(self) -> Symbol:
        return rules.build(self._writer.body(self._node))

    def start(self, then: Continuation) -> Iterable[Step]:
        return [(self.rule, then)]

    def shortest(self) -> bytes:
        return self._writer.style.write(json.loads(self._node.example() or b"")).encode()


class _Writer:
    """Makes the rules that write a schema's values in one style."""

    def __init__(self, style: Style, root: frames.Value, context: Context) -> None:
        self.style, self._layout, self._text = style, root.layout, context.text
        self._gap = root.layout.before_separator
        self._symbols: dict[Node, Styled] = {}

    def symbol(self, node: Node) -> Expression:
        if node.example() is None:
            return NOTHING
        return self._symbols.get(node) or self._symbols.setdefault(node, Styled(node, self))

    def _judged(self, written: Expression, node: Node, read: Callable[[str], Any]) -> Symbol:
        """`written`, with a check where the value ends, so the model can still put it right."""
        return Judged(rules.build(written), lambda text: node.admits(read(text)))

    def body(self, node: Node) -> Expression:
        raise NotImplementedError

    def as_json(self, text: str, node: Node) -> str:
        raise NotImplementedError


def _scalars(node: Node) -> Term:
    """The term for the numbers, booleans and null that `node` allows."""
    scalars = [shape.term for shape in node.live_shapes if isinstance(shape, Bare)]
    for shape in node.live_shapes:
        if isinstance(shape, Listed) and not shape.is_quoted:
            scalars += [literal(word.decode()) for word in shape.written]
    return terms.either(*scalars)


class _BareKeyWriter(_Writer):
    style: BareKeys

    def body(self, node: Node) -> Expression:
        quote, gap = self._text(self.style.quote), self._gap
        comma = terms.cat(gap, literal(","), gap)
        string = shared.live(terms.both(shared.texts_of(node), terms.without(self.style.quote)))
        kinds = [sequence(quote, string, quote), _scalars(node)]
        for shape in node.live_shapes:
            if isinstance(shape, Array):
                kinds.append(self._between("[]", shared.items_of(shape, comma, self.symbol)))
            elif isinstance(shape, Object):
                kinds.append(self._between("{}", shared.members_of(shape, comma, self._member)))
        if not _is_loose(node):
            return options(*kinds)
        return self._judged(
            options(*kinds), node, lambda text: json.loads(self.as_json(text, node))
        )

    def _between(self, brackets: str, inner: Expression) -> Expression:
        return sequence(literal(brackets[0]), self._gap, inner, self._gap, literal(brackets[1]))

    def _member(self, key: Term, node: Node, name: str | None) -> Expression:
        return sequence(key, self._gap, literal(":"), self._gap, self.symbol(node))

    def as_json(self, text: str, node: Node) -> str:
        return self.style.as_json(text)


class _TagWriter(_Writer):
    style: Tags

    def body(self, node: Node) -> Expression:
        """The arrays and objects that `node` allows."""
        gap, item_gap = self._gap, self._gap if self.style.pads_items else EMPTY
        containers = []
        for shape in node.live_shapes:
            if isinstance(shape, Array):
                containers.append(
                    sequence(item_gap, shared.items_of(shape, item_gap, self._item), item_gap)
                )
            elif isinstance(shape, Object):
                containers.append(sequence(gap, shared.members_of(shape, gap, self._member), gap))
        return options(NOTHING, *containers)

    def _member(self, key: Term, node: Node, name: str | None) -> Expression:
        if name is not None:
            key = literal(self.style.escape_key(name))
        elif "{key}" in self.style.closer:
            # No grammar can write a free key twice.
            return NOTHING
        return self._tagged(self.style.opener, key, node)

    def _item(self, node: Node) -> Expression:
        return self._tagged(self.style.item_opener, literal("item"), node)

    def _tagged(self, opener: str, key: Term, node: Node) -> Expression:
        by_type: dict[str, list[Expression]] = {}
        for json_type, value in self._values(node):
            by_type.setdefault(self.style.types.get(json_type, ""), []).append(value)

        def filled(template: str, type_name: str) -> Expression:
            known = {"{key}": key, "{type}": literal(type_name), "{gap}": self._gap}
            return sequence(*[known.get(part) or self._text(part) for part in parts_of(template)])

        starts = [sequence(filled(opener, name), options(*each)) for name, each in by_type.items()]
        written = sequence(options(NOTHING, *starts), filled(self.style.closer, ""))
        if written is NOTHING or not _is_loose(node):
            return written
        style = self.style
        return self._judged(
            written, node, lambda t: reading.value_of(style.elements(t)[0], [node], style)
        )

    def _values(self, node: Node) -> Iterator[tuple[str, Expression]]:
        style = self.style
        gap = self._gap if style.pads_values else EMPTY
        string = shared.live(
            terms.both(shared.texts_of(node), terms.without(style.stop or style.closer))
        )
        is_any_string = any(isinstance(s, String) and s.is_plain for s in node.live_shapes)
        yield "string", string if is_any_string else terms.cat(gap, string, gap)
        for json_type in JSON_TYPES[1:]:
            typed = node.of_type(json_type)
            if json_type not in ("array", "object"):
                yield json_type, terms.cat(gap, _scalars(typed), gap)
            elif style.item_opener:
                yield json_type, self.symbol(typed)
            elif typed.example() is not None:
                yield json_type, sequence(gap, frames.value(typed, self._layout), gap)

    def as_json(self, text: str, node: Node) -> str:
        return json.dumps(reading.object_of(self.style.elements(text), node, self.style))
