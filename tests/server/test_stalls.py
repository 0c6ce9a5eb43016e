"""No client holds up another, or the server's exit. benchmarks/stalls.py has the timings."""

import json
import socket
import time

import psutil
import pytest

from benchmarks.stalls import CHEAP, COSTLY, under_way
from tests.support import save_checkpoint, tiny_model

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    model = tiny_model(max_position_embeddings=32768)
    return save_checkpoint(model, tmp_path_factory.mktemp("long_context"))


def wait_until_idle(server):
    process, deadline = psutil.Process(server.process.pid), time.monotonic() + 10
    while process.cpu_percent(0.2) > 20:
        assert time.monotonic() < deadline, "the server still works for a client that has left"


def test_cheap_requests_pass_a_costly_one_which_stops_when_its_client_leaves(serving, long_context):
    counts = {"minItems": 500_000, "uniqueItems": True, "type": "array"}
    with serving("--model", long_context) as server:
        for body in (COSTLY["An ambiguous grammar"], {"guided_json": counts}):
            for is_streamed in (False, True):
                with under_way(server.url, body | {"stream": is_streamed}):
                    for _ in range(5):
                        assert server.http.post(COMPLETIONS, json=CHEAP).is_success
                    assert server.metric("tokenrail_running") + server.metric("tokenrail_waiting")
                wait_until_idle(server)
                assert server.metric("tokenrail_running") == server.metric("tokenrail_waiting") == 0

        huge = COSTLY["A prompt of 3.6 MB"]
        chat = {"messages": [{"role": "user", "content": huge["prompt"]}]}
        for route, body in ((COMPLETIONS, huge), ("/v1/chat/completions", chat)):
            refusal = server.http.post(route, json=body)
            assert refusal.status_code == 400 and "over 32768 tokens" in refusal.text
            kept = server.http.post(
                route, json=body | {"truncate_prompt_tokens": 9, "max_tokens": 1}
            )
            assert kept.json()["usage"]["prompt_tokens"] == 9

        cut = {"guided_json": {"const": "Hello, world"}, "max_tokens": 3, "on_length": "truncate"}
        assert (
            server.http.post(COMPLETIONS, json=CHEAP | cut).json()["choices"][0]["valid"] is False
        )


def test_clients_that_neither_read_nor_send_do_not_block_sigterm(serving, long_context):
    body = {"stream": True, "n": 32, "logprobs": 20, "max_tokens": 30_000, "ignore_eos": True}
    with (
        serving("--model", long_context) as server,
        under_way(server.url, body),
        socket.create_connection(("127.0.0.1", server.port)) as silent,
    ):
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n"
        silent.sendall((head + json.dumps(CHEAP)).encode())
        while server.metric("tokenrail_generation_tokens_total") < 100:
            time.sleep(0.1)
        server.process.terminate()
        assert server.process.wait(90) == 0
