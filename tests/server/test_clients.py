"""Real clients against a real server process."""

import json
import re

import openai
import pydantic
import pytest

from tests.support import EXTRACTION, SMOL, install, run_python, with_python_path

MESSAGES = EXTRACTION[0]["messages"]
TEXT = "你好 🙂 naïve"


class Person(pydantic.BaseModel):
    full_name: str
    age_in_years: int


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as opened:
        yield opened


def test_parse_gives_an_instance(client):
    model = client.models.list().data[0].id
    answer = client.chat.completions.parse(
        model=model, messages=MESSAGES, response_format=Person, temperature=0
    )
    assert answer.choices[0].message.parsed == Person(full_name="Lea Roth", age_in_years=67)
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + answer.usage.completion_tokens


def test_a_stream_equals_the_whole_answer(client):
    request = {
        "model": SMOL,
        "messages": MESSAGES,
        "n": 2,
        "seed": 4,
        "max_tokens": 20,
        "stop": ["."],
    }
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert own[-1].finish_reason == choice.finish_reason
    assert last.usage == whole.usage


def test_a_forced_tool_call(client):
    tool = openai.pydantic_function_tool(Person)
    choice = {"type": "function", "function": {"name": "Person"}}
    request = {
        "model": SMOL,
        "messages": MESSAGES,
        "tools": [tool],
        "tool_choice": choice,
        "temperature": 0,
    }
    with client.chat.completions.stream(**request) as stream:
        answers = [client.chat.completions.parse(**request), stream.get_final_completion()]
    for answer in answers:
        assert answer.choices[0].finish_reason == "tool_calls"
        assert isinstance(answer.choices[0].message.tool_calls[0].function.parsed_arguments, Person)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_logprobs_bytes_spell_the_text(client, is_streamed):
    options = {
        "logprobs": True,
        "top_logprobs": 20,
        "stream": is_streamed,
        "extra_body": {"guided_choice": [TEXT]},
    }
    answer = client.chat.completions.create(model=SMOL, messages=MESSAGES, **options)
    entries = [
        entry
        for part in (answer if is_streamed else [answer])
        for entry in part.choices[0].logprobs.content
    ]
    assert b"".join(bytes(entry.bytes) for entry in entries) == TEXT.encode()
    assert all(
        len(entry.top_logprobs) == 20 and entry.logprob <= entry.top_logprobs[0].logprob
        for entry in entries
    )


def test_completions(client):
    options = {"n": 2, "logprobs": 2, "extra_body": {"guided_regex": " [a-z]{2} [a-z]{3}"}}
    choices = client.completions.create(model=SMOL, prompt=["One", "Two"], **options).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    for choice in choices:
        assert "".join(choice.logprobs.tokens) == choice.text
        assert choice.logprobs.text_offset[:2] == [0, len(choice.logprobs.tokens[0])]
    assert (
        client.completions.create(model=SMOL, prompt="One", echo=True, max_tokens=1)
        .choices[0]
        .text.startswith("One")
    )
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="One")


def test_langchain(server):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=SMOL, base_url=f"{server.url}/v1", api_key="unused", temperature=0)
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            chat.with_structured_output(Person, method=method).invoke(MESSAGES), Person
        )


def test_instructor(client):
    import instructor

    patched = instructor.from_openai(client)
    options = {"model": SMOL, "messages": MESSAGES, "temperature": 0}
    assert isinstance(patched.chat.completions.create(response_model=Person, **options), Person)


TRL_CLIENT = """
import json, sys
import trl.generation.vllm_client as module
module.is_vllm_available = lambda: True
client = module.VLLMClient(base_url=sys.argv[1])
options = {"n": 2, "structured_outputs_regex": r" \\d{4}"}
chats = [[{"role": "user", "content": "a"}]] * 2
answers = [client.generate(["a", "b c"], **options), client.chat(chats, **options)]
print(json.dumps(answers))
"""


@pytest.mark.parametrize("release", ["installed", "1.10.0"])
def test_trls_own_client(release, server, tokenizer, tmp_path):
    if release != "installed":
        install(tmp_path, "--no-deps", f"trl=={release}")
    printed = run_python("-c", TRL_CLIENT, server.url, env=with_python_path(tmp_path))
    for answer in json.loads(printed.splitlines()[-1]):
        assert len(answer["completion_ids"]) == 4 and len(answer["prompt_ids"]) == 2
        for ids, logprobs in zip(answer["completion_ids"], answer["logprobs"], strict=True):
            assert re.fullmatch(r" \d{4}", tokenizer.decode(ids, skip_special_tokens=True))
            assert len(logprobs) == len(ids)


def test_the_reports_on_fields_come_on_request(tiny_server):
    schema = {"type": "object", "required": ["q"]}
    schema["properties"] = {"q": {"type": "string", "x-quote": True}}
    body = {
        "messages": [{"role": "user", "content": " 北"}],
        "structured_outputs": {"json": schema},
    }

    def choice(**more):
        return tiny_server.http.post("/v1/chat/completions", json=body | more).json()["choices"][0]

    assert "fields" not in choice()
    report = choice(return_fields=True)["fields"]["/q"]
    assert (report["span"], report["origin"]) == ([1, 2], "model") and report["confidence"] <= 1
