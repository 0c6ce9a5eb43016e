"""A program gets from `tokenrail serve` just what it gets from the same model in its process."""

import asyncio
import datetime
import decimal
import enum
import json
import math
import re
import socket
import threading
import time
from typing import Literal

import httpx
import pydantic
import pytest
import uvicorn

import tokenrail
from tokenrail.api.service import Service
from tokenrail.errors import PromptTooLong
from tokenrail.models.remote import wire
from tokenrail.server.app import create_app
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.settings import ServerSettings

KEY = "sk-our-own-key"
ASK = [{"role": "user", "content": "Book a table in Oslo"}]
TEXTS = ["Two seats to Oslo with Widerøe, 20 €", "Rome", "", "word " * 600]


class Trip(pydantic.BaseModel):
    city: tokenrail.Quote | None = None
    airline: tokenrail.Quote | None = None
    kind: Literal["work", "play"]
    day: datetime.date | None = None
    price: decimal.Decimal = pydantic.Field(max_digits=3, decimal_places=1)


class Places(pydantic.BaseModel):
    cities: list[tokenrail.Quote]


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


class Never(pydantic.BaseModel):
    flag: bool

    @pydantic.model_validator(mode="after")
    def _refuse(self):
        raise ValueError("never")


def book(seats: int, is_outside: bool):
    """Book a table.

    Args:
        seats: How many
        is_outside: Where
    """


@pytest.fixture(scope="module")
def server(tiny_folder):
    """Its dispatcher, and its address."""
    service = Service(model=tiny_folder, max_seq_len=512)
    settings = ServerSettings(served_model_name="tiny", api_key=KEY, max_n=4, max_prompts=8)
    dispatcher = Dispatcher(service, settings)
    running = uvicorn.Server(uvicorn.Config(create_app(dispatcher), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        yield dispatcher, f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        running.should_exit = True
        thread.join()
    service.close()


@pytest.fixture(scope="module")
def both(server, tiny_folder):
    local = tokenrail.LLM(tiny_folder, max_seq_len=512)
    return local, tokenrail.LLM("tiny", base_url=server[1], api_key=KEY)


def joined(pieces):
    pieces = list(pieces)
    texts = ["".join(piece.text for piece in pieces if piece.index == at) for at in (0, 1)]
    return texts, {piece.index: piece.output for piece in pieces if piece.output}


BEGUN = [*ASK, {"role": "assistant", "content": "Here: [tr"}]
PROGRAMS = {
    "extract": lambda llm: llm.extract(TEXTS, Trip, max_tokens=80),
    "sampled": lambda llm: llm.extract(TEXTS[0], Trip, max_tokens=80, temperature=1, seed=3),
    "lists": lambda llm: llm.extract(
        "Go to Oslo", Places, examples=[("A Rome, Rome, Rome, Rome", {"cities": ["Rome"]})]
    ),
    "decide": lambda llm: llm.extract(TEXTS[:2], Mood),
    "classify": lambda llm: llm.classify([ASK, "It is "], Mood, calibrate=True),
    "score": lambda llm: llm.score("It is", [" glad", " sad"]),
    "logprobs": lambda llm: llm.chat(ASK, constraint=Mood, n=2, seed=1, logprobs=2),
    "validator": lambda llm: llm.chat(ASK, constraint=Never, seed=1),
    "token ids": lambda llm: llm.generate([5, 6], max_tokens=3, seed=1, logit_bias={7: -math.inf}),
    "flags": lambda llm: llm.generate(
        "A", constraint=tokenrail.Regex(re.compile("ab", re.I)), seed=1
    ),
    "tokens": lambda llm: llm.generate(
        "A", constraint=tokenrail.Grammar('start: "a" <[100-110]>'), seed=1
    ),
    "tools": lambda llm: llm.chat(ASK, tools=[book], tool_choice="book", seed=1, max_tokens=60),
    "continued": lambda llm: llm.chat(
        BEGUN,
        constraint=list[bool],
        chat_template_kwargs={"continue_final_message": True},
        seed=1,
        max_tokens=9,
    ),
    "stream": lambda llm: joined(llm.stream(ASK, constraint=list[int], n=2, seed=1, max_tokens=9)),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_same_results(both, program):
    local, served = map(program, both)
    assert local == served


def test_a_report_crosses_the_wire_whole():
    report = tokenrail.FieldReport(0.5, (4, 6), spans=((0, 2), (4, 6)), page=3)
    result = tokenrail.Result([1], [tokenrail.Output('"ab"', [2], "stop", fields={"": report})])
    query = wire.query_from_json({"prompt": "ab, ab"})
    sent = json.loads(json.dumps(wire.result_to_json(query, result)))
    assert wire.result_from_json(query, sent) == result


def test_those_results_have_spans_and_confidences(both):
    record = pydantic.create_model("R", city=tokenrail.Quote, mood=Mood)
    (local,), (served,) = (llm.extract(TEXTS[0], record) for llm in both)
    report = served.fields["/city"]
    assert TEXTS[0][slice(*report.span)] == served.value.city and 0 < report.confidence < 1
    assert report.span in report.spans
    assert local == served and set(served.fields["/mood"].probabilities) == set(Mood)


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (lambda llm: llm.generate(TEXTS[-1]), PromptTooLong),
        (lambda llm: list(llm.stream(TEXTS[-1])), PromptTooLong),
        (lambda llm: llm.chat(ASK, constraint=Trip, max_tokens=2), tokenrail.RequestError),
        (lambda llm: llm.chat(ASK, constraint=tokenrail.Regex("(")), tokenrail.ConstraintError),
    ],
)
def test_the_same_errors(both, program, kind):
    with pytest.raises(kind) as local:
        program(both[0])
    with pytest.raises(kind) as served:
        program(both[1])
    assert (local.type, str(local.value)) == (served.type, str(served.value))


def test_the_key_the_limits_and_the_metrics_hold(server, both):
    dispatcher, url = server
    with pytest.raises(tokenrail.ConfigError, match="401"):
        tokenrail.LLM("tiny", base_url=url, api_key="wrong")
    with pytest.raises(tokenrail.ConfigError, match="attempts is of no use"):
        tokenrail.LLM("tiny", base_url=url, api_key=KEY, model_kwargs={"attempts": 2})
    assert httpx.post(url + wire.PATH, json={}).status_code == 401
    for options, message in [
        ({"n": 5}, "--max-n"),
        ({"logprobs": 21}, "limit of 20"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "--allow-chat-template"),
    ]:
        with pytest.raises(tokenrail.RequestError, match=message):
            both[1].chat(ASK, **options)
    with pytest.raises(tokenrail.RequestError, match="--max-prompts"):
        both[1].score("A", list("abcdefghi"))
    count = dispatcher.metrics.registry.get_sample_value
    before = count("tokenrail_generation_tokens_total")
    both[1].generate("A", min_tokens=3, max_tokens=3)
    assert count("tokenrail_generation_tokens_total") == before + 3


def test_cancelling_frees_the_server(server, monkeypatch):
    dispatcher, url = server
    has_begun, may_go_on = threading.Event(), threading.Event()
    prepare = dispatcher.model.prepare

    def slowly(query):
        has_begun.set()
        may_go_on.wait(20)
        return prepare(query)

    async def main():
        llm = tokenrail.AsyncLLM("tiny", base_url=url, api_key=KEY)
        call = asyncio.create_task(llm.generate("A"))
        await asyncio.to_thread(has_begun.wait, 20)
        assert dispatcher.unfinished == 1
        call.cancel()

    monkeypatch.setattr(dispatcher.model, "prepare", slowly)
    asyncio.run(main())
    deadline = time.monotonic() + 10
    while dispatcher.unfinished and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not dispatcher.unfinished
    may_go_on.set()


def test_a_server_of_another_format_is_an_ordinary_one(server, monkeypatch):
    monkeypatch.setattr(wire, "FORMAT", wire.FORMAT + 1)
    llm = tokenrail.LLM("tiny", base_url=server[1], api_key=KEY)
    (output,) = llm.extract("Rome", pydantic.create_model("R", flag=bool), max_tokens=20)
    assert output.valid and 0 < output.fields["/flag"].confidence <= 1
    assert llm.chat(ASK, constraint=Mood, max_tokens=20)[0].outputs[0].value in Mood


def typed(facts):
    schema = json.dumps({"type": "string", "x-pydantic": facts})
    return {"prompt": "A", "constraint": {"schema": schema, "is_of_type": True}}


@pytest.mark.parametrize(
    "query",
    [
        {},
        {"prompt": 7},
        {"prompt": []},
        {"prompt": [10**9]},
        {"prompt": "A", "is_chat": True},
        {"prompt": ASK},
        {"prompt": "A", "colour": "red"},
        {"prompt": "A", "source": 7},
        {"prompt": "A", "beginning": None},
        {"prompt": "A", "sampling": {"temperature": -1}},
        {"prompt": "A", "sampling": {"stop": ["a"] * 2000}},
        {"prompt": "A", "constraint": {"schema": "schema.json"}},
        {"prompt": "A", "constraint": {"regex": "a", "flags": int(re.DEBUG)}},
        {"prompt": "A", "constraint": {"regex": "a", "_type": "os:system"}},
        {"prompt": "A", "goal": {"Scoring": {"labels": []}}},
        {"prompt": "A", "goal": {"Scoring": {"labels": ["a"], "unknown": 1}}},
        {"prompt": "A", "goal": {"Probe": {"field": "a", "least_likely": 0.1}}},
        {"prompt": "A", "goal": {"Scoring": {"labels": ["a"], "log_weights": [1, 2]}}},
        {"prompt": "A", "goal": {"Other": {}}},
        {"prompt": ASK, "is_chat": True, "tools": [7]},
        {"prompt": ASK, "is_chat": True, "tool_choice": 7},
        typed({"no type": 1}),
        typed({"type": "str", "pattern": "(a+)+$", "regex_engine": "python-re"}),
    ],
    ids=lambda query: json.dumps(query)[-50:],
)
def test_a_malformed_query_gets_a_400(server, query):
    body, headers = {"format": wire.FORMAT, "query": query}, {"x-api-key": KEY}
    response = httpx.post(server[1] + wire.PATH, json=body, headers=headers)
    assert response.status_code == 400, response.text
