"""A JSON Schema for what pydantic accepts, which pydantic's own schema only comes near.

What JSON Schema cannot say of a string or a number goes into one keyword, as plain facts.
grammar/schema/pydantic_types.py turns those into masks.
"""

import datetime
import functools
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from tokenrail.convert.keywords import TYPE_KEYWORD

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_LIMITS = (*_BOUNDS, "multiple_of", "max_digits", "decimal_places")
# The core schemas of strings and numbers, and what else counts of each.
_FACTS = {
    **dict.fromkeys(["int", "float", "decimal", "fraction", "timedelta"], ()),
    **dict.fromkeys(["date", "time", "datetime"], ("tz_constraint",)),
    **dict.fromkeys(["url", "multi-host-url"], ("allowed_schemes", "host_required")),
    "complex": (),
    "uuid": ("version",),
    "bytes": (),
    "str": ("strip_whitespace", "ascii_only", "regex_engine"),
}
# Types that pydantic checks with a function, and tells apart by their format alone.
_FORMATS = {"email", "name-email", "regex", "zoneinfo", "base64", "base64url", "fraction"}
_FORMATS |= {f"ipv{v}{kind}" for v in ("4", "6", "any") for kind in ("network", "interface")}
_FORMATS |= {"ipvanyaddress"}
_DATA = ("default", "examples", "const", "enum", TYPE_KEYWORD)
_MAPS = ("properties", "$defs")
_AS_TEXT = {"is_text": True}
_HOUR = datetime.timedelta(hours=1)


def schema_of(adapter: pydantic.TypeAdapter) -> dict[str, Any]:
    """The JSON Schema of what the adapter's type accepts."""
    root = adapter.json_schema(schema_generator=_Generator)
    for schema in list(_schemas_in(root)):
        _settle_facts(schema)
    for schema in list(_schemas_in(root)):
        if "propertyNames" in schema:
            schema["propertyNames"] = _as_key(schema["propertyNames"], root.get("$defs", {}))
    return root


class _Generator(GenerateJsonSchema):
    """pydantic's generator of schemas, made to record the facts of strings and numbers.

    It leaves a limit beside the keyword, where pydantic puts those that follow a validator.
    """

    def build_schema_type_to_method(self) -> Any:
        methods = super().build_schema_type_to_method()
        return {
            name: functools.partial(self._with_facts, method) if name in _FACTS else method
            for name, method in methods.items()
        }

    def _with_facts(self, describe: Callable[[Any], dict], schema: Any) -> dict:
        described, name = describe(schema), schema["type"]
        facts = {key: schema[key] for key in _FACTS[name] if key in schema}
        described[TYPE_KEYWORD] = {"type": name, **facts}
        limits = {key: schema[key] for key in _LIMITS if key in schema} | _now(schema)
        described |= pydantic_core.to_jsonable_python(limits)
        if name in ("str", "bytes"):
            self._add_text_settings(described, schema)
        return described

    def function_after_schema(self, schema: Any) -> Any:
        described = super().function_after_schema(schema)
        owner = getattr(schema["function"]["function"], "__self__", None)
        name = getattr(owner, "__name__", None)
        if name == "ByteSize" and "anyOf" in described:
            described["anyOf"][0] = {"type": "string", TYPE_KEYWORD: {"type": "byte-size"}}
        elif name == "PaymentCardNumber":
            described[TYPE_KEYWORD] = {"type": "card"}
        return described

    def _add_text_settings(self, described: dict, schema: Any) -> None:
        config, facts = self._config.config_dict, described[TYPE_KEYWORD]
        if schema["type"] == "bytes":
            facts["encoding"] = config.get("val_json_bytes", "utf8")
            # Its format says how it is written out, not how it is read.
            described.pop("format", None)
            return
        for name in ("strip_whitespace", "regex_engine"):
            if setting := config.get(name) or config.get(f"str_{name}"):
                facts.setdefault(name, setting)
        for name, keyword in (("str_min_length", "minLength"), ("str_max_length", "maxLength")):
            if config.get(name) is not None:
                described.setdefault(keyword, config.get(name))
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            facts |= {"regex_engine": "python-re", "flags": pattern.flags}

    def chain_schema(self, schema: Any) -> Any:
        """Add a pattern that follows a validator. It is a later step, which pydantic leaves out."""
        described = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            if (inner := step.get("schema", {})).get("type") == "str" and "pattern" in inner:
                described |= self.generate_inner(inner)
        return described

    def dict_schema(self, schema: Any) -> Any:
        described = super().dict_schema(schema)
        if "keys_schema" in schema:
            for values in described.pop("patternProperties", {}).values():
                described["additionalProperties"] = values
            described["propertyNames"] = self.generate_inner(schema["keys_schema"])
        return described

    counter_schema = ordered_dict_schema = dict_schema

    def tagged_union_schema(self, schema: Any) -> Any:
        """Require the tag even where it has a default, as it chooses the class."""
        described = super().tagged_union_schema(schema)
        tag = described.pop("discriminator", {}).get("propertyName", schema["discriminator"])
        if "oneOf" in described:
            described["anyOf"] = described.pop("oneOf")
        return described | ({"required": [tag]} if isinstance(tag, str) else {})

    def model_fields_schema(self, schema: Any) -> Any:
        described = super().model_fields_schema(schema)
        for name, field in schema["fields"].items():
            alias = field.get("validation_alias")
            paths = [alias] if alias and not isinstance(alias[0], list) else alias or []
            is_nested = paths and all(isinstance(each, list) and len(each) > 1 for each in paths)
            if is_nested and name in described["properties"]:
                _move(described, name, paths[0])
        return described


def _now(schema: Any) -> dict[str, Any]:
    """Past or future as a bound. It moves by the hour, so that the schema is seldom compiled."""
    if "now_op" not in schema:
        return {}
    is_past = schema["now_op"] == "past"
    if schema["type"] == "date":
        return {"lt" if is_past else "gt": datetime.date.today()}
    hour = datetime.datetime.now().astimezone().replace(minute=0, second=0, microsecond=0)
    return {"lt": hour} if is_past else {"gt": hour + 2 * _HOUR}


def _move(described: dict, name: str, path: list[str | int]) -> None:
    """Put a field where its `AliasPath` looks for it."""
    schema, required = described["properties"].pop(name), described.get("required", [])
    for step in reversed(path[1:]):
        if isinstance(step, str):
            schema = {"type": "object", "properties": {step: schema}, "required": [step]}
        elif step >= 0:
            schema = {"type": "array", "prefixItems": [{}] * step + [schema], "minItems": step + 1}
        else:
            schema = {"type": "array", "items": schema, "minItems": -step}
    described["properties"].setdefault(path[0], {}).setdefault("allOf", []).append(schema)
    if name in required:
        required[:] = dict.fromkeys(path[0] if each == name else each for each in required)


def _schemas_in(schema: Any) -> Iterator[dict]:
    if isinstance(schema, list):
        for part in schema:
            yield from _schemas_in(part)
    elif isinstance(schema, dict):
        yield schema
        for key, child in schema.items():
            if key not in _DATA:
                yield from _schemas_in(list(child.values()) if key in _MAPS else child)


def _settle_facts(schema: dict) -> None:
    """Turn a schema's facts into JSON Schema's own keywords, where those say the same."""
    facts = schema.pop(TYPE_KEYWORD, {"type": "str"} if schema.get("type") == "string" else None)
    if facts is None:
        return
    limits = {name: schema.pop(name) for name in _LIMITS if name in schema}
    if schema.get("format") in _FORMATS:
        facts = {"type": schema["format"]}
    elif "contentSchema" in schema:
        facts = {"type": "json"}
    if facts["type"] in ("int", "float"):
        schema |= _as_keywords(limits)
    elif facts["type"] in ("decimal", "fraction") and "anyOf" in schema:
        digits = {name: limits[name] for name in ("max_digits", "decimal_places") if name in limits}
        number = {"type": "number", **_as_keywords(limits), TYPE_KEYWORD: facts | digits}
        if limits or facts["type"] == "decimal":
            facts = {
                "type": "numeral",
                "number": number | {TYPE_KEYWORD: facts | digits | _AS_TEXT},
            }
        schema["anyOf"] = [number, {"type": "string", TYPE_KEYWORD: facts}]
    elif schema.get("type") == "string":
        _settle_string(schema, facts | limits)


def _settle_string(schema: dict, facts: dict) -> None:
    if facts["type"] == "str":
        if "pattern" not in schema and not schema.get("minLength"):
            facts.pop("strip_whitespace", None)
        if "pattern" in schema and _is_readable(schema["pattern"], facts.get("regex_engine")):
            facts["pattern"] = schema.pop("pattern")
        elif not (facts.get("strip_whitespace") or facts.get("ascii_only")):
            return
    elif "format" in schema:
        # As a keyword it would be asserted, and the standard's formats are not pydantic's.
        facts["format"] = schema.pop("format")
    if facts.get("encoding", "utf8") != "utf8" or facts["type"].startswith("base64"):
        facts["bytes"] = [schema.pop("minLength", 0), schema.pop("maxLength", None)]
    elif facts["type"] == "bytes" and "maxLength" not in schema:
        return
    schema[TYPE_KEYWORD] = facts


def _is_readable(pattern: str, engine: Any) -> bool:
    """Whether pydantic can compile the pattern.

    One from `json_schema_extra` may fail, and then stays JSON Schema's own keyword.
    """
    try:
        pydantic_core.SchemaValidator(
            pydantic_core.core_schema.str_schema(pattern=pattern, regex_engine=engine)
        )
    except (pydantic_core.SchemaError, re.error):
        return False
    return True


def _as_keywords(limits: dict[str, Any]) -> dict[str, Any]:
    keywords = {}
    for name, keyword in (*_BOUNDS.items(), ("multiple_of", "multipleOf")):
        if isinstance(value := limits.get(name), str):
            value = _as_number(value, math.inf if name[0] == "g" else -math.inf)
        if value is not None and math.isfinite(value):
            keywords[keyword] = value
    return keywords


def _as_number(text: str, inward: float) -> int | float:
    """The int or float nearest to a bound that lets no more through than the bound does."""
    top, _, bottom = text.partition("/")
    exact = Decimal(top) / Decimal(bottom) if bottom else Decimal(top)
    if exact.is_finite() and exact == exact.to_integral_value():
        return int(exact)
    nearest = float(exact)
    return nearest if Decimal(repr(nearest)) == exact else math.nextafter(nearest, inward)


def _as_key(schema: Any, definitions: dict[str, Any], depth: int = 0) -> Any:
    """The strings that pydantic reads as values of `schema`, where they are an object's keys."""
    if not isinstance(schema, dict) or depth > len(definitions) + 1:
        return schema is True
    if "$ref" in schema:
        target = definitions.get(schema["$ref"].rpartition("/")[2], False)
        return _as_key(target, definitions, depth + 1)
    if "anyOf" in schema:
        return {"anyOf": [_as_key(option, definitions, depth) for option in schema["anyOf"]]}
    if "enum" in schema or "const" in schema:
        values = schema.get("enum", [schema.get("const")])
        # An Enum, which is among the definitions, reads a number from text. A Literal does not.
        keys = [str(v) for v in values if isinstance(v, str) or (depth and type(v) in (int, float))]
        return {"enum": keys} if keys else False
    if schema.get("type") in ("integer", "number"):
        return {"type": "string", TYPE_KEYWORD: {"type": "numeral", "number": schema}}
    if schema.get("type") == "boolean":
        return {"enum": ["true", "false"]}
    return schema if schema.get("type", "string") == "string" else False
