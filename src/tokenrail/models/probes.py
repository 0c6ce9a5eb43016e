"""How to read a probe's output, for the models that stop one early and the tasks that judge it."""

import json
import math

from tokenrail.cursor.outline import Outline
from tokenrail.types.results import Logprob


def likelihood(entries: list[Logprob]) -> float:
    """How likely the model finds the string that it has written so far.

    The first token says whether the field is there at all, and the drawn ones what it is. What the
    mask took from those counts half, as it is often only another spelling.
    """
    drawn = [entry for entry in entries[1:] if not entry.forced]
    total = sum(entry.logprob + entry.constrained_logprob for entry in drawn) / 2
    return math.exp(total + sum(entry.logprob for entry in entries[:1]))


def string_in(data: bytes | bytearray) -> str | None:
    """The JSON string that `data` begins with, or None if it has not closed."""
    values = Outline(data).values
    is_whole = values and not values[0].is_open
    return json.loads(data[: values[0].end]) if is_whole else None
