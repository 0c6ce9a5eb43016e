"""The quotes in the examples of `extract`: how they are shown, and which could never be written."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.spans import quotes_of
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks.examples import Example
from tokenrail.types.constraints import JsonSchema

_MOST_WARNINGS = 5


def with_plain_quotes(schema: JsonSchema, text: str, record: Any) -> Any:
    """A record, as JSON data, with its quotes from `text` on one line and their words whole."""
    if not schema.has_quotes:
        return record
    source, holder = Source.of(text), [copy.deepcopy(record)]
    for path, quote in quotes_of(root_of(schema), record).items():
        *outer, last = 0, *path
        container: Any = holder
        for key in outer:
            container = container[key]
        container[last] = _plain(source, quote)
    return holder[0]


def misquote_warning(schema: JsonSchema, text: str, record: Any, number: int) -> str | None:
    """What to tell the caller, if a quote of the example `number` does not stand in its text."""
    if not schema.has_quotes:
        return None
    source, root = Source.of(text), root_of(schema)
    document, record = root.normaliser.document, with_plain_quotes(schema, text, record)
    if (problem := document.problem(record, source)) is None:
        return None
    quotes = quotes_of(root, record).items()
    if absent := [(path, quote) for path, quote in quotes if not source.has(quote)]:
        problem = ", ".join(f"{quote!r:.80} at {pointer_of(path)}" for path, quote in absent[:5])
    elif document.problem(record, None):
        # The fault is not in a quoted key either.
        return None
    return (
        f"Example {number} has a quote that does not stand in its text, so the model could never "
        f"write it: {problem}. Copy it from the text, or make that field a plain string."
    )


def misquote_warnings(schema: JsonSchema, examples: Sequence[Example]) -> list[str]:
    """What to tell the caller about quotes that do not stand in their examples' texts."""
    numbered = enumerate(examples, 1)
    found = [each for at, pair in numbered if (each := misquote_warning(schema, *pair, at))]
    if len(found) <= _MOST_WARNINGS:
        return found
    rest = f"{len(found) - _MOST_WARNINGS} more examples have such a quote."
    return [*found[:_MOST_WARNINGS], rest]


def warn_of_misquotes(schema: JsonSchema, examples: Sequence[Example]) -> None:
    for warning in misquote_warnings(schema, examples):
        warnings.warn(warning, stacklevel=1)


def _plain(source: Source, quote: str) -> str:
    # The example's author may have copied other white space than the text has.
    spaced = " ".join(quote.split())
    if (span := next(source.spans(spaced), None)) is None:
        return quote
    # On one line, their own choice stands: only they know that "well-known" keeps its hyphen.
    return quote if quote == spaced and "\xad" not in quote else source.spelling(span)
