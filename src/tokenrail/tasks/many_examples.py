"""Choose, for each text, those of the caller's examples that its prompt shows."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

from tokenrail.tasks.example_quotes import with_plain_quotes
from tokenrail.tasks.examples import Example, RecordChecker
from tokenrail.tasks.excerpts import excerpt
from tokenrail.tasks.findings import as_json
from tokenrail.tasks.splitting import size_of
from tokenrail.types.constraints import JsonSchema

# Up to so many examples are all shown, in the caller's order.
FEW_EXAMPLES = 8
# Of more, a prompt shows so many, if they fit.
_MOST_SHOWN = 8


def as_shown(schema: JsonSchema, examples: Sequence[Example]) -> list[Example]:
    """The examples as a prompt has them: short, and with quotes as the model is to spell them."""
    checker, shown = RecordChecker(schema), []
    for text, record in examples:
        if (plain := with_plain_quotes(schema, text, record)) != record:
            # A rule, such as a pattern, may ask for the source's own spelling.
            with contextlib.suppress(ValueError):
                checker.require_valid(plain)
                record = plain
        is_cut = len(examples) > FEW_EXAMPLES
        shown.append(excerpt(text, record, {}) if is_cut else (text, record))
    return shown


def picked(examples: Sequence[Example], order: Iterable[int], room: int) -> list[Example]:
    """The first few that fit, each text once. The very first comes last, next to the question."""
    chosen: dict[str, Example] = {}
    for text, record in (examples[at] for at in itertools.islice(order, 4 * _MOST_SHOWN)):
        size = size_of(text) + size_of(as_json(record))
        if text not in chosen and len(chosen) < _MOST_SHOWN and size <= room:
            chosen[text], room = (text, record), room - size
    return list(reversed(chosen.values()))
