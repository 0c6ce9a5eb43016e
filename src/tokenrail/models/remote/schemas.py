"""A JSON Schema as other servers take it."""

import json
from typing import Any

from tokenrail.convert.keywords import QUOTE_KEYWORD, TYPE_KEYWORD
from tokenrail.convert.subschemas import subschemas
from tokenrail.types.constraints import JsonSchema

# The key under which a value that is no object is asked for.
WRAPPER_KEY = "value"
# What OpenAI's strict mode takes. Any other keyword that narrows a value is left to the judge.
_STRICT_KEYWORDS = frozenset(
    [
        *("type", "description", "title", "enum", "const", "anyOf", "$ref", "$defs"),
        *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
        *("pattern", "format", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    ]
)
_STRICT_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
)
# Without one of these, strict mode would forbid values that the schema allows.
_WIDENING_KEYWORDS = ("allOf", "patternProperties", "prefixItems", "if", "dependentSchemas")


class _NotStrict(Exception):
    """Strict mode cannot express a part of the schema."""


def standard_schema(schema: JsonSchema) -> dict[str, Any]:
    """The schema without tokenrail's own keywords."""
    root = json.loads(schema.source)
    for part in list(subschemas(root)):
        part.pop(QUOTE_KEYWORD, None)
        facts = part.pop(TYPE_KEYWORD, None)
        if schema.is_of_type and facts and facts.get("type") == "str" and "pattern" in facts:
            part.setdefault("pattern", facts["pattern"])
    return root if isinstance(root, dict) else {}


def is_object(root: dict[str, Any]) -> bool:
    """Whether every value is an object, as OpenAI's API asks of a whole answer."""
    return _resolved(root).get("type") == "object"


def wrapped(root: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object whose one value obeys `root`."""
    inner = dict(root)
    staying = {key: inner.pop(key) for key in ("$schema", "$defs", "definitions") if key in inner}
    for part in subschemas(root):
        target = part.get("$ref")
        if isinstance(target, str) and not target.startswith(("#/$defs/", "#/definitions/")):
            part["$ref"] = target.replace("#", f"#/properties/{WRAPPER_KEY}", 1)
    outer = {"type": "object", "properties": {WRAPPER_KEY: inner}, "required": [WRAPPER_KEY]}
    return outer | {"additionalProperties": False} | staying


def strict_schema(root: dict[str, Any]) -> dict[str, Any] | None:
    """An object's schema in OpenAI's strict subset, or None if that would change its meaning."""
    try:
        return _strict(_resolved(root))
    except _NotStrict:
        return None


def _resolved(root: dict[str, Any]) -> dict[str, Any]:
    """pydantic describes a recursive class by a reference at the top."""
    name = str(root.get("$ref", "")).removeprefix("#/$defs/")
    target = root.get("$defs", {}).get(name)
    return target | {"$defs": root["$defs"]} if isinstance(target, dict) else root


def _strict(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict) or any(key in schema for key in _WIDENING_KEYWORDS):
        raise _NotStrict
    if "$ref" in schema:
        if not (schema["$ref"] == "#" or schema["$ref"].startswith("#/$defs/")):
            raise _NotStrict
        # A reference may have nothing beside it.
        reference, said = {"$ref": schema["$ref"]}, schema.get("description")
        return {"anyOf": [reference], "description": said} if said else reference
    strict = {key: value for key, value in schema.items() if key in _STRICT_KEYWORDS}
    if strict.get("format") not in _STRICT_FORMATS:
        strict.pop("format", None)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        strict["anyOf"] = list(map(_strict, options))
    elif not schema.keys() & {"type", "enum", "const"}:
        raise _NotStrict
    if "$defs" in schema:
        strict["$defs"] = {name: _strict(each) for name, each in schema["$defs"].items()}
    if "array" in _types(schema):
        strict["items"] = _strict(schema.get("items"))
    if "object" in _types(schema):
        strict |= _strict_object(schema)
    if schema.get("default") is not None:
        # The model has to write every field, so it must know what stands for none.
        default = f"Default: {json.dumps(schema['default'], ensure_ascii=False)}"
        strict["description"] = " ".join(filter(None, [schema.get("description"), default]))
    return strict


def _strict_object(schema: dict[str, Any]) -> dict[str, Any]:
    """Strict mode has every key required, and no others."""
    if "properties" not in schema or schema.get("additionalProperties", False) is not False:
        raise _NotStrict
    properties = {name: each for name, each in schema["properties"].items() if each is not False}
    required = set(schema.get("required", ()))
    optional = [each for name, each in properties.items() if name not in required]
    # A field with no way to say "none" would have to be made up.
    if required - properties.keys() or not all(map(_can_be_empty, optional)):
        raise _NotStrict
    return {
        "properties": {name: _strict(each) for name, each in properties.items()},
        "required": list(properties),
        "additionalProperties": False,
    }


def _can_be_empty(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    is_list = "array" in _types(schema) and not schema.get("minItems")
    has_default = schema.get("default") is not None
    may_be_null = "null" in _types(schema) or any(map(_can_be_empty, schema.get("anyOf", ())))
    return is_list or has_default or may_be_null


def _types(schema: dict[str, Any]) -> list[str]:
    types = schema.get("type", [])
    return types if isinstance(types, list) else [types]
