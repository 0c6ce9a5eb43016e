"""Read a probe from the logprobs of a text that a server wrote."""

import math
from typing import Any

from tokenrail.models.probes import ProbedField
from tokenrail.models.remote.confidence import masked_logprobs
from tokenrail.models.remote.written import UNKNOWN_ID, Written
from tokenrail.types.results import Logprob, Output


def left_open() -> Output[Any]:
    """The output of a probe that found out nothing, which leaves its field to the whole record."""
    return Output('"', [], "stop", logprobs=[Logprob(UNKNOWN_ID, 0.0, 0.0)])


def probe_output(field: ProbedField, written: Written, most: int | None = None) -> Output[Any]:
    """The output, as far as a local model would have gone within `most` tokens.

    Its `finish_reason` is "length" if it is not over by then.
    """
    assert field.recognizer is not None
    tokens, data = written.tokens_of_text()[:most], bytearray()
    entries = list(masked_logprobs(field.recognizer.start, tokens))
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
