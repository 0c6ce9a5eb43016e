"""Drive an engine with requests of token ids, for a model with the bytewise tokenizer."""

import contextlib
import threading

import tokenrail
from tests.support import BYTES
from tokenrail.cursor.options import CursorOptions
from tokenrail.engine.request import Request
from tokenrail.grammar.reply import Reply
from tokenrail.types.sampling import SamplingParams


def request_for(prompt, max_tokens=1, constraint=None, *, n=1, logprobs=None, **fields):
    """A greedy request. Without a constraint it always writes `max_tokens` tokens."""
    params, stop_ids = SamplingParams(temperature=0, n=n, logprobs=logprobs), frozenset()
    if constraint:
        stop_ids = frozenset(BYTES.stop_ids)
        fields |= {"compiled": tokenrail.compile_constraint(constraint, BYTES)}
        fields |= {"cursor_options": CursorOptions(max_tokens)}
    return Request(prompt, params, max_tokens, BYTES.token_bytes, stop_ids, Reply(), **fields)


@contextlib.contextmanager
def paused(engine):
    """The engine finds all that is submitted inside at once."""
    go_on = threading.Event()
    engine._inbox.put(go_on.wait)
    try:
        yield
    finally:
        go_on.set()


def wait_for(arrivals, count):
    return [arrivals.get(timeout=60) for _ in range(count)]
