"""What is really wrong, behind one of the validator's errors.

Of a union it says only that no alternative fits, and of an enum it names just a few values.
"""

import difflib
import json
from typing import Any, NamedTuple

from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

_TYPES = ["array", "boolean", "integer", "null", "number", "object", "string"]
# What other languages call them, where that is not just an abbreviation.
_OTHER_NAMES = {
    **dict.fromkeys(["list", "tuple", "set"], "array"),
    **dict.fromkeys(["float", "double", "decimal"], "number"),
    **dict.fromkeys(["dict", "map"], "object"),
    **dict.fromkeys(["text", "date", "datetime"], "string"),
    "none": "null",
}


class Cause(NamedTuple):
    """The innermost error that explains another."""

    error: ValidationError
    message: str
    # The values that would have been right, if they are listed.
    options: list[Any]

    @property
    def is_unknown_type(self) -> bool:
        """Whether a schema's `type` names none of JSON's types."""
        return sorted(map(str, self.options)) == _TYPES

    def advice_on_type(self) -> str:
        name = str(self.error.instance).lower()
        meant = difflib.get_close_matches(_OTHER_NAMES.get(name, name)[:20], _TYPES, n=1)
        hint = f" Did you mean {_shown(meant[0])}?" if meant else ""
        given = f"{_shown(self.error.instance):.60}"
        return f"{given} is not a type.{hint} Choose from: {', '.join(_TYPES)}."


def cause_of(error: ValidationError) -> Cause:
    """Follow a union's error into the alternative that came nearest."""
    if isinstance(error.kind, Kind.Enum):
        return _not_among(error, error.kind.options)
    # Under a keyword of no draft, such as OpenAPI's `components`, no meta-schema has looked.
    if error.message == "Unexpected type":
        return _not_among(error, _TYPES)
    if not isinstance(error.kind, Kind.AnyOf | Kind.OneOfNotValid) or not error.kind.context:
        return Cause(error, error.message, [])
    types: list[str] = []
    options: list[Any] = []
    near = []
    for errors in error.kind.context:
        own = [each.kind for each in errors if each.instance_path == error.instance_path]
        if typed := [kind for kind in own if isinstance(kind, Kind.Type)]:
            types += typed[0].types
        elif enums := [kind for kind in own if isinstance(kind, Kind.Enum)]:
            options += enums[0].options
        elif constants := [kind for kind in own if isinstance(kind, Kind.Constant)]:
            options.append(constants[0].expected_value)
        else:
            near.append(errors)
    if near:
        return cause_of(min(near, key=_distance)[0])
    if options:
        return _not_among(error, options)
    names = " or ".join(map(_shown, dict.fromkeys(types)))
    return Cause(error, f"{_shown(error.instance)} is not of type {names}", [])


def _distance(errors: list[ValidationError]) -> tuple[bool, int]:
    """How far an alternative is from fitting. One with another constant tag was not meant."""
    return any(isinstance(each.kind, Kind.Constant | Kind.FalseSchema) for each in errors), len(
        errors
    )


def _not_among(error: ValidationError, options: list[Any]) -> Cause:
    message = f"{_shown(error.instance)} is not one of {', '.join(map(_shown, options))}"
    return Cause(error, message, options)


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
