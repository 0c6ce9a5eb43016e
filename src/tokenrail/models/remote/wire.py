"""Queries, results and errors as JSON, between tokenrail's own client and server.

The fields come from the dataclasses. One at its default is left out, and an unknown one is refused,
so that a new field needs no new format and is never dropped in silence.
"""

import dataclasses
import functools
import json
import math
import re
import typing
from collections.abc import Mapping
from typing import Any

import pydantic

from tokenrail import errors
from tokenrail.convert.keywords import TYPE_KEYWORD
from tokenrail.convert.subschemas import subschemas
from tokenrail.errors import RequestError, TokenrailError, unknown_name
from tokenrail.types.constraints import (
    Choice,
    Constraint,
    Grammar,
    JsonSchema,
    Regex,
    StructuralTag,
)
from tokenrail.types.query import Mark, Marking, Query, Scoring
from tokenrail.types.results import Output, Piece, Result
from tokenrail.types.sampling import SamplingParams

# It changes when a field's meaning does.
FORMAT = 1
PATH = "/tokenrail/query"
# The key of a model's entry in /v1/models under which the server says what it can do.
CARD_KEY = "tokenrail"

# The type of each field of a query, as JSON has it.
_HINTS = typing.get_type_hints(Query) | {
    "prompt": str | list[pydantic.StrictInt] | list[dict[str, Any]],
    "tools": list[dict[str, Any]] | None,
    "tool_choice": str | dict[str, Any] | None,
}
_GOALS = {kind.__name__: kind for kind in typing.get_args(_HINTS["goal"]) if kind is not type(None)}
_FLAGS = re.IGNORECASE | re.MULTILINE | re.DOTALL | re.VERBOSE | re.ASCII | re.UNICODE


@dataclasses.dataclass
class _Constraint:
    """One of the first five is set."""

    schema: str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    flags: int = 0
    whitespace: str = "default"
    undeclared_keys: bool | None = None
    key_order: str = "schema"
    is_of_type: bool = False
    is_one_off: bool = False


class _SchemaOfType(JsonSchema):
    """The schema of a Python type that only the client has. Its values are plain JSON here."""

    @property
    def is_of_type(self) -> bool:
        return True


def plain(value: Any) -> Any:
    """`value` as JSON data. A number that JSON lacks becomes a text, which pydantic reads back."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: plain(each) for field, each in pairs if each != field.default}
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def query_to_json(query: Query) -> dict[str, Any]:
    data = plain(dataclasses.replace(query, constraint=None, goal=None))
    data["sampling"] = plain(query.sampling.model_dump(exclude_defaults=True))
    if query.constraint:
        data["constraint"] = plain(_described(query.constraint))
    if query.goal:
        data["goal"] = {type(query.goal).__name__: plain(query.goal)}
    return data


def query_from_json(data: Mapping[str, Any]) -> Query:
    """Whatever `data` holds, the query is well formed, or a `TokenrailError` is raised."""
    for name in data.keys() - _HINTS.keys():
        raise RequestError(unknown_name("field of a query", name, _HINTS))
    readers = {"sampling": _sampling, "constraint": _constraint, "goal": _goal}
    fields = {
        name: readers[name](value) if name in readers else _checked(_HINTS[name], value, name)
        for name, value in {"prompt": None, **data}.items()
    }
    return Query(**fields)


def result_to_json(query: Query, result: Result[Any]) -> dict[str, Any]:
    """A task has no use for its prompt's tokens, which would come once for each probe."""
    outputs = [_without_meaning(query, output) for output in result.outputs]
    return plain(Result([] if query.is_from_task else result.prompt_token_ids, outputs))


def piece_to_json(query: Query, piece: Piece) -> dict[str, Any]:
    output = piece.output and _without_meaning(query, piece.output)
    return plain(dataclasses.replace(piece, output=output))


def result_from_json(query: Query, data: Any) -> Result[Any]:
    """Junk raises ValueError. Only the outputs of a goal have their `value`."""
    result: Result[Any] = _adapter(Result, "ignore").validate_python(data)
    if result is None or len(result.outputs) != (1 if query.goal else query.sampling.n):
        raise ValueError("it lacks an output")
    for output in result.outputs:
        if isinstance(query.goal, Scoring) and not output.error:
            output.value = _adapter(list[float], "ignore").validate_python(output.value)
        elif isinstance(query.goal, Marking) and output.value is not None:
            output.value = _adapter(list[Mark], "ignore").validate_python(output.value)
    return result


def piece_from_json(data: Any) -> Piece:
    """Junk raises ValueError."""
    if (piece := _adapter(Piece, "ignore").validate_python(data)) is None:
        raise ValueError("it is no piece")
    return piece


def error_to_json(error: TokenrailError) -> dict[str, Any]:
    """What is added to OpenAI's description of an error, so that it keeps its class."""
    return {"code": type(error).__name__, "arguments": plain(error.args)}


def error_from_json(details: Mapping[str, Any]) -> TokenrailError | None:
    """None if it is none of tokenrail's errors."""
    kind, arguments = getattr(errors, str(details.get("code")), None), details.get("arguments")
    if isinstance(kind, type) and issubclass(kind, TokenrailError) and isinstance(arguments, list):
        return kind(*arguments)
    return None


def _without_meaning(query: Query, output: Output[Any]) -> Output[Any]:
    """The client works out what a text means, with its own class."""
    return output if query.goal else dataclasses.replace(output, value=None)


@functools.cache
def _adapter(kind: Any, extra: Any) -> pydantic.TypeAdapter:
    # Only what is no dataclass itself takes a config, which then holds for those within it.
    return pydantic.TypeAdapter(kind | None, config=pydantic.ConfigDict(extra=extra))


def _checked(kind: Any, value: Any, name: str) -> Any:
    try:
        if value is None and kind is not Any and type(None) not in typing.get_args(kind):
            raise RequestError(f"query.{name} is missing. Give it.")
        return _adapter(kind, "forbid").validate_python(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise RequestError(
            f"query.{'.'.join(map(str, [name, *first['loc']]))}: {first['msg']}."
        ) from None


def _sampling(data: Any) -> SamplingParams:
    return SamplingParams(**_checked(dict[str, Any], data, "sampling"))


def _goal(data: Any) -> Any:
    goals = _checked(dict[str, Any], data, "goal")
    if len(goals) != 1 or (name := next(iter(goals))) not in _GOALS:
        raise RequestError(f"query.goal must have one of these keys: {', '.join(_GOALS)}.")
    goal = _checked(_GOALS[name], goals[name], "goal")
    if isinstance(goal, Scoring) and not (goal.labels and all(goal.labels)):
        raise RequestError("query.goal needs labels, and none may be empty.")
    return goal


def _described(constraint: Constraint) -> _Constraint:
    if isinstance(constraint, JsonSchema):
        options = ("whitespace", "undeclared_keys", "key_order", "is_of_type", "is_one_off")
        return _Constraint(constraint.source, **{n: getattr(constraint, n) for n in options})
    if isinstance(constraint, Regex):
        return _Constraint(regex=constraint.pattern, flags=int(constraint.flags))
    if isinstance(constraint, Choice):
        return _Constraint(choice=list(constraint.values))
    if isinstance(constraint, Grammar):
        return _Constraint(grammar=constraint.source)
    assert isinstance(constraint, StructuralTag)
    return _Constraint(structural_tag=constraint.source)


def _constraint(data: Any) -> Constraint:
    """A text is always the constraint itself, and never a file."""
    given: _Constraint = _checked(_Constraint, data, "constraint")
    if given.schema is not None:
        return _schema(given, given.schema)
    if given.regex is not None:
        if given.flags & ~int(_FLAGS):
            raise RequestError("The regex has a flag that cannot be served. Remove it.")
        regex = Regex(given.regex)
        regex.flags = given.flags
        return regex
    if given.choice is not None:
        return Choice(given.choice)
    if given.grammar is not None:
        return Grammar(given.grammar)
    if given.structural_tag is not None:
        return StructuralTag(given.structural_tag)
    raise RequestError("query.constraint is of no kind. Leave it out.")


def _schema(given: _Constraint, source: str) -> JsonSchema:
    schema = (_SchemaOfType if given.is_of_type else JsonSchema)(
        source,
        whitespace=given.whitespace,
        undeclared_keys=given.undeclared_keys,
        key_order=given.key_order,
    )
    for part in subschemas(json.loads(source)) if given.is_of_type else ():
        facts = part.get(TYPE_KEYWORD)
        # Python's `re` would search with it, and nothing can stop that once it backtracks.
        if (
            isinstance(facts, dict)
            and facts.get("regex_engine") == "python-re"
            and "pattern" in facts
        ):
            raise errors.ConstraintError(
                "A served model takes no pattern for Python's own regex engine. Give the pattern "
                "as a string, with pydantic's default regex_engine."
            )
    return schema.replace(is_one_off=given.is_one_off)
