"""Read a probe from the logprobs of a text that a server wrote."""

import dataclasses
import math
from typing import Any

from tokenrail.models.probes import ProbedField
from tokenrail.models.remote.confidence import masked_logprobs
from tokenrail.models.remote.written import UNKNOWN_ID, Written
from tokenrail.types.results import Logprob, Output


def only_opened(logprob: float) -> Output[Any]:
    """The output of a probe that knows only how likely a string is at all."""
    return Output('"', [], "stop", logprobs=[Logprob(UNKNOWN_ID, logprob, 0.0)])


def left_open() -> Output[Any]:
    """The output of a probe that found out nothing, which leaves its field to the whole record."""
    return only_opened(0.0)


def opening_logprob(field: ProbedField, free: Written) -> float:
    """How likely the field's string is to begin, from one token that was drawn with no grammar."""
    assert field.recognizer is not None
    start = field.recognizer.start
    listed = [each for token in free.tokens[:1] for each in token.top if each.logprob <= 0]
    opening = [each for each in listed if each.data and start.after(each.data, bytearray())]
    mass = sum(math.exp(each.logprob) for each in opening)
    # If no such token is listed, it is less likely than all that are.
    return min(math.log(mass), 0.0) if mass else min((each.logprob for each in listed), default=0.0)


def probe_output(
    field: ProbedField, written: Written, opening: float, most: int | None = None
) -> Output[Any]:
    """The output, as far as a local model would have gone within `most` tokens.

    `opening` is added to the first logprob. The `finish_reason` is "length" if it is not over.
    """
    assert field.recognizer is not None
    tokens, data = written.tokens_of_text()[:most], bytearray()
    entries = list(masked_logprobs(field.recognizer.start, tokens))
    entries[:1] = [dataclasses.replace(e, logprob=e.logprob + opening) for e in entries[:1]]
    for count, (token, entry) in enumerate(zip(tokens, entries, strict=False), 1):
        if math.isnan(entry.logprob):
            break
        data += token.data
        is_over = field.is_over(data, entries[:count])
        if is_over or count == len(tokens):
            text, reason = data.decode(errors="ignore"), "stop" if is_over else "length"
            return Output(text, [], reason, logprobs=entries[:count])
    # The server gave no logprobs, or ignored the grammar.
    return left_open()
