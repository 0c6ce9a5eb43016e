"""Which parts of a JSON Schema are schemas, as against data and the names of properties."""

from collections.abc import Iterator
from typing import Any

from tokenrail.convert.keywords import TYPE_KEYWORD

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DATA_KEYWORDS = frozenset(["enum", "const", "default", "examples", "example", TYPE_KEYWORD])
# The keys of their objects are names, and not keywords.
_MAP_KEYWORDS = frozenset(
    [
        *("properties", "patternProperties", "definitions", "$defs"),
        *("dependencies", "dependentSchemas", "dependentRequired"),
    ]
)
_APPLICATORS = _MAP_KEYWORDS | {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}

# An object or an array, and a key or an index in it.
Place = tuple[Any, str | int]


def walk(root: Any, is_standard_only: bool = False) -> Iterator[tuple[Any, Place | None, bool]]:
    """Each object and array that is not data, its parent and key, and whether it is a schema.

    What stands under an unknown keyword counts too, unless `is_standard_only`.
    """
    pending: list[tuple[Any, Place | None, bool]] = [(root, None, True)]
    for part, place, is_schema in pending:
        if isinstance(part, dict):
            yield part, place, is_schema
            for key, child in part.items():
                if not isinstance(child, dict | list):
                    continue
                is_left_out = key not in _APPLICATORS if is_standard_only else key in DATA_KEYWORDS
                if not (is_schema and is_left_out):
                    pending.append((child, (part, key), not (is_schema and key in _MAP_KEYWORDS)))
        elif isinstance(part, list):
            yield part, place, False
            pending += [(child, (part, index), True) for index, child in enumerate(part)]


def subschemas(root: Any) -> list[dict]:
    """The schemas that may apply to a value or its parts, `root` among them."""
    standard = [part for part, _, is_schema in walk(root, is_standard_only=True) if is_schema]
    if not any(keyword in schema for schema in standard for keyword in REFERENCES):
        return standard
    # A reference may lead under any keyword, as to OpenAPI's `components`.
    return [part for part, _, is_schema in walk(root) if is_schema]
