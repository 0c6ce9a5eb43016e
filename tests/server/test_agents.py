"""The official clients against /v1/responses and /v1/messages, and what agents send."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.support import SMOL

QUESTION = "Give name and age as JSON: Lea Roth is 67."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city"}
ASKED = {"role": "user", "content": "What is the weather in Oslo?"}
SUM = {"syntax": "lark", "definition": 'start: "\\"" sum\nsum: "1" | "(" sum "+" "2" ")"'}


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def test_responses_parse_and_stream(client):
    options = {"model": SMOL, "input": QUESTION, "text_format": Person, "temperature": 0}
    response = client.responses.parse(**options)
    assert response.output_parsed == Person(name="Lea Roth", age=67)
    with client.responses.stream(**options) as stream:
        deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == response.output_parsed
    assert "".join(deltas) == response.output_text and len(deltas) > 2
    raw = client.responses.with_raw_response.create(model=SMOL, input="Hi", max_output_tokens=2)
    short = openai.types.responses.Response.model_validate_json(raw.text)
    assert (short.status, short.usage.output_tokens) == ("incomplete", 2)


def test_responses_run_a_tool_loop(client):
    options = {"model": SMOL, "temperature": 0, "max_output_tokens": 40}
    options["tools"] = [{"type": "function", **WEATHER, "parameters": CITY, "strict": True}]
    choice = {"type": "function", "name": "get_weather"}
    with client.responses.stream(input=[ASKED], tool_choice=choice, **options) as stream:
        deltas = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"} and "".join(deltas) == call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 degrees"}
    turns = [ASKED, call.model_dump(exclude_none=True), result]
    assert "17" in client.responses.create(input=turns, tool_choice="none", **options).output_text


def test_a_custom_tools_input_obeys_its_grammar(client):
    tool = {"name": "add", "format": {"type": "grammar", "grammar": SUM}}
    options = {"model": SMOL, "tool_choice": "required", "parallel_tool_calls": False}
    tools = [{"type": "custom", "custom": tool}]
    message = (
        client.chat.completions.create(messages=[ASKED], tools=tools, max_tokens=40, **options)
        .choices[0]
        .message
    )
    assert message.tool_calls[0].custom.input.strip('"(').startswith("1")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
    client.chat.completions.create(model=SMOL, messages=[ASKED, message, result], max_tokens=1)
    flat = [
        {
            "type": "custom",
            "name": "add",
            "format": {"type": "grammar", "syntax": "regex", "definition": r"1\n2"},
        }
    ]
    (call,) = client.responses.create(input="Go.", tools=flat, **options).output
    assert (call.type, call.input) == ("custom_tool_call", "1\n2")


def test_arguments_stream_in_pieces(client):
    text = {"type": "string", "minLength": 60, "maxLength": 70}
    function = {"name": "write", "parameters": {"properties": {"text": text}, "required": ["text"]}}
    tools = [{"type": "function", "function": function}]
    chunks = client.chat.completions.create(
        model=SMOL, messages=[ASKED], tools=tools, tool_choice=tools[0], seed=0, stream=True
    )
    first, *later = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert first.id and first.function.name == "write" and len(later) > 3
    assert not any(call.id or call.function.name for call in later)
    whole = "".join(call.function.arguments for call in [first, *later])
    assert 60 <= len(json.loads(whole)["text"]) <= 70


def test_messages_parse_stream_and_stop(claude):
    options = {"model": SMOL, "max_tokens": 40, "extra_body": {"temperature": 0}}
    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    parsed = claude.messages.parse(messages=messages, output_format=Person, **options)
    assert parsed.parsed_output == Person(name="Lea Roth", age=67)
    assert (
        claude.messages.count_tokens(model=SMOL, messages=messages).input_tokens
        == parsed.usage.input_tokens
    )
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3,"}]
    with claude.messages.stream(messages=begun, stop_sequences=[" 6"], **options) as stream:
        assert "".join(stream.text_stream) == " 4, 5,"
        final = stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence) == ("stop_sequence", " 6")
    with pytest.raises(anthropic.NotFoundError, match="is not served here"):
        claude.messages.create(model="other", messages=messages, max_tokens=1)


def test_messages_run_a_tool_loop(claude):
    options = {"model": SMOL, "max_tokens": 40, "extra_body": {"temperature": 0}}
    options["tools"] = [{**WEATHER, "input_schema": CITY}]
    choice = {"type": "tool", "name": "get_weather"}
    with claude.messages.stream(messages=[ASKED], tool_choice=choice, **options) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "17 degrees"}
    turns = [
        ASKED,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    last = claude.messages.create(messages=turns, tool_choice={"type": "none"}, **options)
    assert "17" in last.content[0].text


def test_an_echo_scores_the_prompt(client, smol):
    prompt = "Bern is a town. " * 70
    options = {"model": SMOL, "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
    alone = client.completions.create(max_tokens=0, **options).choices[0]
    assert alone.text == prompt == "".join(alone.logprobs.tokens)
    ids = smol.tokenizer.encode(prompt)
    (entry,) = (
        smol.generate([ids[:-2]], logit_bias={ids[-2]: 100}, max_tokens=1, logprobs=0)[0]
        .outputs[0]
        .logprobs
    )
    assert alone.logprobs.token_logprobs[0] is None and len(ids) > 256
    assert alone.logprobs.token_logprobs[-2] == pytest.approx(entry.logprob, abs=1e-3)
    more = client.completions.create(
        max_tokens=1, extra_body={"prompt_logprobs": 0}, **options
    ).choices[0]
    assert len(more.logprobs.tokens) == len(ids) + 1
    assert more.prompt_logprobs[-2][str(ids[-2])]["logprob"] == pytest.approx(
        entry.logprob, abs=1e-3
    )


def test_llama_cpps_fields_and_an_unknown_route(server):
    def text(**fields):
        return server.http.post("/v1/completions", json={"prompt": "x", **fields}).json()[
            "choices"
        ][0]["text"]

    assert (text(grammar='root ::= "a"'), text(json_schema={"const": 1})) == ("a", "1")
    unknown = server.http.post("/v1/embeddings", json={})
    assert unknown.status_code == 404 and "POST /v1/responses" in unknown.json()["error"]["message"]


def test_both_apis_carry_reasoning_and_take_it_back(serving, tiny_folder):
    template = (
        "{% for m in messages %}{{ m.reasoning_content }}</think>{{ m.content }}{% endfor %}<think>"
    )
    with serving("--model", tiny_folder, "--chat-template", template) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        options = {
            "model": tiny_folder,
            "text_format": pydantic.create_model("Sure", yes=bool),
            "max_output_tokens": 60,
        }
        with client.responses.stream(
            input=[ASKED], extra_body={"thinking_budget": 5}, **options
        ) as stream:
            response = stream.get_final_response()
        assert [item.type for item in response.output] == ["reasoning", "message"]
        assert response.output[0].content[0].text
        again = client.responses.create(
            model=tiny_folder, input=[ASKED, *response.output, ASKED], max_output_tokens=1
        )
        assert again.usage.input_tokens > 2 * response.usage.input_tokens + 5

        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        options = {
            "model": tiny_folder,
            "max_tokens": 20,
            "thinking": {"type": "enabled", "budget_tokens": 5},
        }
        with claude.messages.stream(messages=[ASKED], **options) as stream:
            message = stream.get_final_message()
        assert [block.type for block in message.content] == ["thinking", "text"]
        history = [ASKED, {"role": "assistant", "content": message.content}, ASKED]
        again = claude.messages.create(messages=history, **options)
        assert again.usage.input_tokens > 2 * message.usage.input_tokens + 5


def test_a_structural_tag_comes_in_both_of_vllms_fields(client):
    call = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": CITY}, "end": "</f>"}
    spec = {"type": "structural_tag", "format": {"type": "tag", **call}}
    fields = [
        {"response_format": spec},
        {"structured_outputs": {"structural_tag": json.dumps(spec)}},
    ]
    for own in fields:
        answer = client.chat.completions.create(
            model=SMOL, messages=[ASKED], temperature=0, extra_body=own
        )
        content = answer.choices[0].message.content
        assert json.loads(content.removeprefix("<f>").removesuffix("</f>")) == {"city": "Oslo"}
