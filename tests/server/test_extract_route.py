import dataclasses
import json
import socket
import time

import pytest

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": ["string", "null"], "x-quote": True, "description": "The city"},
        "seats": {"type": "integer"},
    },
}
EXAMPLE = {"text": "Two for Oslo", "record": {"city": "Oslo", "seats": 2}}


def test_it_gives_what_extract_gives(server, smol):
    texts = ["We need 3 seats in São Paulo", " ", "Kyoto, 4 seats"]
    counted = server.metric("tokenrail_prompt_tokens_total")
    body = {"texts": texts, "schema": SCHEMA, "examples": [EXAMPLE], "instructions": "Be exact."}
    found = server.http.post("/v1/extract", json=body).json()["outputs"]
    expected = smol.extract(
        texts, SCHEMA, examples=[tuple(EXAMPLE.values())], instructions="Be exact."
    )
    assert found[0]["value"] == {"city": "São Paulo", "seats": 3}
    city = found[0]["fields"]["/city"]
    assert (city["span"], city["spans"], city["page"]) == ([19, 28], [[19, 28]], None)
    for answer, output in zip(found, expected, strict=True):
        fields = {key: dataclasses.asdict(each) for key, each in output.fields.items()}
        assert answer == json.loads(
            json.dumps(
                {
                    "value": output.value,
                    "valid": output.valid,
                    "error": output.error,
                    "fields": fields,
                }
            )
        )
    assert server.metric("tokenrail_prompt_tokens_total") > counted + 100


@pytest.mark.filterwarnings("ignore:Example 2")
def test_the_client_is_warned_of_a_quote_that_its_example_lacks(tiny_server):
    def answer(*examples):
        body = {"texts": ["a"], "schema": SCHEMA, "examples": examples, "max_tokens": 20}
        return tiny_server.http.post("/v1/extract", json=body).json()

    (warning,) = answer(EXAMPLE, {"text": "Porto", "record": {"city": "Lima"}})["warnings"]
    assert "Example 2" in warning and "'Lima'" in warning
    assert list(answer(EXAMPLE)) == ["outputs"]


def test_a_long_text_is_read_in_parts_and_no_digit_is_lost(tiny_server):
    schema = {"type": "integer", "minimum": 10**30, "maximum": 10**30 + 9}
    body = {"texts": ["word " * 400, "short"], "schema": schema}
    long, short = tiny_server.http.post("/v1/extract", json=body).json()["outputs"]
    for output in (long, short):
        assert output["valid"] and 10**30 <= output["value"] < 10**30 + 10


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"texts": []}, 400, "from 1 to 1024 texts"),
        ({"texts": ["a"] * 101}, 429, "--max-queue"),
        ({"texts": ["a" * 300_000]}, 413, "--max-body-bytes"),
        ({"texts": [1]}, 400, "texts"),
        ({"schema": "/etc/schema.json"}, 400, "schema"),
        ({"schema": {"type": "nothing"}}, 400, "type"),
        ({"examples": [{"text": "a", "record": {"town": "a"}}]}, 400, "Example 1"),
        ({"model": "other"}, 404, "not served"),
        ({"temprature": 1}, 400, "temprature"),
        ({"n": 2}, 400, "one output for each"),
        ({"chat_template": "{{ 1 }}"}, 400, "--allow-chat-template"),
    ],
)
def test_bad_bodies_are_refused_by_name(tiny_server, change, status, message):
    response = tiny_server.http.post(
        "/v1/extract", json={"texts": ["a"], "schema": SCHEMA} | change
    )
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_a_client_that_leaves_frees_its_places(tiny_server):
    def wait_for(is_running):
        for _ in range(2000):
            load = tiny_server.metric("tokenrail_running") + tiny_server.metric("tokenrail_waiting")
            if bool(load) == is_running:
                return
            time.sleep(0.01)
        raise AssertionError(load)

    done = tiny_server.metric("tokenrail_outputs_total")
    schema = {"type": "string", "pattern": r"^\d{180}$"}
    body = json.dumps({"texts": ["a"] * 100, "schema": schema}).encode()
    head = f"POST /v1/extract HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", tiny_server.port)) as client:
        client.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
        wait_for(True)
    wait_for(False)
    assert tiny_server.metric("tokenrail_outputs_total") < done + 100
