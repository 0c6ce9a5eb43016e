"""Hand a Decimal's digits to pydantic as text, as it reads a JSON number as a float first."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from tokenrail.convert.keywords import TYPE_KEYWORD
from tokenrail.convert.subschemas import subschemas

_EXACT_TYPES = ("decimal", "fraction")


class _Numeral(float):
    """A JSON number, kept as its text."""

    text: str


def _numeral(text: str) -> _Numeral:
    numeral = _Numeral(text)
    numeral.text = text
    return numeral


@functools.lru_cache(maxsize=256)
def _has_exact_numbers(source: str) -> bool:
    facts = (schema.get(TYPE_KEYWORD, {}) for schema in subschemas(json.loads(source)))
    return any(each.get("type") in _EXACT_TYPES for each in facts)


def with_decimals_as_text(text: str, source: str) -> str:
    """The JSON text, with each number that is to become a Decimal or a Fraction quoted.

    `source` is the schema of a type, which `text` satisfies.
    """
    if not _has_exact_numbers(source):
        return text
    root = json.loads(source)
    return json.dumps(
        _quoted(json.loads(text, parse_float=_numeral), [root], root.get("$defs", {}))
    )


def _quoted(value: Any, schemas: list[Any], definitions: dict[str, Any]) -> Any:
    options = [option for schema in schemas for option in _options(schema, definitions, ())]
    if isinstance(value, _Numeral):
        # Where a float or a plain string would do too, pydantic's own choice stands.
        rivals = [each for each in options if each.get("type") in ("number", "string")]
        facts = [each.get(TYPE_KEYWORD, {}).get("type") for each in rivals]
        is_exact = any(name in _EXACT_TYPES for name in facts) and None not in facts
        return value.text if is_exact else value
    if isinstance(value, dict):
        options = [option for option in options if _has_tags_of(option, value)]
        return {
            key: _quoted(member, [_member(each, key) for each in options], definitions)
            for key, member in value.items()
        }
    if isinstance(value, list):
        return [
            _quoted(item, [_item(each, index) for each in options], definitions)
            for index, item in enumerate(value)
        ]
    return value


def _options(schema: Any, definitions: dict[str, Any], names: tuple[str, ...]) -> Iterator[dict]:
    if not isinstance(schema, dict):
        return
    yield schema
    if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in names:
        yield from _options(definitions.get(name), definitions, (*names, name))
    for part in (*schema.get("anyOf", ()), *schema.get("allOf", ())):
        yield from _options(part, definitions, names)


def _has_tags_of(schema: dict, value: dict) -> bool:
    """Whether an object has the constants by which a union knows this schema."""
    members = schema.get("properties", {})
    tags = [key for key in value if isinstance(members.get(key), dict) and "const" in members[key]]
    return all(members[key]["const"] == value[key] for key in tags)


def _member(schema: dict, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _item(schema: dict, index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")
