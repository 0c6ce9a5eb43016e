"""Look-ups and overlap change no output, and a warm step needs neither a helper nor an upload."""

import collections
import dataclasses
import gc
import itertools
import random
import weakref

import pytest

from tests.cursor.test_states import CONSTRAINTS, SIZES
from tests.support import EXTRACTION
from tokenrail import LLM, JsonSchema, Regex
from tokenrail.cursor import states
from tokenrail.cursor.compiler import compiler_for
from tokenrail.cursor.cursor import Cursor
from tokenrail.engine.draft import Draft
from tokenrail.sampling import masks

OPTIONS = [
    {"temperature": 1, "n": 3, "max_tokens": 60},
    {"temperature": 0, "max_tokens": 50},
    {"temperature": 1.5, "n": 2, "max_tokens": 44, "top_k": 9, "repetition_penalty": 1.1},
    {"temperature": 1, "max_tokens": 48, "logprobs": 2},
    {"temperature": 1, "max_tokens": 9, "on_length": "truncate", "n": 2},
    {"temperature": 1, "max_tokens": 50, "jump_forward": False, "stop": ["b]"]},
    {"temperature": 1, "max_tokens": 50, "jump_forward": False, "min_tokens": 4},
]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return LLM(tiny_folder, max_batch_size=8)


def everything(llm, seed):
    """Outputs and streams for random constraints. The bias makes a random model close values."""
    rng, found = random.Random(seed), []
    closers = ['"', '",', "]", "}", "a", "b", ","]
    bias = {llm.tokenizer.encode(text)[0]: 7.0 for text in closers} | {2: 6.0}
    for options in OPTIONS:
        constraints = [None, *rng.choices(CONSTRAINTS, k=4)] * 2
        prompts = [f"{rng.choice('xyz')} {number}: " for number in range(len(constraints))]
        options = options | {"seed": seed, "logit_bias": bias}
        results = llm.generate(prompts, constraint=constraints, **options)
        found += [dataclasses.asdict(output) for result in results for output in result.outputs]
        pieces = list(llm.stream(prompts[1], constraint=constraints[1], **options | {"n": 1}))
        assert "".join(piece.text for piece in pieces) == pieces[-1].output.text
        assert pieces[-1].output == results[1].outputs[0]
    return found


def test_outputs_are_the_same_with_any_tables_and_overlap(llm, monkeypatch):
    found = []
    for size, overlaps in itertools.product(SIZES.values(), (False, True)):
        monkeypatch.setattr(states, "MOST_BYTES", size)
        monkeypatch.setattr(masks, "MOST_BYTES", max(size, 1))
        monkeypatch.setattr(llm._engine, "overlaps", overlaps)
        llm._engine._masks = masks.MaskTable(llm._engine.runner.device)
        if not overlaps:
            for table in list(states._tables.values()):
                table.clear()
        found.append(everything(llm, 1))
    assert all(each == found[0] for each in found)
    assert sum(bool(output["fields"]) for output in found[0]) > 10


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_warm_request_takes_the_slow_way_only_to_begin_and_end(llm, overlaps, monkeypatch):
    monkeypatch.setattr(llm._engine, "overlaps", overlaps)
    monkeypatch.setattr(llm._engine, "_drafter", None)
    schema, commits = JsonSchema(EXTRACTION[0]["schema"]), []
    options = {"constraint": schema, "seed": 0, "logit_bias": {llm.tokenizer.encode('",')[0]: 9}}
    cold = llm.generate("Text:", **options)[0].outputs[0]
    commit, passes = Draft.commit, llm._engine.passes
    monkeypatch.setattr(Draft, "commit", lambda draft: commits.append(commit(draft)))
    monkeypatch.setattr(Cursor, "fill", None)
    monkeypatch.setattr(masks.MaskTable, "_write", None)
    assert llm.generate("Text:", **options)[0].outputs[0] == cold and cold.valid
    assert len(commits) <= 3 and llm._engine.passes - passes > 8


def test_only_the_latest_constraints_with_one_output_keep_their_tables(llm, monkeypatch):
    monkeypatch.setattr(states, "_MOST_ON_TRIAL", 2)
    monkeypatch.setattr(states, "_on_trial", collections.deque())
    tables = []
    for number, uses in enumerate([2, 1, 1, 1]):
        before = set(states._tables.values())
        for _ in range(uses):
            llm.generate("Text:", constraint=Regex(f"[u-w]{{2}}{number}"))
        tables += set(states._tables.values()) - before
    assert [bool(table.size) for table in tables] == [True, False, True, True]


def test_a_finished_request_needs_no_collector_to_free_its_constraint(llm):
    compiler = compiler_for(llm.tokenizer)
    compiler._compile_shared.cache_clear()
    before = set(states._tables.values())
    gc.disable()
    try:
        llm.generate("Text:", constraint=Regex("[x-z]{3}!"))
        (table,) = map(weakref.ref, set(states._tables.values()) - before)
        # This takes the place of whatever the engine's threads last held.
        llm.generate("Text:", max_tokens=2)
        compiler._compile_shared.cache_clear()
        assert table() is None
    finally:
        gc.enable()
