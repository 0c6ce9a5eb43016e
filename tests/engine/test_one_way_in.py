"""Each sample has exactly one final output, and no request harms or holds up another."""

import concurrent.futures
import os
import queue
import signal
import threading

import pydantic
import pytest
import torch

from tests.support import ROOT, run_python, tiny_model
from tokenrail import LLM, Regex
from tokenrail.cursor import states
from tokenrail.cursor.cursor import Cursor
from tokenrail.engine import streaming
from tokenrail.types.sampling import SamplingParams

DIGITS, SLOW = Regex(r"\d{20}"), Regex(r"slow\d{20}")


def submit(llm, listener, constraint=DIGITS, **sampling):
    request = llm._model.requests.of_prompt([50], constraint, SamplingParams(**sampling))
    return llm._engine.submit([request], listener, is_streamed=True)


def final_outputs(llm, pieces, count):
    finals = []
    while len(finals) < count:
        finals += [piece for piece in [pieces.get(timeout=60)] if piece.output]
    llm._engine.wait_for_step()
    assert pieces.empty() and sorted(piece.index for piece in finals) == list(range(count))
    return [piece.output for piece in finals]


def first(results):
    return results[0].outputs[0]


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_listener_that_raises_ends_its_own_samples_alone(error, tiny):
    heard, others = queue.SimpleQueue(), queue.SimpleQueue()

    def listener(piece):
        heard.put(piece)
        raise error

    submit(tiny, others.put, n=2)
    submit(tiny, listener, n=40)
    assert all(output.valid for output in final_outputs(tiny, others, 2))
    assert {output.finish_reason for output in final_outputs(tiny, heard, 40)} == {"error"}
    assert tiny._engine.running == []


@pytest.mark.parametrize("error", [TypeError, KeyError, ValueError, SystemExit, KeyboardInterrupt])
def test_whatever_a_validator_raises_costs_one_output(error, tiny):
    class Fussy(pydantic.BaseModel, extra="forbid"):
        on: bool

        @pydantic.field_validator("on")
        @classmethod
        def _refuse(cls, on):
            raise error("no thanks")

    bad, good = (r.outputs[0] for r in tiny.generate(["a", "b"], constraint=[Fussy, DIGITS]))
    assert (bad.valid, bad.value, good.valid) == (False, None, True)
    assert "no thanks" in bad.error and '"on"' in bad.text


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Cursor, "fill"), (Cursor, "accept"), (Cursor, "settle"), (streaming.Streamer, "last_piece")],
)
def test_a_fault_of_our_own_still_gives_each_sample_its_end(owner, name, tiny, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    monkeypatch.setattr(states, "MOST_BYTES", 0)
    for table in list(states._tables.values()):
        table.clear()
    pieces = queue.SimpleQueue()
    submit(tiny, pieces.put, n=3)
    for output in final_outputs(tiny, pieces, 3):
        assert output.valid is False and "ZeroDivisionError" in output.error


def test_a_prompt_that_breaks_the_model_fails_alone(tokenizer):
    def refuse_77(_, inputs):
        if (inputs[0] == 77).any():
            raise MemoryError("too long")

    model = tiny_model()
    llm = LLM(model, tokenizer=tokenizer)
    options = {"constraint": DIGITS, "seed": 0}
    expected = [result.outputs[0] for result in llm.generate([[50], [51]], **options)]
    model.get_input_embeddings().register_forward_pre_hook(refuse_77)
    one, bad, other = (r.outputs[0] for r in llm.generate([[50], [77], [51]], **options))
    assert [one.text, other.text] == [output.text for output in expected]
    assert (bad.finish_reason, bad.valid) == ("error", False) and "too long" in bad.error
    with pytest.raises(MemoryError):
        llm.generate([[77]])
    llm.reset_prefix_cache()
    assert llm._engine.runner.cells_in_use == 0


def test_ctrl_c_ends_only_the_call_that_it_interrupts(tiny):
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def run():
        return first(tiny.generate("x", constraint=Regex(r"\d{600}"), seed=0)).text

    expected, interrupts = run(), 0
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(run)
        while not other.done():
            try:
                threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
                list(tiny.stream("x", constraint=Regex(r"\d{1000}"), n=8))
            except KeyboardInterrupt:
                interrupts += 1
    assert interrupts and other.result() == expected
    tiny.reset_prefix_cache()
    assert (tiny._engine.running, tiny._engine.runner.cells_in_use) == ([], 0)


@pytest.mark.parametrize("settings", [{"max_batch_size": 1}, {"speculative": False}], ids=str)
@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_slow_mask_holds_up_its_own_request_alone(settings, logprobs, tiny_folder, slow_masks):
    llm, pieces = LLM(tiny_folder, **settings), queue.SimpleQueue()
    submit(llm, pieces.put, SLOW, seed=0, logprobs=logprobs)
    assert slow_masks.entered.wait(60)
    assert first(llm.generate("x", constraint=DIGITS)).valid and not slow_masks.left.is_set()
    slow_masks.release.set()
    (late,) = final_outputs(llm, pieces, 1)
    assert late.valid and late == first(
        llm.generate([[50]], constraint=SLOW, seed=0, logprobs=logprobs)
    )


def test_cancelling_stops_a_slow_mask(tiny, slow_masks):
    pieces = queue.SimpleQueue()
    submission = submit(tiny, pieces.put, SLOW, n=50)
    assert slow_masks.entered.wait(60)
    submission.cancel()
    assert {output.error for output in final_outputs(tiny, pieces, 50)} == {
        "the request was cancelled"
    }
    assert slow_masks.left.wait(60) and tiny._engine.running == []


def test_being_left_behind_at_any_moment_changes_no_output(tiny, monkeypatch):
    def run(seed):
        schema = {"type": "array", "items": {"type": "string"}, "minItems": 3}
        pieces = list(
            tiny.stream("a b a b", constraint=schema, max_tokens=40, seed=seed, logprobs=1)
        )
        assert [t for piece in pieces for t in piece.token_ids] == pieces[-1].output.token_ids
        return pieces[-1].output

    expected = list(map(run, range(24)))
    monkeypatch.setattr("tokenrail.engine.helpers._PATIENCE_SECONDS", 1e-5)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(24))) == expected


def test_neither_a_long_prompt_nor_a_long_queue_makes_a_new_request_wait(tiny_folder):
    llm, ended = LLM(tiny_folder, max_batch_size=4), queue.SimpleQueue()
    llm._engine.runner.step_tokens = 4
    params, hold = SamplingParams(max_tokens=2), threading.Event()
    llm._engine._inbox.put(hold.wait)
    for name, prompts in (("long", [[50] * 900]), ("many", [[51]] * 99), ("cheap", [[52]])):
        requests = [llm._model.requests.of_prompt(prompt, None, params) for prompt in prompts]
        llm._engine.submit(requests, lambda piece, name=name: ended.put(name))
    hold.set()
    assert "cheap" in [ended.get(timeout=60) for _ in range(3)]


def test_a_stream_does_no_more_planning_than_the_whole_output(tiny, monkeypatch):
    vocabulary = type(
        tiny._model.requests.of_prompt([50], DIGITS, SamplingParams()).compiled.vocabulary
    )
    spelled, spell = [], vocabulary.fewest_tokens
    monkeypatch.setattr(
        vocabulary, "fewest_tokens", lambda *a: spelled.append(len(a[1])) or spell(*a)
    )
    schema = {
        "type": "array",
        "items": {"const": "one two three"},
        "minItems": 300,
        "maxItems": 300,
    }
    for max_tokens in (2000, 1600):
        spelled.clear()
        pieces = list(
            tiny.stream(
                [50],
                constraint=schema,
                max_tokens=max_tokens,
                jump_forward=False,
                on_length="finish",
                temperature=0,
                logit_bias=dict.fromkeys(
                    tiny.tokenizer.encode('["one two three", "one two three"]'), 50
                ),
            )
        )
        output = pieces[-1].output
        assert output.valid and len(pieces) > 20
        assert sum(spelled) < 200 * len(output.token_ids)


def test_the_callers_autocast_applies_to_a_shared_model(tokenizer):
    model, types = tiny_model(), set()
    model.lm_head.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    llm = LLM(model, tokenizer=tokenizer, backend="pytorch")
    # The hook has seen the trial that chose the runner.
    types.clear()
    with torch.autocast("cpu", torch.bfloat16):
        llm.generate("x", max_tokens=2)
    assert types == {torch.bfloat16}


def test_a_forked_child_generates_even_if_its_parent_was_busy(tiny_folder):
    program = f"""
import os, signal, torch, tokenrail
torch.set_num_threads(2)
llm = tokenrail.LLM({tiny_folder!r})
def run(llm):
    return llm.generate("a b c d", constraint=tokenrail.Regex("[a-z]{{9}}"), seed=0)
expected, stream = run(llm), llm.stream("x", max_tokens=2000, logit_bias={{2: -100}})
next(stream)
torch.ones(1 << 20).sum()
if (child := os.fork()) == 0:
    signal.alarm(60)
    try:
        list(stream)
    except tokenrail.RequestError as error:
        print(error, run(llm) == expected == run(tokenrail.LLM({tiny_folder!r})), flush=True)
    os._exit(0)
print(os.waitpid(child, 0)[1], list(stream)[-1].output.finish_reason)
"""
    printed = run_python("-c", program, cwd=ROOT)
    assert printed.endswith("forked child. Start it there. True\n0 length\n")
