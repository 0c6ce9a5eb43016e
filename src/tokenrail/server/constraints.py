"""Every spelling of a constraint in a request. A string is always the text itself, never a file."""

from typing import Any

from tokenrail.server.errors import Refusal
from tokenrail.types.constraints import KINDS, Constraint, JsonSchema

_ANY_OBJECT = {"type": "object"}
_FORMAT_KEYS = {
    "json": ("json", "schema"),
    "regex": ("regex", "regex"),
    "ebnf": ("grammar", "ebnf"),
}
_CONSTRAINT_KEYS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_OPTIONS = (
    "disable_any_whitespace",
    "whitespace",
    "backend",
    "disable_fallback",
    "undeclared_keys",
    "disable_additional_properties",
    "key_order",
)


def _of_response_format(given: dict[str, Any], name: str) -> list[tuple[str, Any]]:
    kind = str(given.get("type"))
    if kind == "text":
        return []
    if kind == "structural_tag":
        return [(kind, given)]
    if kind == "json_object":
        return [("json", given.get("schema", _ANY_OBJECT))]
    if kind == "json_schema":
        wrapper = given.get("json_schema")
        if not isinstance(wrapper, dict):
            raise Refusal(
                "response_format of type json_schema needs a json_schema object.", "response_format"
            )
        # Older TensorRT-LLM clients put the schema itself here.
        return [("json", wrapper.get("schema", _ANY_OBJECT if "name" in wrapper else wrapper))]
    if kind not in _FORMAT_KEYS:
        raise Refusal(
            f"{name} of type {kind!r} is not supported. Use text, json_object, "
            "json_schema, json, regex, ebnf or structural_tag.",
            name,
        )
    return [(_FORMAT_KEYS[kind][0], given.get(_FORMAT_KEYS[kind][1]))]


def constraint_of(
    response_format: dict[str, Any] | None,
    structured_outputs: dict[str, Any] | None,
    guided: list[tuple[str, Any]],
    format_name: str,
) -> Constraint | None:
    """The request's one constraint, if any, in whichever spelling it has.

    `guided` has the kind and the value of each field that holds one constraint. `format_name` is
    what the client calls `response_format`.
    """
    found = [(kind, value) for kind, value in guided if value is not None]
    found += (
        _of_response_format(response_format, format_name) if response_format is not None else []
    )
    options = {
        k: v
        for k, v in (structured_outputs or {}).items()
        if v is not None and (v is not False or k in ("json", "undeclared_keys"))
    }
    for key in options.keys() - {*_CONSTRAINT_KEYS, *_OPTIONS}:
        raise Refusal(
            f"structured_outputs.{key} is not supported. Remove it.", "structured_outputs"
        )
    named = [(kind, options[kind]) for kind in _CONSTRAINT_KEYS if kind in options]
    if structured_outputs is not None and not named and not found:
        raise Refusal(
            f"structured_outputs needs one of: {', '.join(_CONSTRAINT_KEYS)}.", "structured_outputs"
        )
    found += named
    if len(found) > 1:
        raise Refusal("The request has more than one constraint. Keep one.", "structured_outputs")
    if not found:
        return None
    kind, value = found[0]
    if kind == "choice" and not isinstance(value, list):
        raise Refusal("choice must be a list of strings.", "structured_outputs")
    if kind not in ("json", "json_object"):
        return KINDS[kind](value)
    whitespace = "spaced" if options.get("disable_any_whitespace") else options.get("whitespace")
    is_closed = options.get("disable_additional_properties")
    return JsonSchema(
        _ANY_OBJECT if kind == "json_object" else value,
        whitespace=whitespace,
        undeclared_keys=False if is_closed else options.get("undeclared_keys"),
        key_order=options.get("key_order", "schema"),
    )
