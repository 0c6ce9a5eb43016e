"""Judge a finished text that was written with no mask, as by another server."""

import functools
from typing import Any

from tokenrail.errors import describe
from tokenrail.grammar import limits
from tokenrail.grammar.core.recognizer import Recognizer, Span
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of, root_of
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.spans import spans_of
from tokenrail.grammar.schema.undeclared import undeclared_key
from tokenrail.grammar.schema.validator import pointer_of, read_json
from tokenrail.types.constraints import Constraint, JsonSchema


def problem_with(constraint: Constraint, text: str, source: Source | None = None) -> str | None:
    """What is wrong with `text` as an output under `constraint`, or None if it is valid.

    JSON may have any whitespace and key order, but no key that generation would refuse. A type's
    own validators run too. With no `source`, a quote may be any string. A text that takes too much
    work to judge is not valid. Raises ConstraintError if the constraint itself is at fault.
    """
    constraint = constraint.for_generation()
    if isinstance(constraint, JsonSchema):
        judge = functools.partial(_problem_with_json, constraint, root_of(constraint), text, source)
    else:
        judge = functools.partial(_problem_with_text, recognizer_of(constraint), text)
    try:
        return limits.to_judge(text, judge)
    except limits.LimitError:
        return "the text takes too much work to judge"


def spans_in(schema: JsonSchema, value: Any, source: Source) -> dict[str, Span]:
    """Where the quotes of a valid `value`, as JSON data, stand in `source`, by JSON pointer."""
    if not schema.has_quotes:
        return {}
    spans = spans_of(root_of(schema.for_generation()), source, value)
    return {pointer_of(path)[1:]: span for path, span in spans.items()}


def _problem_with_json(
    schema: JsonSchema, root: Node, text: str, source: Source | None
) -> str | None:
    try:
        value = read_json(text)
    except ValueError as error:
        return f"the text is not JSON: {error}"
    if problem := root.normaliser.document.problem(value, source):
        return problem
    if root.normaliser.is_closed and (path := undeclared_key(root, value, source)):
        return f"the key at {pointer_of(path)} is not declared in the schema"
    try:
        schema.value_of(text)
    except ValueError as error:
        return " ".join(str(error).split())
    except Exception as error:
        # pydantic lets through whatever else a validator raises.
        return f"a validator raised {describe(error)}"
    return None


def _problem_with_text(recognizer: Recognizer, text: str) -> str | None:
    if recognizer.has_tokens:
        return "the constraint names tokens, so a text alone cannot be judged"
    fault = recognizer.first_fault(text)
    return None if fault is None else f"at position {fault[0]}, {fault[1]}"
