"""Callers take turns, a caller's items go in order, and closing either ends what is left of it."""

import queue
import threading

import pytest
import torch

from tests.engine.driving import paused, request_for, wait_for
from tests.support import BYTES, tiny_model
from tokenrail import LLM, Regex
from tokenrail.engine.helpers import Helpers

CANCELLED = "the request was cancelled"


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=512)


@pytest.fixture
def llm(model):
    return LLM(model, tokenizer=BYTES, max_batch_size=1)


def test_callers_take_turns_however_many_submissions_they_make(llm):
    engine, ended, request = llm._engine, queue.SimpleQueue(), request_for([50])
    caller = engine.open_caller()
    with paused(engine):
        for _ in range(64):
            engine.submit([request], lambda _: ended.put("many"), False, caller.open_item())
        engine.submit([request] * 8, lambda _: ended.put("one"))
    assert wait_for(ended, 72)[:16] == ["many", "one"] * 8


def test_the_earliest_item_goes_first_even_with_a_round_that_its_listener_submits(llm):
    engine, ended, request = llm._engine, queue.SimpleQueue(), request_for([50])
    caller = engine.open_caller()
    items = [caller.open_item() for _ in range(3)]

    def submit(item, rounds):
        def listener(_):
            if rounds > 1:
                submit(item, rounds - 1)
            ended.put(item.number)

        engine.submit([request], listener, False, item)

    with paused(engine):
        for item in reversed(items):
            submit(item, 2)
    assert wait_for(ended, 6) == [0, 0, 1, 1, 2, 2]


def test_closing_cancels_what_is_left_and_nothing_else(llm):
    engine, caller = llm._engine, llm._engine.open_caller()
    items, heard = [caller.open_item() for _ in range(3)], [queue.SimpleQueue() for _ in range(3)]
    for item, pieces, length in zip(items, heard, (2000, 2, 2000), strict=True):
        engine.submit([request_for([50], length)] * 2, pieces.put, False, item)
    for _ in range(2):
        items[0].close()
    assert [piece.output.error for piece in wait_for(heard[0], 2)] == [CANCELLED] * 2
    assert [piece.output.error for piece in wait_for(heard[1], 2)] == [None] * 2
    for _ in range(2):
        caller.close()
    engine.submit([request_for([50])], heard[2].put, False, caller.open_item())
    assert [piece.output.error for piece in wait_for(heard[2], 3)] == [CANCELLED] * 3
    llm.reset_prefix_cache()
    assert (engine.running, engine.runner.cells_in_use, engine._callers) == ([], 0, set())


def test_prefixes_last_while_a_caller_is_open_and_no_longer(llm, model):
    engine, pieces, read = llm._engine, queue.SimpleQueue(), []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        for _ in range(2):
            caller = engine.open_caller()
            for _ in range(2):
                item = caller.open_item()
                engine.submit([request_for([50] * 40)], pieces.put, False, item)
                wait_for(pieces, 1)
                item.close()
            caller.close()
    assert read == [40, 1, 40, 1]


def test_autocast_is_that_of_the_thread_that_opened_the_caller(llm, model):
    engine, pieces, types = llm._engine, queue.SimpleQueue(), []
    with torch.autocast("cpu", torch.bfloat16):
        item = engine.open_caller().open_item()
    with model.lm_head.register_forward_hook(lambda _, __, output: types.append(output.dtype)):
        arguments = [request_for([50])], pieces.put, False, item
        threading.Thread(target=engine.submit, args=arguments).start()
        wait_for(pieces, 1)
    assert types[-1] is torch.bfloat16


@pytest.mark.parametrize("is_same_caller", [True, False])
def test_a_slow_mask_holds_up_no_other_item(is_same_caller, llm, slow_masks):
    engine, slow, quick = llm._engine, queue.SimpleQueue(), queue.SimpleQueue()
    caller = engine.open_caller()
    engine.submit([request_for([50], 9, Regex(r"slow\d{3}"))], slow.put, False, caller.open_item())
    assert slow_masks.entered.wait(60)
    other = caller if is_same_caller else engine.open_caller()
    engine.submit([request_for([51])], quick.put, False, other.open_item())
    assert wait_for(quick, 1)[0].output.error is None and slow.empty()
    caller.close()
    assert wait_for(slow, 1)[0].output.error == CANCELLED and slow_masks.left.wait(60)


def test_a_call_does_not_leave_its_own_items_behind_for_a_short_delay(model, monkeypatch):
    monkeypatch.setattr("tokenrail.engine.helpers._PATIENCE_SECONDS", 1e-4)
    llm, starts, start = LLM(model, tokenizer=BYTES), [], Helpers._start
    engine = llm._engine
    monkeypatch.setattr(Helpers, "_start", lambda *given: starts.append(1) or start(*given))
    caller, ended = engine.open_caller(), queue.SimpleQueue()

    def dawdle(piece):
        threading.Event().wait(0.003)
        ended.put(piece)

    with paused(engine):
        for _ in range(8):
            engine.submit([request_for([50])], dawdle, False, caller.open_item())
    wait_for(ended, 8)
    # One helper makes the drafts, and one commits them.
    assert (len(starts), engine.passes) == (2, 1)
