import concurrent.futures
import json
import re
import socket
import time

import jsonschema
import pytest

from tests.support import EXTRACTION, install, needs_shared, run_python, with_python_path

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
FLAG = {"type": "boolean"}
GRAMMAR = 'root ::= "true" | "false"'
ENDLESS = {"prompt": "x", "guided_regex": r"\d{250}", "max_tokens": 255}


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": FLAG},
        {"guided_json": json.dumps(FLAG)},
        {"guided_regex": "true|false"},
        {"guided_choice": ["true", "false"]},
        {"guided_grammar": GRAMMAR},
        {
            "structured_outputs": {
                "json": FLAG,
                "regex": None,
                "disable_additional_properties": False,
            }
        },
        {"structured_outputs": {"regex": "true|false"}},
        {"structured_outputs": {"choice": ["true", "false"]}},
        {"structured_outputs": {"grammar": GRAMMAR}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "flag", "schema": FLAG},
            }
        },
        {"response_format": {"type": "json_schema", "json_schema": FLAG}},
        {"response_format": {"type": "json", "schema": FLAG}},
        {"response_format": {"type": "regex", "regex": "true|false"}},
        {"response_format": {"type": "ebnf", "ebnf": GRAMMAR}, "user": "me", "min_tokens": 0},
    ],
    ids=str,
)
def test_every_spelling_of_a_constraint(fields, tiny_server):
    choice = tiny_server.http.post(CHAT, json=HELLO | fields).json()["choices"][0]
    assert choice["message"]["content"] in ("true", "false") and choice["valid"]


@pytest.mark.parametrize(
    ("fields", "status", "word"),
    [
        ({"use_beam_search": True}, 400, "use_beam_search"),
        ({"guided_regx": "a"}, 400, "guided_regx"),
        ({"response_format": {"type": "structural_tag"}}, 400, "format is missing"),
        (
            {"structured_outputs": {"json": FLAG, "whitespace_pattern": " "}},
            400,
            "whitespace_pattern",
        ),
        ({"guided_regex": "a", "guided_json": FLAG}, 400, "more than one"),
        ({"guided_json": __file__}, 400, "cannot be read"),
        ({"guided_regex": "a", "ignore_eos": True}, 400, "ignore_eos"),
        ({"chat_template": "{{ 1 }}"}, 400, "--allow-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "--allow-chat-template"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"tool_choice": "required"}, 400, "needs tools"),
        ({"temperature": -1}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, 400, "text parts"),
        ({"n": 129}, 400, "--max-n"),
        ({"n": 101}, 429, "--max-queue"),
        ({"user": "x" * 300_000}, 413, "--max-body-bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_their_cause(fields, status, word, tiny_server):
    response = tiny_server.http.post(CHAT, json=HELLO | fields)
    assert response.status_code == status and word in response.json()["error"]["message"]


def test_rollouts_get_the_masks_alone(tiny_server, tokenizer):
    body = {"prompts": ["a", "b"], "n": 2, "guided_decoding_regex": r"\d{40}", "top_k": -1}
    answer = tiny_server.http.post("/generate/", json=body).json()
    assert (
        [len(ids) for ids in answer["completion_ids"]]
        == [16] * 4
        == [len(row) for row in answer["logprobs"]]
    )
    body = {"prompts": ["a"], "n": 30, "structured_outputs_regex": "hello"}
    spellings = {
        tuple(ids)
        for ids in tiny_server.http.post("/generate/", json=body).json()["completion_ids"]
    }
    assert len(spellings) > 1 and {tokenizer.decode(ids[:-1]) for ids in spellings} == {"hello"}
    refused = tiny_server.http.post("/init_communicator/", json={})
    assert refused.status_code == 501 and "rollout_func" in refused.text


def drop_midway(server, is_streamed):
    body = json.dumps(ENDLESS | {"stream": is_streamed, "n": 4}).encode()
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: "
        f"application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + body)
        time.sleep(0.1)


def test_bad_requests_harm_no_others(tiny_server):
    def send(number):
        if number % 16 in (0, 4):
            return drop_midway(tiny_server, number % 16 == 0)
        if number % 4 == 0:
            content = b'{"messages": [' if number % 16 == 8 else b" " * 300_000
            assert tiny_server.http.post(CHAT, content=content).status_code in (400, 413)
            return
        schema = EXTRACTION[number % 64]["schema"]
        answer = tiny_server.http.post(
            CHAT, json=HELLO | {"guided_json": schema, "max_tokens": 50}
        ).json()
        jsonschema.validate(json.loads(answer["choices"][0]["message"]["content"]), schema)

    memory, finished = [], tiny_server.metric("tokenrail_outputs_total")
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        for _ in range(2):
            list(pool.map(send, range(200)))
            memory.append(tiny_server.metric("process_resident_memory_bytes"))
    time.sleep(0.3)
    assert tiny_server.metric("tokenrail_running") == tiny_server.metric("tokenrail_waiting") == 0
    assert tiny_server.metric("tokenrail_outputs_total") - finished == 2 * 150
    assert tiny_server.metric('tokenrail_requests_total{status="500"}') == 0
    assert memory[1] < 1.05 * memory[0]


def test_a_slow_compile_stalls_no_other_request(tiny_server):
    slow = {
        "properties": {
            f"p{i}": {"pattern": f"^(?=.*a)(?=.*{i}x)[a-z0-9]{{{i % 9 + 8},}}$"} for i in range(300)
        }
    }
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiling, answered = (
            pool.submit(tiny_server.http.post, CHAT, json=HELLO | {"guided_json": slow}),
            0,
        )
        while not compiling.done():
            answered += tiny_server.http.post(CHAT, json=HELLO | {"max_tokens": 2}).is_success
    assert compiling.result().is_success and answered > 3


def test_schemathesis_finds_no_500(tiny_server, tmp_path):
    options = [
        "--checks",
        "not_a_server_error",
        "--max-examples",
        25,
        "--seed",
        0,
        "--phases",
        "fuzzing",
    ]
    # It needs an older jsonschema-rs than tokenrail does, so it gets packages of its own.
    site = tmp_path / "site"
    install(site, "schemathesis==4.32.5")
    arguments = [site / "bin" / "schemathesis", "run", f"{tiny_server.url}/openapi.json", *options]
    assert "passed" in run_python(*arguments, cwd=tmp_path, env=with_python_path(site))


@needs_shared
def test_a_config_with_a_plugin_a_key_and_a_drain(serving, family_folders, tmp_path):
    config = tmp_path / "llm.yaml"
    config.write_text(
        f"model: {family_folders['glm_moe_dsa']}\ncustom_tokenizer: glm_moe_dsa\nmax_seq_len: 8\n"
    )
    options = [
        "--extra_llm_api_options",
        config,
        "--max-seq-len",
        300,
        "--api-key",
        "k",
        "--logprobs-mode",
        "constrained",
    ]
    with serving(*options) as server:
        assert server.http.post(CHAT, json=HELLO).status_code == 401
        server.http.headers["Authorization"] = "Bearer k"
        body = HELLO | {"guided_regex": r"\d{3}", "thinking_budget": 3, "logprobs": True}
        choice = server.http.post(CHAT, json=body).json()["choices"][0]
        assert (
            re.fullmatch(r"\d{3}", choice["message"]["content"]) and choice["message"]["reasoning"]
        )
        with server.http.stream(
            "POST", "/v1/completions", json=ENDLESS | {"stream": True}
        ) as stream:
            lines = filter(None, stream.iter_lines())
            next(lines)
            server.process.terminate()
            *_, last, done = lines
        assert (
            json.loads(last.removeprefix("data: "))["choices"][0]["valid"]
            and done == "data: [DONE]"
        )
        assert server.process.wait() == 0
        assert re.search(r"Backend: .* \(default\)", server.log.read_text())
