"""Drive an engine with requests of token ids, for a model with the bytewise tokenizer."""

import contextlib
import queue
import random
import threading

import tokenrail
from tests.support import BYTES
from tokenrail.cursor.options import CursorOptions
from tokenrail.engine.request import Request
from tokenrail.reply import Reply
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


def outputs_of(engine, requests, item=None):
    """Each sample's output, in order."""
    pieces = queue.SimpleQueue()
    count = len(engine.submit(requests, pieces.put, False, item).samples)
    return [piece.output for piece in sorted(wait_for(pieces, count), key=lambda p: p.index)]


def random_tokens(count, seed):
    return random.Random(seed).choices(range(3, 250), k=count)


def count_reads(llm, model=None):
    """A list that gets the number of tokens each time that the model reads some."""
    reads, runner = [], llm._engine.runner
    if model:
        embedding = model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, ids, __: reads.append(ids[0].numel()))
        return reads
    forward = runner._forward

    def counted(queued):
        reads.append(sum(len(work.slot.tokens) - work.start for work in queued))
        return forward(queued)

    runner._forward = counted
    return reads
