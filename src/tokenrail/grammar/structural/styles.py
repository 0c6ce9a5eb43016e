"""The styles other than JSON in which a structural tag's schema may be written."""

import functools
import json

from tokenrail.chat.notations import Notation
from tokenrail.chat.tags import Tags
from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.context import Context
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.schema import frames
from tokenrail.grammar.structural.reading import value_of
from tokenrail.grammar.structural.styled import NotationRules, TagRules, is_loose
from tokenrail.types.constraints import JsonSchema

_SCALARS, _CONTAINERS = ("number", "boolean", "null"), ("array", "object")
_MINIMAX = "]<]minimax[>["
_xml = functools.partial(Tags, notation=Notation(is_compact=True), gaps=("members", "value"))


def _deepseek(tag: str) -> Tags:
    return _xml(f'<{tag} name="', '" string="true">', '" string="false">', f"</{tag}>")


STYLES: dict[str, Tags | Notation] = {
    "qwen_xml": _xml("<parameter=", ">", ">", "</parameter>"),
    "minimax_xml": _xml('<parameter name="', '">', '">', "</parameter>"),
    "minimax_m3_xml": _xml(
        *(_MINIMAX + "<", ">", ">", _MINIMAX + "</{key}>"),
        before_type=tuple((name, ">") for name in _SCALARS + _CONTAINERS),
        before_item=_MINIMAX + "<item",
        stop=_MINIMAX,
        gaps=("members", "items"),
    ),
    "deepseek_xml": _deepseek("｜DSML｜parameter"),
    "deepseek_v4_1_xml": _deepseek("｜DSML｜ parameter"),
    "glm_xml": _xml(
        *("<arg_key>", "<arg_value>", "<arg_value>", "</arg_value>"),
        after_key="</arg_key>",
        gaps=("members", "key", "value"),
    ),
    "cohere_xml": _xml(
        *('<cofl:value name="', ' type="raw">', ' type="json">', "</cofl:value>"),
        before_type=(
            *((name, ' type="json">') for name in _SCALARS),
            ("array", ' type="list">'),
            ("object", ' type="dict">'),
        ),
        after_key='"',
        escapes_keys=True,
        before_item="<cofl:value",
    ),
    "kimi_k3_xml": _xml(
        '<|open|>argument key="',
        '" type="string"<|sep|>',
        '" type="number"<|sep|>',
        "<|close|>argument<|sep|>",
        before_type=tuple((name, f'" type="{name}"<|sep|>') for name in _SCALARS + _CONTAINERS),
    ),
    "gemma": Notation(quote='<|"|>', is_compact=True),
}


def in_style(schema: JsonSchema, style: Tags | Notation, context: Context) -> Symbol:
    """Compile a schema's values in one of the styles."""
    recognizer = context.schema(schema)
    root = recognizer.symbol
    assert isinstance(root, frames.Value)
    node = root.node.of_type("object") if isinstance(style, Tags) else root.node
    if node.example() is None:
        raise ConstraintError("A schema in an XML style must describe an object.")
    # The top is built at once, so that the context learns of the control tokens in it.
    if isinstance(style, Tags):
        body = TagRules(style, root.layout, context.text).body(node)
    else:
        body = NotationRules(style, root.layout.before_separator, context.text).body(node)
    with limits.charged():
        context.has_judges |= any(map(is_loose, node.reachable()))

    def passes(text: str) -> bool:
        try:
            return not recognizer.problem(json.dumps(value_of([style.read(text, 0)[0]], [node])))
        except ValueError:
            return False

    symbol = rules.build(body)
    return context.judged(symbol, passes) if is_loose(node) or recognizer.needs_proof() else symbol
