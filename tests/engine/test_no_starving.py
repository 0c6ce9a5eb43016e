"""Each request gets its turn within a few passes, however much other work keeps coming."""

import queue

import pytest

from tests.engine.driving import paused, random_tokens, request_for, wait_for
from tests.support import BYTES, tiny_model
from tokenrail import LLM, Regex


def served(model_type="llama", **settings):
    llm = LLM(tiny_model(model_type, vocab_size=512), tokenizer=BYTES, **settings)
    llm._engine.runner.step_tokens = 32
    return llm


def submit_timed(engine, requests):
    """The queue gets the number of the pass at which each sample ends."""
    ends = queue.SimpleQueue()
    engine.submit(requests, lambda _: ends.put(engine.passes))
    return ends


def flood(engine, is_one_call, max_tokens=1):
    requests = [request_for(random_tokens(12, n), 1 + n % max_tokens) for n in range(1000)]
    if is_one_call:
        engine.submit(requests, id)
        return

    def one_more(_=None):
        if requests:
            engine.submit([requests.pop()], lambda piece: piece.output.error or one_more())

    for _ in range(16):
        one_more()


@pytest.mark.parametrize(
    ("model_type", "is_one_call", "most_passes"),
    [("llama", True, 16), ("llama", False, 36), ("mamba", True, 3)],
)
def test_a_long_prompt_is_read_beside_a_flood_of_short_ones(model_type, is_one_call, most_passes):
    llm = served(model_type)
    with paused(llm._engine):
        flood(llm._engine, is_one_call)
        ends = submit_timed(llm._engine, [request_for(random_tokens(100, "long"))])
    assert wait_for(ends, 1)[0] <= most_passes


def test_a_middling_prompt_waits_neither_for_a_huge_one_nor_for_the_flood():
    llm = served()
    with paused(llm._engine):
        submit_timed(llm._engine, [request_for(random_tokens(1900, "huge"))])
        flood(llm._engine, True)
        ends = submit_timed(llm._engine, [request_for(random_tokens(60, "middling"))])
    assert wait_for(ends, 1)[0] <= 13


def test_a_short_prompt_is_quick_beside_the_many_samples_of_a_long_one():
    llm, later = served(max_batch_size=4), queue.SimpleQueue()
    engine, run = llm._engine, llm._engine.runner.run

    def run_and_submit():
        if engine.passes == 2:
            later.put(submit_timed(engine, [request_for(random_tokens(12, "short"))]))
        return run()

    engine.runner.run = run_and_submit
    submit_timed(engine, [request_for(random_tokens(1000, "long"), n=8)])
    assert wait_for(*wait_for(later, 1), 1) == [4]


@pytest.mark.parametrize("is_one_call", [True, False])
def test_small_requests_do_not_keep_a_large_one_out_of_the_cache(is_one_call):
    llm = served()
    llm._engine.runner.capacity = 100
    with paused(llm._engine):
        flood(llm._engine, is_one_call, max_tokens=5)
        ends = submit_timed(llm._engine, [request_for(random_tokens(95, "large"))])
    assert wait_for(ends, 1)[0] <= 24


def test_a_sample_that_comes_back_takes_turns_with_the_one_in_its_place(slow_masks):
    llm = served(max_batch_size=1, speculative=False)
    engine, run = llm._engine, llm._engine.runner.run
    slow = submit_timed(engine, [request_for([50], 400, Regex(r"slow\d{300}"))])
    assert slow_masks.entered.wait(60)

    def release_and_run():
        slow_masks.release.set()
        while any(sample.submission.is_busy for sample in engine.running):
            slow_masks.left.wait(60)
        return run()

    engine.runner.run = release_and_run
    before = engine.passes
    assert wait_for(submit_timed(engine, [request_for([51], 10)]), 1)[0] - before <= 22
    assert slow.empty()
