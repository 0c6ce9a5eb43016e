"""The independent judge of finished JSON, which is jsonschema-rs."""

import functools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import jsonschema_rs

from tokenrail.errors import ConstraintError
from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.regex import ecma
from tokenrail.grammar.schema.causes import cause_of
from tokenrail.pacing import cached_property, checkpoint

Schema = Any
# For each of tokenrail's own keywords: what is wrong with a value, given the keyword's own.
Keywords = dict[str, Callable[[Any, Any], str | None]]
# For each format that a plugin has added: whether a string has it.
Formats = dict[str, Callable[[str], bool]]

_CLASSES = {
    2020: jsonschema_rs.Draft202012Validator,
    2019: jsonschema_rs.Draft201909Validator,
    7: jsonschema_rs.Draft7Validator,
    6: jsonschema_rs.Draft6Validator,
    4: jsonschema_rs.Draft4Validator,
}
_NUMBERS = {
    2020: jsonschema_rs.Draft202012,
    2019: jsonschema_rs.Draft201909,
    7: jsonschema_rs.Draft7,
    6: jsonschema_rs.Draft6,
    4: jsonschema_rs.Draft4,
}
_MARKS = {"2020-12": 2020, "2019-09": 2019, "draft-07": 7, "draft-06": 6, "draft-04": 4}
# Real patterns such as `\w{1,500}` are past the default size.
_PATTERNS = jsonschema_rs.FancyRegexOptions(size_limit=200_000_000)
_MOST_REWRITTEN_PATTERNS = 100
_UNITS_PER_BUILD, _CHARACTERS_PER_UNIT = 10, 256
_URI = "tokenrail:///schema"
_MOST_MESSAGE_CHARACTERS = 300


def pointer_of(path: Iterable[object]) -> str:
    return "#" + "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)


@functools.cache
def _later_formats(draft: int) -> dict[str, Callable[[str], bool]]:
    """The formats that `draft` predates, which jsonschema-rs would pass over."""
    known = jsonschema_rs.known_formats(_NUMBERS[draft])
    return {
        name: _CLASSES[2020]({"format": name}, validate_formats=True).is_valid
        for name in jsonschema_rs.known_formats(_NUMBERS[2020])
        if name not in known
    }


class _Keyword:
    def __init__(self, problem: Callable, _schema: Schema, argument: Any, _path: Any) -> None:
        self._problem, self._argument = problem, argument

    def validate(self, value: Any) -> None:
        if problem := self._problem(self._argument, value):
            raise ValueError(problem)


def _build(schema: Schema, draft: int, keywords: Keywords, formats: Formats, **options: Any) -> Any:
    classes: dict[str, Any] = {k: functools.partial(_Keyword, each) for k, each in keywords.items()}
    return _CLASSES[draft](
        schema,
        keywords=classes,
        formats=_later_formats(draft) | formats or None,
        validate_formats=True,
        pattern_options=_PATTERNS,
        offline=True,
        **options,
    )


def _fetch_nothing(uri: str) -> Any:
    raise LookupError(uri)


def _shorten(message: str) -> str:
    half = _MOST_MESSAGE_CHARACTERS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} … {message[-half:]}"


class Validator:
    """Checks `schema` itself, and then values. It may respell patterns of `schema` in place.

    `size` is the number of characters in its text.
    """

    def __init__(self, schema: Schema, size: int, keywords: Keywords, formats: Formats) -> None:
        declared = schema.get("$schema") if isinstance(schema, dict) else None
        named = [draft for mark, draft in _MARKS.items() if mark in str(declared)]
        if "draft-03" in str(declared):
            raise ConstraintError("#/$schema names draft 3. Use a draft from 4 to 2020-12.")
        if isinstance(declared, str) and not named:
            del schema["$schema"]
        self._schema, self._keywords, self._formats = schema, keywords, formats
        self._size = size
        errors = []
        # A schema that names no draft gets the latest one whose syntax it has.
        for self.draft in named or (2020, 7, 4):
            try:
                self._validator = self._compile()
                return
            except LimitError:
                raise
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                errors.append(error)
        # A wrong type is wrong in every draft, whereas the first error may be an older syntax.
        plainest = next(filter(_is_of_unknown_type, errors), errors[0])
        raise ConstraintError(_explain_schema_error(plainest))

    def _compile(self) -> Any:
        for _ in range(_MOST_REWRITTEN_PATTERNS):
            try:
                return _build(self._schema, self.draft, self._keywords, self._formats)
            except jsonschema_rs.ValidationError as error:
                if not self._mend(error):
                    raise
                checkpoint(_UNITS_PER_BUILD + self._size // _CHARACTERS_PER_UNIT)
        return _build(self._schema, self.draft, self._keywords, self._formats)

    def _mend(self, error: Any) -> bool:
        """Rewrite what the meta-schema refuses although its meaning is plain."""
        *path, key = error.instance_path or [None]
        try:
            holder = functools.reduce(lambda parent, step: parent[step], path, self._schema)
            value = holder[key]
        except (LookupError, TypeError):
            return False
        if key in ("enum", "required") and isinstance(value, list):
            holder[key] = list({json.dumps(item): item for item in value}.values())
            if key == "required" and not value:
                del holder[key]
            return holder.get(key) != value
        try:
            if key == "pattern" and isinstance(value, str):
                holder[key] = ecma.portable(value)
                return holder[key] != value
            if "patternProperties" in (key, *path[-1:]):
                patterns = value if key == "patternProperties" else holder
                respelled = {ecma.portable(pattern): sub for pattern, sub in patterns.items()}
                if len(respelled) == len(patterns) and respelled != patterns:
                    patterns.clear()
                    patterns.update(respelled)
                    return True
        except (ValueError, AttributeError):
            pass
        return False

    @cached_property
    def _registry(self) -> Any:
        return jsonschema_rs.Registry([(_URI, self._schema)], _NUMBERS[self.draft], _fetch_nothing)

    @staticmethod
    def reference(quoted_pointer: str) -> Schema:
        return {"$ref": _URI + quoted_pointer}

    def test_for(self, part: Schema) -> Callable[[Any], bool]:
        """A validator for `part`, which is of draft 2020-12 and may use `reference`."""
        checkpoint(_UNITS_PER_BUILD + self._size // (16 * _CHARACTERS_PER_UNIT))
        return _build(part, 2020, self._keywords, self._formats, registry=self._registry).is_valid

    def is_valid(self, value: Any) -> bool:
        try:
            return self._validator.is_valid(value)
        except ValueError:
            # It is no JSON, as a string with a lone surrogate is not.
            return False

    def problem(self, value: Any) -> str | None:
        """What is wrong with `value`, if anything."""
        try:
            if self._validator.is_valid(value):
                return None
            error, message, _ = cause_of(next(self._validator.iter_errors(value)))
        except ValueError as failure:
            return f"the value cannot be validated: {failure}"
        where, rule = pointer_of(error.instance_path), pointer_of(error.schema_path)
        return f"the value at {where} breaks {rule}: {_shorten(message)}"


def _is_of_unknown_type(error: Exception) -> bool:
    return isinstance(error, jsonschema_rs.ValidationError) and cause_of(error).is_unknown_type


def _explain_schema_error(error: Exception) -> str:
    message = _shorten(getattr(error, "message", str(error)))
    if "is not present in a registry" in message or "retriev" in message:
        return (
            f"The schema has a remote $ref, and tokenrail fetches nothing: {message} "
            'Copy that schema into "$defs", and refer to it as "#/$defs/NAME".'
        )
    path = None
    if isinstance(error, jsonschema_rs.ValidationError):
        cause = cause_of(error)
        path, message = cause.error.instance_path, _shorten(cause.message)
        if cause.is_unknown_type:
            return f"The schema is malformed at {pointer_of(path)}: {cause.advice_on_type()}"
    where = f" at {pointer_of(path)}" if path else ""
    return f"The schema is malformed{where}: {message}. Correct it to follow JSON Schema."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object repeats a key")
    return members


def _finite(numeral: str) -> float:
    if not math.isfinite(value := float(numeral)):
        raise ValueError(f"{_shorten(numeral)} is not a finite number")
    return value


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_float=_finite, parse_constant=_finite
)


def read_json(text: str) -> Any:
    """Parse strict JSON. Raises ValueError for all else, which includes NaN and repeated keys."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
