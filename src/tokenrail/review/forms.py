"""What the page must know of a schema to let a person edit a record: a *form* for each value."""

import json
from typing import Any

from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import alternatives_of, options_of
from tokenrail.grammar.schema.scalars import String
from tokenrail.grammar.schema.text_fields import may_be
from tokenrail.types.constraints import JsonSchema

_TYPES = {
    type(None): "null",
    bool: "boolean",
    # The next record may have a fraction where all so far had none.
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def forms_of(schema: JsonSchema) -> list[dict[str, Any]]:
    """The record's form first. A form names others by their index, as a schema may be recursive."""
    nodes = [root_of(schema.for_generation())]
    indices = {nodes[0]: 0}

    def index_of(node: Node) -> int:
        if node not in indices:
            indices[node] = len(nodes)
            nodes.append(node)
        return indices[node]

    forms = []
    for node in nodes:
        form = _scalar_form(node)
        # Of a union, it is the first kind of object or list that a person can add.
        for shape in reversed(node.live_shapes):
            if isinstance(shape, Array):
                form["first"] = [index_of(item) for item in shape.first]
                form["item"] = index_of(shape.rest)
            elif isinstance(shape, Object):
                form["fields"] = [
                    {"key": key, "form": index_of(member), "isRequired": at in shape.required}
                    for key, at in shape.indices.items()
                    if (member := shape.node(at)).example() is not None
                ]
        form["isUnion"] = sum(isinstance(shape, Object) for shape in node.live_shapes) > 1
        forms.append(form)
    return forms


def _scalar_form(node: Node) -> dict[str, Any]:
    types = [name for name in dict.fromkeys(_TYPES.values()) if may_be(node, name)]
    atoms = [atom for atoms in alternatives_of(node) for atom in atoms]
    facts = [node.normaliser.document.facts_of(atom) or atom for atom in atoms]
    # A Decimal may be written as a string, but not as any string.
    if "number" in types and any(each.get("type") == "numeral" for each in facts):
        types = [name for name in types if name != "string"]
    strings = [shape for shape in node.live_shapes if isinstance(shape, String)]
    options = [value for value, _ in options_of(node) if value is not None]
    return {
        "types": types,
        "options": [json.dumps(value) for value in options],
        "isQuote": bool(strings) and all(shape.is_quote for shape in strings),
        "isDate": any(each.get("format") == "date" for each in facts),
        "isInteger": _is_integer(atoms),
    }


def _is_integer(atoms: list[dict]) -> bool:
    given = [atom.get("type") for atom in atoms]
    names = {name for each in given for name in (each if isinstance(each, list) else [each])}
    return "integer" in names and "number" not in names


def widen(schema: dict[str, Any], value: Any) -> None:
    """Change a JSON Schema in place so that it describes `value` too. It starts as `{}`."""
    # A field that has only ever been null may have any type.
    if value is None:
        return
    types = schema.setdefault("type", ["null"])
    if _TYPES[type(value)] not in types:
        types.append(_TYPES[type(value)])
    if isinstance(value, dict):
        for key, member in value.items():
            widen(schema.setdefault("properties", {}).setdefault(key, {}), member)
    elif isinstance(value, list):
        for item in value:
            widen(schema.setdefault("items", {}), item)
