"""Read a long text in parts, each of a size at which the model reads well."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenrail.errors import PromptTooLong, RequestError, TokenrailError
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.options import options_of
from tokenrail.grammar.schema.text_fields import is_quote, list_shape, only_shape
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Task, each
from tokenrail.tasks.findings import Field, fields_of
from tokenrail.tasks.pointed_fields import kinds_of
from tokenrail.tasks.splitting import size_of, split
from tokenrail.types.results import Output, Span

# In bytes. A text that is no longer than this is never split.
SHORTEST_SPLIT = 200
_SMALLEST_PART = 4000
# A model reads well in about an eighth of its context, and a token has about four bytes.
_BYTES_PER_TOKEN_OF_CONTEXT = 0.5
_UNKNOWN_CONTEXT = 128_000
_OVERLAP = 0.05
# The two pieces of a part that was too long each have this much of it at most.
_HALF = 0.6
_DEEPEST = 3


class Part(NamedTuple):
    """The record of one part of a text. Its spans count from `start`."""

    start: int
    output: Output[Any]


def part_size(abilities: Abilities) -> int:
    """How many bytes of text the model gets at once. A longer context comes with a better model."""
    context = abilities.context or _UNKNOWN_CONTEXT
    return max(_SMALLEST_PART, int(context * _BYTES_PER_TOKEN_OF_CONTEXT))


def is_stated(field: Field, depth: int = 0) -> bool:
    """Whether the value stands in one place of a text, or is a list of such places' values.

    Any other, such as a summary or a label, is better taken from the whole text.
    """
    if shape := only_shape(field.node, Object):
        fields = fields_of(shape)
        return depth < _DEEPEST and bool(fields) and all(is_stated(f, depth + 1) for f in fields)
    if array := list_shape(field.node):
        return not options_of(array.rest)
    # A number that is required may be a rating or a count.
    kinds = kinds_of(field)
    return is_quote(field.node) or bool(kinds and (field.is_optional or "number" not in kinds))


def spans_of_parts(text: str, size: int) -> Iterator[Span]:
    """Two or more parts of at most `size` bytes, which overlap. One with no words is left out."""
    size = min(size, int(_HALF * size_of(text)))
    spans = split(text, size, int(size * _OVERLAP))
    return (span for span in spans if text[slice(*span)].strip())


def read_in_parts(
    read: Callable[[Span], Task[Output[Any]]], text: str, size: int
) -> Task[list[Part]]:
    """Read each part of a text. One that proves too long is split again, and any error raises."""
    errors: list[TokenrailError] = []

    def of_range(start: int, end: int) -> Task[list[Part]]:
        spans = spans_of_parts(text[start:end], size)
        # After an error, no more parts are begun.
        tasks = (of_part(start + first, start + last) for first, last in spans if not errors)
        return [part for outcome in (yield from each(tasks)) for part in outcome.unwrap()]

    def of_part(start: int, end: int) -> Task[list[Part]]:
        try:
            output = yield from read((start, end))
        except TokenrailError as error:
            if isinstance(error, PromptTooLong) and size_of(text[start:end]) > SHORTEST_SPLIT:
                return (yield from of_range(start, end))
            errors.append(error)
            return []
        if not output.valid:
            errors.append(
                RequestError(f"characters {start} to {end} gave no record: {output.error}")
            )
        return [Part(start, output)]

    parts = yield from of_range(0, len(text))
    if errors:
        raise errors[0]
    return parts
