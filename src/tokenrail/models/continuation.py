"""A message that the model is to continue may already hold the start of the constrained output."""

import itertools
import re
from collections.abc import Iterator

from tokenrail.errors import RequestError
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.types.constraints import Constraint, JsonSchema

_MOST_BRACKETS = 64
_ANY_JSON = JsonSchema(True, whitespace="flexible")


def begun_output(
    constraint: Constraint, message: str, source: Source | None = None
) -> tuple[Constraint, str]:
    """The part of `message` that begins the output, and the constraint in a layout that has it.

    That is the whole message, or JSON after some prose. Otherwise the output begins after it.
    """
    if not isinstance(constraint, JsonSchema):
        return constraint, message if _can_begin(constraint, message) else ""
    brackets = (match.start() for match in re.finditer(r"[{[]", message))
    for start in dict.fromkeys([0, *itertools.islice(brackets, _MOST_BRACKETS)]):
        text = message[start:]
        if not _can_begin(_ANY_JSON, text) or not _can_begin(constraint, text[:1], source):
            continue
        for laid_out in _layouts(constraint):
            if _can_begin(laid_out, text, source):
                return laid_out, text
        index, reason = recognizer_of(laid_out, source).first_fault(text) or (0, "")
        raise RequestError(
            f"The message to continue begins JSON that the schema does not allow, at position "
            f"{start + index}: {reason}. Correct the message, or end it before the JSON."
        )
    return constraint, ""


def _can_begin(constraint: Constraint, text: str, source: Source | None = None) -> bool:
    return recognizer_of(constraint, source).start.after(text.encode(), bytearray()) is not None


def _layouts(schema: JsonSchema) -> Iterator[JsonSchema]:
    yield schema
    for whitespace in ("default", "compact", "flexible"):
        yield schema.replace(whitespace=whitespace)
