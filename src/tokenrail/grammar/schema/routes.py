"""Bounds on the validator's work, which can be neither counted nor interrupted.

References and combinators can lead to one subschema by many routes, and their number can double at
each level. To say whether a value is valid, jsonschema-rs may take every route that is not
recursive. To say why it is not, it takes the recursive ones too.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tokenrail.convert.subschemas import REFERENCES
from tokenrail.grammar.schema.validator import Schema
from tokenrail.pacing import checkpoint

# The visits to a schema with a part of the value that an explanation may make.
_MOST_VISITS = 1_000_000
_ON_THE_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_BY_KEY = ("dependencies", "dependentSchemas")
_ON_ANY_MEMBER = ("additionalProperties", "unevaluatedProperties")
_ON_ANY_ITEM = ("items", "additionalItems", "unevaluatedItems", "contains")

_Target = Callable[[dict, str], Schema | None]


def most_routes(root: Schema, target: _Target) -> int:
    """An upper bound on the routes to any one part of any value, with no recursive one counted."""
    routes: dict[int, int] = {}
    # A schema comes up twice: to list its subschemas, and then to add up their routes.
    pending: list[tuple[Schema, tuple[list[Schema], list[Schema]] | None]] = [(root, None)]
    while pending:
        schema, subschemas = pending.pop()
        if subschemas:
            together, apart = ([routes.get(id(each), 0) for each in part] for part in subschemas)
            routes[id(schema)] = max(1, sum(together) + max(apart, default=0))
        elif isinstance(schema, dict) and id(schema) not in routes:
            checkpoint()
            routes[id(schema)] = 0
            subschemas = _subschemas(schema, target)
            pending.append((schema, subschemas))
            pending += [(each, None) for part in subschemas for each in part]
    return routes.get(id(root), 1)


def depth_of(value: Any) -> int:
    """How many arrays and objects lie around the innermost part of `value`."""
    depth, level = -1, [value]
    while level:
        checkpoint(1 + len(level) // 16)
        containers = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        depth, level = depth + 1, [part for container in containers for part in container]
    return depth


def _subschemas(schema: dict, target: _Target) -> tuple[list[Schema], list[Schema]]:
    """The subschemas that may all apply to one value, and those of which only one does."""
    together = [target(schema, name) for name in REFERENCES if isinstance(schema.get(name), str)]
    for keyword in schema.keys() & {*_ON_THE_VALUE, "contains"}:
        together += _as_list(schema[keyword])
    for keyword in schema.keys() & {*_BY_KEY, "patternProperties"}:
        together += _as_dict(schema[keyword]).values()
    apart = list(_as_dict(schema.get("properties")).values())
    for keyword in schema.keys() & {"prefixItems", *_ON_ANY_ITEM, *_ON_ANY_MEMBER} - {"contains"}:
        apart += _as_list(schema[keyword])
    return together, apart


def is_quick_to_explain(root: Schema, value: Any, target: _Target) -> bool:
    """Whether the routes to the parts of `value` are so few that the validator may take all."""
    visits: dict[tuple[int, int], int] = {}
    # As in `most_routes`, each pair of a schema and a part comes up twice.
    pending: list[tuple[Schema, Any, list[tuple[Schema, Any]] | None]] = [(root, value, None)]
    while pending:
        schema, part, applied = pending.pop()
        key = id(schema), id(part)
        if applied is not None:
            visits[key] = 1 + sum(visits.get((id(each), id(to)), 1) for each, to in applied)
            if visits[key] > _MOST_VISITS:
                return False
        elif isinstance(schema, dict) and key not in visits:
            visits[key] = 0
            names = [name for name in REFERENCES if isinstance(schema.get(name), str)]
            # A reference that only the validator can follow may lead anywhere.
            targets = [target(schema, name) for name in names]
            applied = [(root if each is None else each, part) for each in targets]
            applied += _applied(schema, part)
            checkpoint(1 + len(applied) // 8)
            pending.append((schema, part, applied))
            pending += [(each, to, None) for each, to in applied]
    return True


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
