"""Whatever a model writes is judged here, and asked for again."""

import enum
import json
import math

import pydantic
import pytest

import tokenrail
from tests.models.mock_server import calls, completion, error, events

ASK = [{"role": "user", "content": "Ada Lovelace lives in London."}]


class Person(pydantic.BaseModel):
    name: tokenrail.Quote
    age: int | None = None

    @pydantic.field_validator("age")
    @classmethod
    def _is_plausible(cls, age):
        if age == 666:
            raise KeyError("unlucky")
        assert age is None or age < 130, "nobody is so old"
        return age


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("find", city={"type": "string", "x-quote": True}), tool("rest")]
GOOD = '{"name": "Ada"}'


@pytest.mark.parametrize(
    ("constraint", "bad", "reason", "good", "value"),
    [
        (Person, "Sure!", "not JSON", GOOD, Person(name="Ada")),
        (Person, '{"name": "Bob"}', "does not stand in", GOOD, Person(name="Ada")),
        (Person, '{"name": "Love"}', "whole words", GOOD, Person(name="Ada")),
        (Person, '{"name": "Ada", "age": 200}', "so old", GOOD, Person(name="Ada")),
        (Person, '{"name": "Ada", "age": 666}', "KeyError", GOOD, Person(name="Ada")),
        (Person, '{"name": "Ada", "pet": 1}', "not declared", GOOD, Person(name="Ada")),
        (Person, '{"name": "\\ud800"}', "", GOOD, Person(name="Ada")),
        (Person, "[" * 5000, "", f"<think>Hm</think>\n```json\n{GOOD}\n```", Person(name="Ada")),
        ({"type": "number"}, "NaN", "", '{"value": 1.50}', 1.5),
        (list[int], '{"value": ["a"]}', "integer", '{"value": [1]}', [1]),
        (Mood, "Glad", "'G' cannot", '{"value": "sad"}', Mood.SAD),
        (tokenrail.Regex(r"\d+"), "12a", "'a' cannot", "12\n", "12"),
        (tokenrail.Grammar('root ::= "(" root? ")"'), "(()", "too early", "(())", "(())"),
    ],
)
def test_a_bad_answer_is_asked_for_again(served, constraint, bad, reason, good, value):
    server, llm = served([bad, good, bad])
    (output,) = llm.chat(ASK, constraint=constraint, temperature=0)[0].outputs
    assert (output.valid, output.value) == (True, value)
    _, shown, complaint = server.bodies[1]["messages"]
    assert shown["content"][:9] in bad and reason in complaint["content"]
    (output,) = llm.chat(ASK, constraint=constraint, temperature=0)[0].outputs
    assert (output.valid, output.value, output.fields) == (False, None, {})
    assert reason in output.error and len(server.bodies) == 5


def test_a_raw_prompt_is_drawn_anew(served):
    server, llm = served(lambda body: "7" if body["temperature"] else "seven")
    (result,) = llm.generate("3 + 4 =", constraint=tokenrail.Regex(r"\d"), temperature=0, seed=1)
    first, second = server.bodies
    assert result.outputs[0].value == "7" and server.paths[-1] == "/v1/completions"
    assert first["prompt"] == second["prompt"] and first["seed"] != second["seed"]


def test_each_sample_has_a_seed_of_its_own(served):
    _, llm = served(lambda body: str(body["seed"]))
    first, again = ([o.text for o in llm.chat(ASK, n=3, seed=5)[0].outputs] for _ in range(2))
    assert first == again and first[0] == "5" and len(set(first)) == 3


def test_a_cut_off_or_declined_answer_says_so(served):
    declined = completion(None, refusal="I will not")
    server, llm = served([completion('{"name": "A', finish_reason="length"), declined])
    (output,) = llm.chat(ASK, constraint=Person, on_length="truncate")[0].outputs
    assert (output.valid, output.finish_reason, len(server.bodies)) == (False, "length", 1)
    assert "raise max_tokens" in output.error
    assert "I will not" in llm.chat(ASK)[0].outputs[0].error


@pytest.mark.parametrize(
    ("bad", "options", "reason"),
    [
        (calls(("fly", "{}")), {}, "call of 'fly'"),
        (calls(("find", '{"city": 1}')), {}, "arguments of find"),
        (calls(("find", '{"city": "Paris"}')), {}, "does not stand in"),
        (calls(("find", '{"city": "Lon')), {}, "not JSON"),
        (calls(("rest", "")), {"tool_choice": "find"}, "call of 'rest'"),
        ("No need.", {"tool_choice": "required"}, "no tool call"),
        (calls(("rest", ""), ("rest", "{}")), {"parallel_tool_calls": False}, "only one"),
    ],
)
def test_tool_calls_are_judged(served, bad, options, reason):
    server, llm = served([bad, calls(("find", '{"city": "London"}')), bad])
    good, spoilt = (llm.chat(ASK, tools=TOOLS, **options)[0].outputs[0] for _ in range(2))
    assert good.tool_calls == [tokenrail.ToolCall("find", {"city": "London"})]
    assert (good.valid, good.finish_reason, spoilt.valid) == (True, "tool_calls", False)
    assert reason in spoilt.error and "x-quote" not in json.dumps(server.bodies[0])


def test_a_tool_loop_goes_round(served):
    server, llm = served([calls(("rest", "{}")), "Done."])
    *_, last = llm.stream(ASK, tools=TOOLS)
    assert [(call.name, call.arguments) for call in last.calls] == [("rest", "{}")]
    turn = {"role": "assistant", "tool_calls": [last.output.tool_calls[0].to_openai()]}
    history = [*ASK, turn, {"role": "tool", "tool_call_id": "c1", "content": "Rested"}]
    (output,) = llm.chat(history, tools=TOOLS, tool_choice="none")[0].outputs
    assert (output.text, output.valid) == ("Done.", None)
    assert server.bodies[1]["messages"][1]["tool_calls"] == turn["tool_calls"]
    assert server.bodies[1]["tool_choice"] == "none"


def test_a_stream_is_judged_and_never_takes_text_back(served):
    server, llm = served([events('{"name": ', '"Bob"}'), "x", "12"])
    pieces = list(llm.stream(ASK, constraint=Person))
    assert [piece.text for piece in pieces] == ['{"name": ', '"Bob"}', ""]
    assert (pieces[-1].output.valid, len(server.bodies)) == (False, 1)
    # What the server cannot enforce waits until it has been judged.
    (piece,) = llm.stream(ASK, constraint=tokenrail.Grammar("root ::= [0-9]+"))
    assert (piece.text, piece.output.valid) == ("12", True)


def reports(served, name, age):
    tokens = [('{"name": ', 0), name, (', "age": ', 0), age, ("}", 0), ("<|end|>", -3)]
    text = "".join(token[0] for token in tokens[:-1])
    _, llm = served([completion(text, tokens)])
    return llm.chat(ASK, constraint=Person)[0].outputs[0].fields


def test_confidence_comes_from_logprobs(served):
    fields = reports(served, ('"London"', math.log(0.8)), ("36", math.log(0.3)))
    assert fields["/name"].span == (22, 28) and fields["/age"].span is None
    assert [each.confidence for each in fields.values()] == pytest.approx([0.8, 0.3])


def test_what_the_constraint_forbids_counts_half(served):
    top = [('"Bob"', math.log(0.6)), ('"Ada"', math.log(0.3)), ('"London"', math.log(0.1))]
    fields = reports(served, (*top[1], *top), ("36", 0))
    assert fields["/name"].confidence == pytest.approx(math.sqrt(0.3 * 0.3 / 0.4))


@pytest.mark.parametrize("junk", [math.nan, math.inf, None, "high", 2.5])
def test_junk_never_becomes_a_confidence(served, junk):
    fields = reports(served, ('"Ada"', -0.1), ("36", junk))
    assert [each.confidence for each in fields.values()] == [pytest.approx(math.exp(-0.1)), None]


@pytest.mark.parametrize("tokens", [None, [("other", -1.0)], [(7, -1.0)]])
def test_without_logprobs_there_are_spans_and_no_confidence(served, tokens):
    _, llm = served([completion(GOOD, tokens)])
    (output,) = llm.extract("Call Ada", Person)
    assert (output.fields["/name"].span, output.fields["/name"].confidence) == ((5, 8), None)


def test_a_quote_may_leave_out_its_sources_layout(served):
    _, llm = served([completion('{"name": "Ada Lovelace"}', None)])
    (output,) = llm.extract("Call Ada\r\nLove-\r\nlace, yes, Ada  Lovelace", Person)
    report = output.fields["/name"]
    assert output.valid and output.value.name == "Ada Lovelace"
    assert (report.span, report.spans) == ((5, 21), ((5, 21), (28, 41)))


def test_a_record_may_leave_out_what_its_class_lets_it(served):
    server, llm = served([GOOD])
    (output,) = llm.extract("Call Ada", Person)
    assert (output.value, len(server.bodies)) == (Person(name="Ada"), 1)


def test_a_character_of_several_tokens_is_no_rival_to_itself(served):
    # As llama.cpp gives it: the whole character, with the id and the top of its last token.
    reply = completion('"北"', [('"', 0), ("北", math.log(0.9), ("?", math.log(0.9))), ('"', 0)])
    joined = reply.body["choices"][0]["logprobs"]["content"][1]
    joined["id"] = 241
    joined["top_logprobs"][0] |= {"id": 241, "bytes": [151]}
    _, llm = served([reply], "llamacpp")
    (output,) = llm.extract("南北", tokenrail.Quote)
    assert output.fields[""].confidence == pytest.approx(0.9)


@pytest.mark.parametrize("owner", ["vllm", "someone"])
def test_a_choices_logprobs_are_those_of_the_choice_alone(served, owner):
    top = [("The", math.log(0.6)), ("sad", math.log(0.3)), ("glad", math.log(0.1))]
    label, end = (*top[1], *top), ("<|end|>", math.log(0.2), (".", math.log(0.8)))
    tokens = [label] if owner == "vllm" else [('{"value": "', -9), label, ('"}', -2)]
    _, llm = served([completion("".join(token[0] for token in tokens), [*tokens, end])], owner)
    (output,) = llm.chat(ASK, constraint=Mood, logprobs=0)[0].outputs
    total = sum(entry.constrained_logprob for entry in output.logprobs)
    assert (output.value, math.exp(total)) == (Mood.SAD, pytest.approx(0.3 / 0.4))
    assert not any(entry.top for entry in output.logprobs)


def test_labels_are_weighed_by_the_tokens_passed_over(served):
    first = [("Good", 0.5), ("bad", 0.2), ("Bad", 0.1), ("The", 0.15), ("A", 0.02)]
    second = [("<|end|>", 0.6), (" enough", 0.2), ("ness", 0.1)]
    first, second = ([(t, math.log(p)) for t, p in top] for top in (first, second))
    _, llm = served([completion("Good", [(*first[0], *first), (*second[0], *second)])], "vllm")
    (shares,) = llm.classify(ASK, ["good", "good enough", "bad", "other"])
    masses = {"good": 0.5 * 0.6, "good enough": 0.5 * 0.2, "bad": 0.3, "other": 0.02 / 2}
    assert shares == pytest.approx({k: mass / sum(masses.values()) for k, mass in masses.items()})


def test_without_logprobs_the_written_label_is_all_there_is(served):
    def script(body):
        if "logprobs" in body:
            return error(400, "logprobs is not supported")
        return '{"value": "sad"}' if "Ada" in str(body) else "Who knows?"

    _, llm = served(script)
    ada, other = llm.classify([ASK, [{"role": "user", "content": "Hm"}]], Mood)
    assert (ada, other) == ({Mood.GLAD: 0, Mood.SAD: 1}, {}) and "no label" in other.error
    ada, other = llm.extract(["Ada", "Hm"], Mood)
    assert (ada.value, ada.fields[""].confidence, other.valid) == (Mood.SAD, None, False)
