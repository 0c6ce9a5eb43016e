"""Each turn of a conversation reads only what is new."""

import queue

import numpy as np
import pytest

from tests.engine.driving import outputs_of, random_tokens, request_for
from tests.engine.test_read_once import assert_right
from tests.support import BYTES, needs_shared, tiny_model, tokens_read
from tests.tokenizer.templates import TEMPLATES, loaded
from tests.tokenizer.test_histories import options_for
from tokenrail import LLM
from tokenrail.cursor.compiler import CompiledConstraint
from tokenrail.engine.request import Turn
from tokenrail.models.local.requests import ChatOptions
from tokenrail.runner.prefixes import common_length
from tokenrail.types.sampling import SamplingParams

PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"f{n}", "description": "A.", "parameters": PARAMETERS},
    }
    for n in range(40)
]
# As Qwen's, it opens reasoning, and shows that only after the user's last message.
DROPS_REASONING = (
    "{% set last = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.at = loop.index %}{% endif %}{% endfor %}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}[{{ m.role }}]\n"
    "{% if m.role == 'assistant' and loop.index > last.at %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}</tool_call>{% endfor %}[end]\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n<think>{% endif %}"
)
PLAIN = DROPS_REASONING.replace("<think>", "").replace("</think>", "")


def served(model_type, folder, template=PLAIN, speculative=False):
    """A model that is given by name, as a loaded one forgets its prefixes between calls."""
    model = tiny_model(model_type, vocab_size=512, max_position_embeddings=8192)
    model.save_pretrained(folder)
    options = {"backend": "pytorch", "speculative": speculative, "max_seq_len": 8192}
    return LLM(str(folder), tokenizer=BYTES.with_chat_template(template), **options), model


def agents_turns(count):
    """A conversation at each of its turns. The user speaks again after every three calls."""
    messages = [{"role": "user", "content": "Go."}]
    for turn in range(1, count + 1):
        yield list(messages)
        call = {"id": "call_0", "function": {"name": f"f{turn}", "arguments": {"x": "y"}}}
        messages.append({"role": "assistant", "reasoning": "Hm.", "content": "So."})
        if turn % 4:
            messages[-1]["tool_calls"] = [call]
            messages.append({"role": "tool", "tool_call_id": "call_0", "content": f"Got {turn}."})
        else:
            messages.append({"role": "user", "content": f"And now the step after {turn}, please."})


@pytest.mark.parametrize(
    ("model_type", "template"),
    [("llama", PLAIN), *((each, DROPS_REASONING) for each in ("llama", "lfm2", "bloom"))],
    ids=["paged", "paged-reasoning", "hybrid-reasoning", "padded-reasoning"],
)
def test_30_turns_with_40_tools_read_only_what_is_new(model_type, template, tmp_path, monkeypatch):
    llm, model = served(model_type, tmp_path, template)
    # The conversation is far past all the bounds for other prompts.
    llm._engine.runner.cached_tokens = 100
    monkeypatch.setattr("tokenrail.runner.paged._CACHED_PROMPTS", 2)
    monkeypatch.setattr("tokenrail.runner.paged._LATEST_PROMPTS", 1)
    monkeypatch.setattr("tokenrail.runner.recurrent._CACHED_STATES", 2)
    reads, compiled, compile_ = tokens_read(llm, monkeypatch), [], CompiledConstraint.__init__
    monkeypatch.setattr(
        CompiledConstraint, "__init__", lambda *a: compiled.append(a[0]) or compile_(*a)
    )
    options = {"tools": TOOLS, "max_tokens": 1, "on_length": "truncate", "temperature": 0}
    before = []
    for turn, messages in enumerate(agents_turns(30)):
        reads.clear()
        (result,) = llm.chat(messages, logprobs=0, **options)
        prompt = result.prompt_token_ids
        new = len(prompt) - common_length(np.array(before), np.array(prompt))
        assert sum(reads) <= new + 8 <= 1.2 * new
        if turn == 29:
            assert sum(reads) <= 1.2 * (len(prompt) - len(before))
            assert_right(model, prompt, result.outputs[0])
        before = prompt
        llm.generate([random_tokens(40, f"{turn} {n}") for n in range(4)], max_tokens=1)
    assert len(compiled) == 1


def turn_for(prompt, max_tokens=1, is_first=False, **fields):
    return request_for(prompt, max_tokens, turn=Turn(len(prompt), True, is_first), **fields)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_an_output_that_comes_back_is_not_read_again(model_type, tmp_path, monkeypatch):
    llm, model = served(model_type, tmp_path)
    reads, prompt = tokens_read(llm, monkeypatch), random_tokens(50, 0)
    for turn in range(3):
        reads.clear()
        (output,) = outputs_of(llm._engine, [turn_for(prompt, 20, logprobs=0)])
        # An output's last token needs no pass, so the next turn reads it.
        assert reads[0] == (5 + 1 if turn else 50)
        assert_right(model, prompt, output)
        prompt = prompt + output.token_ids + random_tokens(5, turn)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_wrong_guesses_do_not_reach_the_next_turn(model_type, tmp_path):
    tiny_model(seed=1, vocab_size=512, max_position_embeddings=8192).save_pretrained(tmp_path / "d")
    draft = {"model": str(tmp_path / "d"), "num_speculative_tokens": 3}
    llm, model = served(model_type, tmp_path / "main", speculative=draft)
    prompt = random_tokens(50, 0)
    for turn in range(3):
        (output,) = outputs_of(llm._engine, [turn_for(prompt, 7, logprobs=0)])
        assert_right(model, prompt, output)
        prompt = prompt + output.token_ids + random_tokens(5, turn)


def test_a_batch_of_first_turns_pushes_out_no_conversation(tmp_path, monkeypatch):
    llm, _ = served("llama", tmp_path)
    engine, prompt = llm._engine, random_tokens(30, "kept")
    outputs_of(engine, [turn_for(prompt)])
    outputs_of(engine, [turn_for(random_tokens(40, n), is_first=True) for n in range(300)])
    reads = tokens_read(llm, monkeypatch)
    outputs_of(engine, [turn_for([*prompt, 5, 6])])
    assert reads == [2] and engine.runner.cells_in_use <= 32 + (8 + 32 + 1) * 40


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_the_oldest_conversation_gives_way_when_memory_is_short(model_type, tmp_path, monkeypatch):
    llm, _ = served(model_type, tmp_path)
    engine, prompts = llm._engine, [random_tokens(400, seed) for seed in range(6)]
    engine.runner.capacity, engine.runner.slot_cells = 1000, 0
    for prompt in prompts:
        outputs_of(engine, [turn_for(prompt, 3)])
    reads = tokens_read(llm, monkeypatch)
    outputs_of(engine, [turn_for([*prompts[-2], 5])])
    assert sum(reads) <= 2 and engine.runner.cells < 1100
    llm.reset_prefix_cache()
    assert engine.runner.cells_in_use == 0


def test_an_output_under_way_at_a_reset_is_not_kept(tmp_path):
    llm, _ = served("llama", tmp_path)
    engine, run = llm._engine, llm._engine.runner.run

    def run_and_reset():
        if engine.passes == 2:
            engine._inbox.put(engine._forget_prefixes)
        return run()

    engine.runner.run = run_and_reset
    outputs_of(engine, [turn_for(random_tokens(30, 0), 10)])
    engine.wait_for_step()
    assert engine.runner.cells_in_use == 0


@pytest.mark.parametrize("model_type", ["llama", "lfm2", "bloom"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_last_piece_counts_the_cached_tokens(model_type, is_streamed, tmp_path):
    llm, _ = served(model_type, tmp_path)
    llm._engine.runner.step_tokens = 16
    counts = []
    for length in (50, 90):
        pieces = queue.SimpleQueue()
        llm._engine.submit([turn_for(random_tokens(length, 0), 2)], pieces.put, is_streamed)
        while not (piece := pieces.get(timeout=60)).output:
            assert piece.cached_tokens == 0
        counts.append(piece.cached_tokens)
    assert counts == [0, 49 if model_type == "bloom" else 50]


@needs_shared
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_real_templates_next_turn_begins_with_a_kept_one(path):
    builder, kept = loaded(path)[1], []
    options = ChatOptions(TOOLS[:2], "none", True, options_for(path))
    for messages in agents_turns(6):
        if path.stem == "LFM2.5-VL":
            # It shows only the last answer's reasoning, so with that no prompt comes back.
            for message in messages:
                message.pop("reasoning", None)
        request = builder.of_chat(messages, None, SamplingParams(), options)
        assert not kept or any(request.prompt[: len(each)] == each for each in kept)
        start = request.prompt[: request.turn.shared_length - 1]
        kept = [start] if request.turn.is_question else [kept[0], start]
