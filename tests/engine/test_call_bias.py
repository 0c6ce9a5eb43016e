"""The request's words settle a call's close choices, and no others."""

import json

import pytest

from tests.support import model_that_answers
from tokenrail import LLM, ToolCall


def tool(name, description, *optional):
    properties = {key: {"type": "string"} for key in ("city", *optional)}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("hotels", "Book a room."), tool("weather", "Get the forecast.", "unit")]
PLAIN = ToolCall("weather", {"city": "Oslo"})
WITH_UNIT = ToolCall("weather", {"city": "Oslo", "unit": "K"})
# A question, the model's first choice, and the call that the question supports.
CASES = {
    "tool": ("The forecast for Oslo?", ToolCall("hotels", {"city": "Oslo"}), PLAIN),
    "value": ("The forecast for Oslo?", ToolCall("weather", {"city": "Rome"}), PLAIN),
    "invented": ("The forecast for Oslo?", WITH_UNIT, PLAIN),
    "missing": ("The forecast for Oslo, with the unit of physics?", PLAIN, WITH_UNIT),
}
cases = pytest.mark.parametrize(("question", "first", "supported"), CASES.values(), ids=CASES)
OPTIONS = {"tools": TOOLS, "parallel_tool_calls": False, "temperature": 0}


def torn_between(first, second, chance, tokenizer):
    def written(call):
        body = json.dumps({"name": call.name, "arguments": call.arguments})
        return f"<tool_call>\n{body}\n</tool_call>"

    answers = {written(first): chance, written(second): 1 - chance}
    model = model_that_answers(lambda _: answers, tokenizer)
    return LLM(model, tokenizer=tokenizer, backend="pytorch")


def calls(llm, messages, **options):
    return llm.chat(messages, **OPTIONS, **options)[0].outputs[0].tool_calls


@cases
def test_a_close_choice_follows_the_request_but_not_in_a_rollout(
    question, first, supported, tokenizer
):
    llm, messages = (
        torn_between(first, supported, 0.7, tokenizer),
        [{"role": "user", "content": question}],
    )
    assert calls(llm, messages) == [supported]
    assert list(llm.stream(messages, **OPTIONS))[-1].output.tool_calls == [supported]
    assert calls(llm, messages, jump_forward=False, on_length="truncate") == [first]


@cases
def test_a_clear_choice_stands(question, first, supported, tokenizer):
    llm = torn_between(first, supported, 0.99, tokenizer)
    assert calls(llm, [{"role": "user", "content": question}]) == [first]


def test_after_a_result_the_model_picks_the_tool_and_copies_from_the_result(tokenizer):
    messages = [
        {"role": "user", "content": "The forecast for my town?"},
        {"role": "assistant", "tool_calls": [PLAIN.to_openai()]},
        {"role": "tool", "content": "Sun in Bergen"},
    ]
    room = ToolCall("hotels", {"city": "Bergen"})
    other_tool, other_city = ToolCall("weather", room.arguments), ToolCall("hotels", {"city": "X"})
    assert calls(torn_between(room, other_tool, 0.7, tokenizer), messages) == [room]
    assert calls(torn_between(other_city, room, 0.7, tokenizer), messages) == [room]
