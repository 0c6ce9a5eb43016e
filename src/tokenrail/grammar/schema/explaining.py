"""Whether the validator can be asked why a value is invalid.

To say whether it is valid, jsonschema-rs follows a reference once for each part of the value. To
say why not, it follows every route there, and their number can double at each level.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tokenrail.convert.subschemas import REFERENCES
from tokenrail.grammar.schema.validator import Schema

# The visits to a schema with a part of the value that an explanation may make.
_MOST_VISITS = 100_000
_ON_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_BY_KEY = ("dependencies", "dependentSchemas")
_ON_ANY_MEMBER = ("additionalProperties", "unevaluatedProperties")
_ON_ANY_ITEM = ("items", "additionalItems", "unevaluatedItems", "contains")

_Target = Callable[[dict, str], Schema | None]


def is_quick_to_explain(root: Schema, value: Any, target: _Target) -> bool:
    """Walks the routes that the validator would, until they are too many."""
    pending, visits = [(root, value)], 0
    targets: dict[tuple[int, str], Schema] = {}
    while pending and visits + len(pending) <= _MOST_VISITS:
        schema, part = pending.pop()
        visits += 1
        if not isinstance(schema, dict):
            continue
        for keyword in REFERENCES:
            if isinstance(schema.get(keyword), str):
                if (key := (id(schema), keyword)) not in targets:
                    # One that only the validator can follow may lead anywhere.
                    found = target(schema, keyword)
                    targets[key] = root if found is None else found
                pending.append((targets[key], part))
        pending += _applied(schema, part)
    return not pending


def _applied(schema: dict, value: Any) -> Iterator[tuple[Schema, Any]]:
    """Each subschema that may be applied, with the part of `value` that it is applied to."""
    for keyword in schema.keys() & _ON_THE_VALUE:
        yield from ((each, value) for each in _as_list(schema[keyword]))
    if isinstance(value, dict):
        for keyword in _BY_KEY:
            yield from ((each, value) for each in _as_dict(schema.get(keyword)).values())
        declared = _as_dict(schema.get("properties"))
        patterned = list(_as_dict(schema.get("patternProperties")).values())
        others = [schema[keyword] for keyword in _ON_ANY_MEMBER if keyword in schema]
        for name, member in value.items():
            applying = [declared[name]] if name in declared else others
            yield from ((each, member) for each in applying + patterned)
    elif isinstance(value, list):
        for keyword in schema.keys() & {"prefixItems", *_ON_ANY_ITEM}:
            inner = schema[keyword]
            schemas = inner if isinstance(inner, list) else [inner] * len(value)
            yield from zip(schemas, value, strict=False)


def _as_list(schemas: Any) -> list[Schema]:
    return schemas if isinstance(schemas, list) else [schemas]


def _as_dict(schemas: Any) -> dict[str, Schema]:
    return schemas if isinstance(schemas, dict) else {}
