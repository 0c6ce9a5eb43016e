"""A prefix that requests share is read once, and takes room in the cache once."""

import queue

import pytest

from tests.engine.driving import (
    count_reads,
    outputs_of,
    paused,
    random_tokens,
    request_for,
    wait_for,
)
from tests.runner.oracle import stock_logits
from tests.support import BYTES, tiny_model
from tokenrail import LLM

# Paged, hybrid and padded.
EACH_RUNNER = pytest.mark.parametrize("model_type", ["llama", "lfm2", "bloom"])
SYSTEM = random_tokens(100, "system")


def served(model_type="llama", **settings):
    model = tiny_model(model_type, vocab_size=512)
    llm = LLM(model, tokenizer=BYTES, speculative=False, **settings)
    llm._engine.runner.step_tokens = 64
    return llm, model, count_reads(llm, model)


def run_items(engine, documents, probes=4):
    """Each document gets a round of probes, and then a request that is the document alone."""
    caller, done = engine.open_caller(), queue.SimpleQueue()

    def start(document):
        item, heard, shared = caller.open_item(), [], {"shared_length": len(document)}

        def hear_probe(piece):
            heard.append(piece)
            if len(heard) == probes:
                engine.submit([request_for(document, logprobs=0, **shared)], finish, False, item)

        def finish(piece):
            item.close()
            done.put((document, piece.output))

        requests = [request_for([*document, 3 + each, 9], **shared) for each in range(probes)]
        engine.submit(requests, hear_probe, False, item)

    with paused(engine):
        for document in documents:
            start(document)
    results = wait_for(done, len(documents))
    caller.close()
    return results


def assert_right(model, prompt, output):
    expected = stock_logits(model, prompt)[-1].log_softmax(0)[output.token_ids[0]]
    assert output.logprobs[0].logprob == pytest.approx(float(expected), abs=2e-3)


@EACH_RUNNER
@pytest.mark.parametrize(("count", "length"), [(12, 40), (3, 300)])
def test_an_items_rounds_read_its_document_once(model_type, count, length, monkeypatch):
    monkeypatch.setattr("tokenrail.runner.paged._CACHED_PROMPTS", 2)
    monkeypatch.setattr("tokenrail.runner.paged._LATEST_PROMPTS", 1)
    llm, model, reads = served(model_type)
    llm._engine.runner.cached_tokens = 10
    results = run_items(llm._engine, [SYSTEM + random_tokens(length, n) for n in range(count)])
    # A runner with states learns from the second prompt where the common part ends.
    assert sum(reads) <= 2 * len(SYSTEM) + count * (length + 5 * 3)
    for document, output in results[::4]:
        assert_right(model, document, output)


@pytest.mark.parametrize("model_type", ["mamba", "qwen3_5_text"])
def test_other_mixers_read_a_document_once_too(model_type):
    llm, model, reads = served(model_type)
    results = run_items(llm._engine, [random_tokens(80, seed) for seed in range(2)])
    assert sum(reads) <= 2 * (80 + 4 * 3 + 2)
    assert_right(model, *results[-1])


@EACH_RUNNER
def test_samples_read_a_long_prompt_once(model_type):
    llm, model, reads = served(model_type)
    prompt = random_tokens(300, 0)
    outputs = outputs_of(llm._engine, [request_for(prompt, n=6, logprobs=0)])
    assert sum(reads) == 300 + 5
    assert_right(model, prompt, outputs[-1])


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_callers_read_a_long_common_prompt_together(model_type):
    (llm, model, reads), heard = served(model_type), [queue.SimpleQueue() for _ in range(3)]
    prompts = [random_tokens(400, 0) + random_tokens(5, seed) for seed in (1, 2, 3)]
    with paused(llm._engine):
        for prompt, pieces in zip(prompts, heard, strict=True):
            llm._engine.submit([request_for(prompt, logprobs=0)], pieces.put)
    outputs = [wait_for(pieces, 1)[0].output for pieces in heard]
    assert sum(reads) <= 400 + 3 * 5 + (2 * 64 if model_type == "lfm2" else 0)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_right(model, prompt, output)


@EACH_RUNNER
def test_a_common_system_prompt_needs_no_declaring(model_type):
    llm, model, reads = served(model_type)
    prompts = [[*SYSTEM, token, 9] for token in range(3, 15)]
    outputs = outputs_of(llm._engine, [request_for(prompt, logprobs=0) for prompt in prompts])
    assert sum(reads) <= (1 if model_type == "llama" else 2) * len(SYSTEM) + 12 * 2
    assert_right(model, prompts[-1], outputs[-1])


def test_many_endings_of_one_document_push_out_no_other_prompt():
    llm, _, reads = served()
    engine, document = llm._engine, random_tokens(200, "document")
    engine.runner.cached_tokens, item = 1000, engine.open_caller().open_item()
    others = [request_for(random_tokens(30, seed)) for seed in range(20)]
    outputs_of(engine, others, item)
    outputs_of(engine, [request_for([*document, token, 9]) for token in range(3, 103)], item)
    reads.clear()
    outputs_of(engine, others, item)
    assert sum(reads) == 20


def test_a_shared_prefix_counts_once_against_the_capacity():
    engine = (llm := served()[0])._engine
    engine.runner.capacity, engine.runner.step_tokens = 250, 512
    outputs_of(engine, [request_for([*SYSTEM, token], 3) for token in range(3, 35)])
    assert llm._engine.passes == 3


@EACH_RUNNER
def test_items_start_only_as_far_as_they_fit(model_type):
    llm, _, reads = served(model_type)
    runner, most = llm._engine.runner, []
    runner.capacity, runner.slot_cells, run = 700, 0, runner.run
    runner.run = lambda: most.append(len(llm._engine._scheduler.room.pins)) or run()
    run_items(llm._engine, [random_tokens(300, seed) for seed in range(5)])
    assert sum(reads) <= 5 * (300 + 4 * 3 + 2) and max(most) <= 2


def test_an_item_that_nobody_closes_gives_way_when_memory_is_short(monkeypatch):
    monkeypatch.setattr("tokenrail.engine.scheduler._PIN_SECONDS", 0.05)
    llm, model, _ = served()
    engine, first, second = llm._engine, random_tokens(200, 1), random_tokens(200, 2)
    engine.runner.capacity, item = 300, engine.open_caller().open_item()
    pinning = [request_for(first, logprobs=0, shared_length=200)]
    outputs_of(engine, pinning, item)
    assert_right(model, second, *outputs_of(engine, [request_for(second, logprobs=0)]))
    assert_right(model, first, *outputs_of(engine, pinning, item))


def test_a_reset_forgets_an_open_items_prefix_too():
    llm, _, reads = served()
    item, requests = llm._engine.open_caller().open_item(), [request_for(SYSTEM, shared_length=99)]
    outputs_of(llm._engine, requests, item)
    llm.reset_prefix_cache()
    assert llm._engine.runner.cells_in_use == 0
    outputs_of(llm._engine, requests, item)
    assert sum(reads) == 2 * len(SYSTEM)
