"""An output that is cut off anywhere says so, and never raises."""

import json

import pytest

from tokenrail import Grammar, JsonSchema, Regex

AWKWARD = {"a,}": ['x, "y"]', {"": [], "\\": "naïve 🙂 {["}], "b": [[], -1.5, None]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"const": AWKWARD}}}]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    "asked",
    [
        {"constraint": JsonSchema({"const": AWKWARD})},
        {"constraint": JsonSchema({"const": "Hello, world]}"})},
        {"constraint": JsonSchema({"const": [AWKWARD]}, whitespace="indented"), "logprobs": 1},
        {"constraint": JsonSchema({"const": AWKWARD}), "jump_forward": False},
        {"constraint": Regex("[🙂好]{6}")},
        {"constraint": Grammar('root ::= "((" [é🙂]{3} "))"')},
        {"tools": TOOLS, "tool_choice": "f"},
    ],
    ids=lambda asked: str(asked)[:50],
)
def test_at_every_length(asked, tiny):
    options = {"seed": 0, "on_length": "truncate", **asked}
    whole = tiny.chat(HELLO, **options)[0].outputs[0]
    assert whole.valid
    for length in range(1, len(whole.token_ids) - 1):
        output = list(tiny.stream(HELLO, max_tokens=length, **options))[-1].output
        assert (output.valid, output.value, output.finish_reason) == (False, None, "length")
        assert output.token_ids == whole.token_ids[:length] and "cut off" in output.error


def test_by_a_stop_string_at_every_character(tiny):
    constraint = JsonSchema({"const": [AWKWARD["a,}"][0], "\\é", []]}, whitespace="spaced")
    text = tiny.chat(HELLO, constraint=constraint, seed=0)[0].outputs[0].text
    assert json.loads(text)
    for start in range(len(text)):
        output = tiny.chat(HELLO, constraint=constraint, seed=0, stop=text[start:])[0].outputs[0]
        assert (output.valid, output.text) == (False, text[: text.index(text[start:])])
