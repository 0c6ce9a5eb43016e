"""Stored responses, endings, usage and errors, as agents rely on them."""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.server.stand_in import calling, thinking
from tokenrail.server.responses.store import ResponseStore

HELLO = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
OSLO = calling("weather", '{"city": "Oslo"}')


def create(stand_in, **options):
    return stand_in.client.responses.create(model="m", **options)


def streamed(stand_in, **options):
    """The events of a response, each of which the client has checked against its type."""
    events = list(create(stand_in, stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    return events


def test_stored_responses_and_items_give_the_prompt_of_the_whole_history(stand_in):
    stand_in.wish = thinking("Ask.") + OSLO
    first = streamed(stand_in, input=HELLO, instructions="Be old.", tools=[WEATHER])[-1].response
    result = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "17"}]
    stand_in.wish = "It is warm."
    second = create(stand_in, input=result, previous_response_id=first.id)
    prompts = []
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    bare = {"type": "reasoning", "id": first.output[0].id, "summary": []}
    for options in [
        {"input": [*HELLO, *first.output, *result, *second.output, *HELLO]},
        {"input": [*HELLO, *references, *result, *second.output, *HELLO]},
        {"input": [*HELLO, bare, first.output[1], *result, *second.output, *HELLO]},
        {"input": HELLO, "previous_response_id": second.id},
    ]:
        create(stand_in, **options)
        prompts.append(stand_in.prompt)
    assert len(set(prompts)) == 1 and "Be old." not in prompts[0]
    assert all(text in prompts[0] for text in ("Ask.", "Oslo", "17", "It is warm."))
    assert stand_in.client.responses.retrieve(second.id) == second
    stand_in.client.responses.delete(first.id)
    create(stand_in, input=HELLO, previous_response_id=second.id)
    assert stand_in.prompt == prompts[0]


def test_what_is_not_stored_cannot_be_referred_to(stand_in):
    unstored, deleted = create(stand_in, input="Hi", store=False), create(stand_in, input="Hi")
    stand_in.client.responses.delete(deleted.id)
    assert (unstored.store, deleted.store) == (False, True)
    for response in (unstored, deleted):
        with pytest.raises(openai.BadRequestError) as caught:
            create(stand_in, input="Hi", previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError, match="item_reference"):
            create(stand_in, input=[{"type": "item_reference", "id": response.output[0].id}])
        with pytest.raises(openai.NotFoundError):
            stand_in.client.responses.retrieve(response.id)


def test_the_store_is_bounded_in_bytes_and_time():
    async def check():
        store = ResponseStore(10_000, 0.01)
        for name in "abc":
            assert store.add(b" " * 3000, {"id": name, "output": [{"id": name.upper()}]})
        assert not store.add(b" " * 10_000, {"id": "d", "output": []})
        assert [bool(store.response(name)) for name in "abcd"] == [False, True, True, False]
        assert store.item("A") is None and json.loads(store.item("B")) == {"id": "B"}
        await asyncio.sleep(0.02)
        assert store.response("c") is None and store.item("C") is None

    asyncio.run(check())


def test_references_cannot_multiply_a_body_without_end(stand_in):
    stand_in.wish = "word " * 30
    reference = {"id": create(stand_in, input="Hi").output[0].id}
    response = stand_in.http.post("/v1/responses", json={"input": [reference] * 60_000})
    assert "The stored part of the input has over" in response.json()["error"]["message"]


def test_reasoning_comes_back_in_the_opaque_fields(stand_in):
    stand_in.wish = thinking("Ponder é.") + "Hello."
    item, _ = create(
        stand_in, input="Hi", store=False, include=["reasoning.encrypted_content"]
    ).output
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": item.encrypted_content}
    for context in ("all_turns", "current_turn"):
        create(stand_in, input=[*HELLO, opaque, *HELLO], reasoning={"context": context})
        assert ("Ponder é." in stand_in.prompt) == (context == "all_turns")
    options = {
        "model": "m",
        "max_tokens": 50,
        "thinking": {"type": "adaptive", "display": "omitted"},
    }
    with stand_in.claude.messages.stream(messages=HELLO, **options) as stream:
        content = stream.get_final_message().content
    assert [content[0].thinking, content[1].text] == ["", "Hello."]
    history = [*HELLO, {"role": "assistant", "content": content}] * 2 + HELLO
    for keep, count in [("all", 2), ({"type": "thinking_turns", "value": 1}, 1)]:
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        stand_in.claude.beta.messages.create(messages=history, context_management=edits, **options)
        assert stand_in.prompt.count("Ponder é.") == count


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "expected"),
    [
        ({"type": "shell"}, "shell", {"commands": ["ls"]}, {"action": {"commands": ["ls"]}}),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls"]},
            {"action": {"type": "exec", "command": ["ls"], "env": {}}},
        ),
        (
            {"type": "apply_patch"},
            "apply_patch",
            {"type": "create_file", "path": "a", "diff": "+b"},
            {"operation": {"type": "create_file", "path": "a", "diff": "+b"}},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            "tool_search",
            {"query": "a"},
            {"arguments": {"query": "a"}},
        ),
        (
            {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]},
            "sky.weather",
            {"city": "Oslo"},
            {"name": "weather", "namespace": "sky"},
        ),
    ],
)
def test_a_tool_is_called_in_its_own_form_and_taken_back(tool, name, arguments, expected, stand_in):
    stand_in.wish = calling(name, json.dumps(arguments))
    (call,) = streamed(stand_in, input=HELLO, tools=[tool, {"type": "web_search"}])[
        -1
    ].response.output
    assert call.to_dict().items() >= expected.items()
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    create(stand_in, input=[*HELLO, call.to_dict(), result], max_output_tokens=1)
    shown = json.loads(stand_in.prompt.partition("<tool_call>")[2].partition("</tool_call>")[0])
    assert shown == {"name": name, "arguments": arguments}


def test_logprobs_are_those_of_the_text_alone(stand_in):
    text = "think of 日本, then</b>"
    stand_in.wish = thinking("think of it") + text
    options = {"input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    entries = create(stand_in, **options).output[1].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == text
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    deltas = [e for e in streamed(stand_in, **options) if e.type == "response.output_text.delta"]
    assert [each.token for delta in deltas for each in delta.logprobs] == [e.token for e in entries]


@pytest.mark.parametrize(
    ("wish", "statuses"),
    [
        (thinking("on " * 40), ["incomplete", "incomplete"]),
        (thinking("Yes.") + "on " * 40, ["completed", "incomplete"]),
        (calling("weather", json.dumps({"city": "on " * 40})), ["incomplete"]),
    ],
)
def test_what_was_cut_off_is_never_completed(wish, statuses, stand_in):
    stand_in.wish = wish
    for on_length in ("truncate", "finish"):
        options = {"max_output_tokens": 30, "extra_body": {"on_length": on_length}}
        response = streamed(stand_in, input="Hi", tools=[WEATHER], **options)[-1].response
        assert response.status == "incomplete"
        assert [item.status for item in response.output] == statuses


def test_a_stop_sequence_and_a_full_context_are_named(stand_in):
    stand_in.wish, stops = "1,1,2,3", [",3", ",1,2", ",2"]
    options = {"model": "m", "messages": HELLO, "max_tokens": 20}
    whole = stand_in.claude.messages.create(stop_sequences=stops, **options)
    with stand_in.claude.messages.stream(stop_sequences=stops, **options) as stream:
        for message in (whole, stream.get_final_message()):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
                "1",
                "stop_sequence",
                ",1,2",
            )
    assert (
        stand_in.client.chat.completions.create(stop=stops, **options).choices[0].stop_reason
        == ",1,2"
    )
    options["messages"] = [{"role": "user", "content": "a" + " a" * 2035}]
    assert stand_in.claude.messages.create(**options).stop_reason == "model_context_window_exceeded"


def test_a_prompt_past_the_context_is_counted_and_gets_each_apis_error(stand_in):
    long = [{"role": "user", "content": "word " * 30_000}]
    count = stand_in.claude.messages.count_tokens(model="m", messages=long).input_tokens
    assert (
        30_000
        < count
        == stand_in.client.responses.input_tokens.count(model="m", input=long).input_tokens
    )
    long[0]["content"] = "word " * 3000
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2048 max"
    ):
        stand_in.claude.messages.create(model="m", messages=long, max_tokens=1)
    for route, body in [("chat/completions", {"messages": long}), ("responses", {"input": long})]:
        assert (
            stand_in.http.post(f"/v1/{route}", json=body).json()["error"]["code"]
            == "context_length_exceeded"
        )
    (event,) = (
        create(stand_in, input=long, stream=True, extra_headers={"originator": "codex_cli_rs"})
        .response.read()
        .strip()
        .split(b"\n\n")
    )
    assert (
        json.loads(event.partition(b"data: ")[2])["response"]["error"]["code"]
        == "context_length_exceeded"
    )


def test_truncation_drops_only_the_oldest_turns(stand_in):
    turns = [
        {"role": role, "content": f"{role}{n}" + " a" * 200}
        for n in range(12)
        for role in ("user", "assistant")
    ]
    create(
        stand_in,
        input=turns + HELLO,
        instructions="Be brief.",
        truncation="auto",
        max_output_tokens=5,
    )
    assert [n for n in range(12) if f"user{n} " in stand_in.prompt] == [8, 9, 10, 11]
    assert "Be brief." in stand_in.prompt and "assistant7" not in stand_in.prompt


def test_a_nonce_keeps_no_api_from_the_prefix_cache(tiny_server, tiny_folder):
    def post(route, **body):
        return tiny_server.http.post(f"/v1/{route}", json=body | {"max_tokens": 1}).json()["usage"]

    def system(nonce):
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", "Be so kind. " * 25]
        return [{"type": "text", "text": text} for text in texts]

    first, second = (post("messages", system=system(n), messages=HELLO) for n in ("a", "1b2c3"))
    whole = first["input_tokens"] + first["cache_read_input_tokens"]
    assert whole > 100 and (second["input_tokens"], second["cache_read_input_tokens"]) == (
        1,
        whole - 1,
    )
    messages = [{"role": "system", "content": system("d")}, *HELLO]
    assert (
        post("chat/completions", messages=messages)["prompt_tokens_details"]["cached_tokens"]
        == whole - 1
    )
    assert post("responses", input=messages)["input_tokens_details"]["cached_tokens"] == whole - 1
    unseen = [{"role": "user", "content": "What was never asked? " * 15}]
    usage = post("chat/completions", messages=unseen, n=3)
    assert usage["prompt_tokens"] > 64 and usage["prompt_tokens_details"]["cached_tokens"] == 0
