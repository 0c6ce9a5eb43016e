"""Push a `not` one level into a schema: each way to break it becomes an option of an `anyOf`."""

import itertools
from collections.abc import Iterator

from tokenrail.convert.subschemas import REFERENCES
from tokenrail.grammar.regex import ecma
from tokenrail.grammar.schema import atoms, formats
from tokenrail.grammar.schema.atoms import Extra
from tokenrail.grammar.schema.document import Check, Document
from tokenrail.grammar.schema.validator import Schema
from tokenrail.pacing import checkpoint

_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_CHECKED = {
    "object": (
        "patternProperties",
        "additionalProperties",
        "propertyNames",
        "unevaluatedProperties",
    ),
    "array": ("unevaluatedItems",),
}
_MOST_PAIRED_OPTIONS = 12


def ways_to_break(schema: dict, document: Document) -> Iterator[Schema]:
    def checked(type_names: str | list[str] | None, keyword: str) -> dict:
        return {"type": type_names, Extra.CHECK: Check(document, {"not": schema}, schema, keyword)}

    for keyword in REFERENCES:
        if keyword in schema:
            target = document.target(schema, keyword)
            yield checked(None, keyword) if target is None else {"not": target}
            if document.draft <= 7:
                return
    if (types := atoms.types_of(schema)) != atoms.ALL_TYPES:
        yield {Extra.TYPES: atoms.ALL_TYPES & ~types}
    if (listed := atoms.listed_values([schema])) is not None:
        if any(isinstance(value, list | dict) for value in listed.values()):
            yield checked(["array", "object"], "enum" if "enum" in schema else "const")
            yield {Extra.TYPES: atoms.SCALAR, Extra.EXCLUDED: list(listed.values())}
        else:
            yield {Extra.EXCLUDED: list(listed.values())}
    for noun, type_name in _COUNTED.items():
        low, high = atoms.counts([schema], noun)
        if low:
            yield {"type": type_name, f"max{noun}": low - 1}
        if high is not None:
            yield {"type": type_name, f"min{noun}": high + 1}
    for is_lower, bound, is_exclusive in atoms.bounds(schema):
        keywords = ("exclusiveMaximum", "maximum") if is_lower else ("exclusiveMinimum", "minimum")
        yield {"type": "number", keywords[is_exclusive]: bound}
    if "multipleOf" in schema:
        yield {"type": "number", Extra.NOT_MULTIPLE: (schema["multipleOf"], schema)}
    if "pattern" in schema:
        term = ecma.parse(schema["pattern"])
        yield {"type": "string", Extra.NOT_PATTERN: term} if term else checked("string", "pattern")
    if formats.format_named(schema.get("format")):
        yield checked("string", "format")
    first, rest = atoms.item_schemas(schema)
    if first and rest is not None:
        yield {**checked("array", "items"), "minItems": len(first) + 1}
    if schema.get("uniqueItems"):
        yield checked("array", "uniqueItems")
    for type_name, keywords_of_type in _CHECKED.items():
        for keyword in keywords_of_type:
            if schema.get(keyword, True) not in (True, {}):
                yield checked(type_name, keyword)
    yield from _ways_to_break_members(schema)
    yield from _ways_to_break_combinators(schema)
    if len(schema.get("oneOf", ())) > _MOST_PAIRED_OPTIONS:
        yield checked(None, "oneOf")


def _ways_to_break_members(schema: dict) -> Iterator[Schema]:
    for name in schema.get("required", ()):
        yield {"type": "object", "properties": {name: False}}
    for name, member in schema.get("properties", {}).items():
        yield {"type": "object", "required": [name], "properties": {name: {"not": member}}}
    for name, needed in atoms.dependencies(schema):
        yield {"type": "object", "required": [name], "not": needed}
    first, rest = atoms.item_schemas(schema)
    for index, item in enumerate(first):
        checkpoint(index // 64)
        yield {
            "type": "array",
            "minItems": index + 1,
            "prefixItems": [True] * index + [{"not": item}],
        }
    if rest is not None and not first:
        yield {"type": "array", "contains": {"not": rest}}
    if "contains" in schema:
        counted = {"type": "array", "contains": schema["contains"]}
        if least := schema.get("minContains", 1):
            yield {**counted, "minContains": 0, "maxContains": least - 1}
        if "maxContains" in schema:
            yield {**counted, "minContains": schema["maxContains"] + 1}


def _ways_to_break_combinators(schema: dict) -> Iterator[Schema]:
    for part in schema.get("allOf", ()):
        yield {"not": part}
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            yield {"allOf": [{"not": option} for option in schema[keyword]]}
    if len(options := schema.get("oneOf", ())) <= _MOST_PAIRED_OPTIONS:
        for pair in itertools.combinations(options, 2):
            yield {"allOf": list(pair)}
    if "not" in schema:
        yield schema["not"]
    if "if" in schema:
        yield {"allOf": [schema["if"], {"not": schema.get("then", True)}]}
        yield {"allOf": [{"not": schema["if"]}, {"not": schema.get("else", True)}]}
