"""Every field, tool and item that the official packages can send: working, accepted or refused.

A release of either package that adds one fails here, until it is sorted into a list.
"""

import json
import typing

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import ResponseInputItemParam, ToolParam, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from tokenrail.server.anthropic.body import MessagesBody
from tokenrail.server.bodies import ChatBody, CompletionBody
from tokenrail.server.responses.body import ResponsesBody

HELLO = [{"role": "user", "content": "Hi"}]
LEAST = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "<|im_start|>assistant\n"},
    "responses": {"input": "Hi"},
    "messages": {"messages": HELLO},
}
OFFICIAL = {
    "chat/completions": (ChatBody, [chat_params.CompletionCreateParamsStreaming]),
    "completions": (CompletionBody, [completion_create_params.CompletionCreateParamsStreaming]),
    "responses": (ResponsesBody, [response_create_params.ResponseCreateParamsStreaming]),
    "messages": (
        MessagesBody,
        [each.MessageCreateParamsStreaming for each in (message_create_params, beta_params)],
    ),
}
_SAMPLING = "model stream stream_options temperature top_p frequency_penalty presence_penalty "
_SAMPLING += "logit_bias logprobs max_tokens n seed stop "
WORKING = {
    "chat/completions": _SAMPLING + "messages max_completion_tokens parallel_tool_calls tools "
    "tool_choice reasoning_effort response_format top_logprobs",
    "completions": _SAMPLING + "prompt echo",
    "responses": "model stream input instructions include max_output_tokens metadata store text "
    "parallel_tool_calls previous_response_id reasoning temperature top_p tools tool_choice "
    "top_logprobs truncation",
    "messages": "model stream messages max_tokens system stop_sequences thinking tools tool_choice "
    "output_config context_management",
}
_BOOKKEEPING = {"prompt_cache_key": "a", "prompt_cache_options": {"mode": "implicit"}, "user": "a"}
_BOOKKEEPING |= {"prompt_cache_retention": "24h", "safety_identifier": "a", "service_tier": "flex"}
ACCEPTED = {
    "chat/completions": _BOOKKEEPING
    | {"metadata": {"a": "b"}, "store": True, "verbosity": "low", "modalities": ["text"]}
    | {"prediction": {"type": "content", "content": "Hello"}},
    "completions": {"user": "a", "best_of": 1},
    "responses": _BOOKKEEPING
    | {"access_programs": {"cyber": "standard"}, "storage_routing": {"routing_key": "a"}}
    | {"background_options": {"completion_window": "2h"}, "max_tool_calls": 1}
    | {"image": {"context_compression": "auto"}, "stream_options": {"include_obfuscation": False}}
    | {"context_management": [{"type": "compaction", "compact_threshold": 1000}]},
    "messages": {"cache_control": {"type": "ephemeral"}, "metadata": {"user_id": "a"}}
    | {"diagnostics": {"previous_message_id": "a"}, "inference_geo": "us", "speed": "fast"}
    | {"service_tier": "auto", "user_profile_id": "a", "workspace_id": "a", "betas": ["a"]}
    | {"billing_policy": {"bill_to": "self"}, "fallbacks": "default", "fallback_credit_token": "a"}
    | {"server_timeout_minutes": 15, "mcp_servers": [{"name": "a", "type": "url", "url": "a"}]},
}
REFUSED = {
    "chat/completions": {"audio": {"format": "wav"}, "moderation": {"model": "a"}}
    | {"function_call": "auto", "functions": [{"name": "f"}]}
    | {"web_search_options": {"search_context_size": "low"}},
    "completions": {"suffix": "a"},
    "responses": {"background": True, "conversation": "a", "moderation": {"model": "a"}}
    | {"prompt": {"id": "a"}},
    "messages": {
        "container": "a",
        "compaction": {"type": "summarize"},
        "thread": {"type": "create"},
    }
    | {"resumption": {"type": "enabled"}},
}


def post(stand_in, route, **fields):
    return stand_in.http.post(f"/v1/{route}", json=LEAST[route] | fields)


def types_in(union):
    def names(hint):
        return (
            [hint]
            if isinstance(hint, str)
            else [n for each in typing.get_args(hint) for n in names(each)]
        )

    members = filter(is_typeddict, typing.get_args(union))
    return {name for each in members for name in names(get_type_hints(each)["type"])}


@pytest.mark.parametrize("route", OFFICIAL)
def test_every_field_is_listed_once(route):
    body, official = OFFICIAL[route]
    listed = [*WORKING[route].split(), *ACCEPTED[route], *REFUSED[route]]
    assert sorted(listed) == sorted({name for each in official for name in get_type_hints(each)})
    assert set(WORKING[route].split()) <= body.model_fields.keys()


@pytest.mark.parametrize("route", OFFICIAL)
def test_an_accepted_field_changes_nothing_and_a_refused_one_is_named(route, stand_in):
    post(stand_in, route)
    plain = stand_in.prompt
    response = post(stand_in, route, **ACCEPTED[route])
    assert '"Hello."' in response.text and stand_in.prompt == plain
    for name, value in REFUSED[route].items():
        response = post(stand_in, route, **{name: value})
        assert response.status_code == 400 and response.json()["error"]["param"].startswith(name)


FUNCTION = {"type": "function", "name": "f"}
WHOLE_TOOLS = {
    "function": FUNCTION,
    "custom": {"name": "f", "input_schema": {"type": "object"}},
    "namespace": {"name": "n", "description": "", "tools": [FUNCTION]},
    "tool_search": {"execution": "client"},
}
# For each route, how the types of the tools that are shown, skipped and refused begin.
TOOLS = {
    "responses": (
        ToolParam,
        "function custom namespace shell local_shell apply_patch tool_search",
        "web_search file_search mcp code_interpreter image_generation programmatic clock",
        "computer video_read",
    ),
    "messages": (
        BetaToolUnionParam,
        "custom bash text_editor memory",
        "web_search web_fetch code_execution tool_search_tool advisor mcp_toolset wait",
        "computer browser",
    ),
}


@pytest.mark.parametrize("route", TOOLS)
def test_every_kind_of_tool_is_shown_skipped_or_refused(route, stand_in, caplog):
    union, *starts = TOOLS[route]
    for kind in sorted(types_in(union)):
        is_shown, is_skipped, is_refused = (kind.startswith(tuple(s.split())) for s in starts)
        assert is_shown + is_skipped + is_refused == 1, kind
        response = post(
            stand_in, route, tools=[{"type": kind, "name": "f"} | WHOLE_TOOLS.get(kind, {})]
        )
        if is_refused:
            assert response.status_code == 400 and kind in response.json()["error"]["message"]
        else:
            assert response.status_code == 200, response.text
            assert ('"function"' in stand_in.prompt) == is_shown
    assert "hosted tool 'code_" in caplog.text


SAID = "Qxsaid"
_CALL, _TEXT = {"call_id": "c", "name": "f"}, {"type": "text", "text": SAID}
ITEMS = {
    "message": {"role": "user", "content": SAID},
    "reasoning": {"id": "r", "summary": [{"type": "summary_text", "text": SAID}]},
    "function_call": _CALL | {"arguments": json.dumps({"a": SAID})},
    "custom_tool_call": _CALL | {"input": SAID},
    "shell_call": _CALL | {"action": {"commands": [SAID]}},
    "local_shell_call": _CALL | {"action": {"type": "exec", "command": [SAID], "env": {}}},
    "apply_patch_call": _CALL | {"operation": {"type": "delete_file", "path": SAID}},
    "tool_search_call": _CALL | {"arguments": {"query": SAID}},
    "function_call_output": _CALL | {"output": [{"type": "input_text", "text": SAID}]},
    "custom_tool_call_output": _CALL | {"output": SAID},
    "shell_call_output": _CALL | {"output": [{"stdout": SAID}]},
    "local_shell_call_output": {"id": "c", "output": SAID},
    "apply_patch_call_output": _CALL | {"status": "failed", "output": SAID},
    "tool_search_output": _CALL | {"tools": [FUNCTION | {"description": SAID}]},
    "additional_tools": {"role": "developer", "tools": [FUNCTION | {"name": SAID}]},
}
REFUSED_ITEMS = """file_search_call computer_call computer_call_output web_search_call compaction
configuration_update reasoning_deadline current_time_reminder clock_call clock_call_output program
image_generation_call code_interpreter_call mcp_list_tools mcp_approval_request mcp_call
mcp_approval_response compaction_trigger program_output video_metadata_call video_read_call
video_metadata_call_output video_read_call_output"""
BLOCKS = {
    "text": _TEXT,
    "document": {"source": {"type": "text", "media_type": "text/plain", "data": SAID}},
    "search_result": {"source": "a", "title": "b", "content": [_TEXT]},
    "thinking": {"thinking": SAID, "signature": "a"},
    "tool_use": {"id": "c", "name": "f", "input": {"a": SAID}},
    "tool_result": {"tool_use_id": "c", "content": [_TEXT]},
    "compaction": {"content": SAID},
}
REFUSED_BLOCKS = """server_tool_use web_search_tool_result web_fetch_tool_result advisor_tool_result
code_execution_tool_result bash_code_execution_tool_result text_editor_code_execution_tool_result
tool_search_tool_result mcp_tool_use mcp_tool_result container_upload tool_addition tool_removal
mcp_tool_listing fallback"""


def test_every_kind_of_item_reaches_the_model_or_is_refused(stand_in):
    # References have tests of their own.
    assert {*ITEMS, *REFUSED_ITEMS.split(), "item_reference"} == types_in(ResponseInputItemParam)
    called = {"type": "function_call", **_CALL, "arguments": "{}"}
    for kind in [*ITEMS, *REFUSED_ITEMS.split()]:
        before = [*HELLO, called] if kind.endswith("_output") else HELLO
        response = post(
            stand_in, "responses", input=[*before, {"type": kind} | ITEMS.get(kind, {}), *HELLO]
        )
        if kind in ITEMS:
            assert response.status_code == 200 and SAID in stand_in.prompt, kind
        else:
            assert f"has the type '{kind}'" in response.json()["error"]["message"]


def test_every_kind_of_block_reaches_the_model_or_is_refused(stand_in):
    others = {"image", "redacted_thinking"}
    assert {*BLOCKS, *REFUSED_BLOCKS.split(), *others} == types_in(BetaContentBlockParam)
    called = [
        {"type": "redacted_thinking", "data": "a"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {}},
    ]
    for kind in [*BLOCKS, *REFUSED_BLOCKS.split()]:
        role = "assistant" if kind in ("thinking", "tool_use", "compaction") else "user"
        before = (
            [*HELLO, {"role": "assistant", "content": called}] if kind == "tool_result" else HELLO
        )
        turn = {"role": role, "content": [{"type": kind} | BLOCKS.get(kind, {})]}
        response = post(stand_in, "messages", messages=[*before, turn, *HELLO])
        if kind in BLOCKS:
            assert response.status_code == 200 and SAID in stand_in.prompt, kind
        else:
            assert f"has the type '{kind}'" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("responses", {"max_output_tokens": 0}, "max_output_tokens: "),
        ("responses", {"input": [{"type": "function_call_output"}]}, "input.0.call_id: "),
        ("responses", {"input": [3]}, "input.0: "),
        ("responses", {"input": []}, "input is missing"),
        (
            "responses",
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input.0.content.0 has the type 'input_file'",
        ),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format of type"),
        ("responses", {"text": {"format": {"type": "yaml"}}}, "text.format of type 'yaml'"),
        (
            "responses",
            {"tools": [FUNCTION], "tool_choice": "required", "max_output_tokens": 2},
            "Raise max_output_tokens",
        ),
        (
            "responses",
            {"tools": [{"type": "mcp"}], "tool_choice": {"type": "mcp"}},
            "asks for 'mcp'",
        ),
        ("responses", {"context_management": [{"compact_threshold": 2}]}, "context_management"),
        ("responses", {"n": "2"}, "n is not supported"),
        ("messages", {"stop_sequences": [""]}, "stop_sequences.0: "),
        (
            "messages",
            {"thinking": {"type": "enabled", "budget_tokens": -1}},
            "thinking.budget_tokens: ",
        ),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]},
            "messages.0.content.0.text: ",
        ),
        ("messages", {"tools": [{"name": "f"}]}, "has no input_schema"),
        (
            "messages",
            {
                "context_management": {
                    "edits": [
                        {
                            "type": "compact_20260112",
                            "trigger": {"type": "input_tokens", "value": 2},
                        }
                    ]
                }
            },
            "compact_20260112",
        ),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "input_audio",
        ),
    ],
)
def test_a_refusal_has_the_clients_own_name(route, fields, named, stand_in):
    response = post(stand_in, route, **fields)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


@pytest.mark.parametrize("route", ["responses", "messages"])
def test_a_body_must_be_a_json_object_and_say_so(route, stand_in):
    body = json.dumps(LEAST[route])
    for content, kind in [
        (body, "text/plain"),
        ("[", "application/json"),
        ("[]", "application/json"),
        ("[" * 100_000, "application/json"),
    ]:
        response = stand_in.http.post(
            f"/v1/{route}", content=content, headers={"Content-Type": kind}
        )
        assert response.status_code == 400


def test_a_fault_of_the_servers_is_not_blamed_on_the_client(stand_in, monkeypatch):
    monkeypatch.setattr(MessagesBody, "conversation", lambda _: {}["oops"])
    response = stand_in.http.post(
        "/v1/messages", json=LEAST["messages"], headers={"Connection": "close"}
    )
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
