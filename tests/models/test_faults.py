"""A served model behind a server that misbehaves."""

import asyncio
import collections
import json
import logging
import socket
import threading
import time
import traceback

import pydantic
import pytest

import tokenrail
from tests.models.mock_server import CLOSE, HANG, Raw, error, events, text_asked_about
from tests.support import run_python, write_lines

HELLO = [{"role": "user", "content": "Hello"}]
KEY = "sk-very/secret+key"
FAULTS = {
    "429": error(429, "Slow down"),
    "500": error(500, "Oops"),
    "503 as a page": Raw(503, "<html>Down</html>"),
    "no JSON": Raw(200, "<html>Hello</html>"),
    "no body": Raw(200, ""),
    "no choices": Raw(200, {"choices": []}),
    "an empty choice": Raw(200, {"choices": [{}]}),
    "an error in a 200": Raw(200, {"error": {"message": "Overloaded"}}),
    "a number for content": Raw(200, {"choices": [{"message": {"content": 7}}]}),
    "a list": Raw(200, [1]),
    "closed": CLOSE,
    "hang": HANG,
}
QUICK = {"timeout": 0.3, "max_retries": 1}


class Trip(pydantic.BaseModel):
    city: tokenrail.Quote


def answer(body):
    return json.dumps({"city": text_asked_about(body).split()[-1]})


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_outlasted_or_else_spoils_only_its_own_text(served, fault):
    asked = collections.Counter()

    def script(body):
        asked[text := text_asked_about(body)] += 1
        is_faulty = text == "To Nowhere" or (text == "To Oslo" and asked[text] == 1)
        return fault if is_faulty else answer(body)

    server, llm = served(script, model_kwargs=QUICK if fault is HANG else {"max_retries": 1})
    oslo, nowhere, rome = llm.extract(["To Oslo", "To Nowhere", "To Rome"], Trip)
    assert (oslo.value.city, rome.value.city) == ("Oslo", "Rome")
    assert (nowhere.valid, nowhere.value, asked["To Nowhere"]) == (False, None, 2)
    assert nowhere.error.startswith(server.url)


def test_a_server_that_is_down_gives_outputs_with_errors(served):
    _, llm = served([error(500, "Oops")], model_kwargs={"max_retries": 0})
    (result,) = llm.chat(HELLO, n=2)
    assert [(each.finish_reason, each.valid) for each in result.outputs] == [("error", None)] * 2
    assert "500 (Oops)" in [piece.output for piece in llm.stream(HELLO)][-1].error


def test_retry_after_is_honoured(served):
    server, llm = served([error(429, "Slow down", "0.3"), "Hi", error(429, "Tomorrow", "86400")])
    started = time.monotonic()
    assert llm.chat(HELLO)[0].outputs[0].text == "Hi" and time.monotonic() - started >= 0.3
    assert "429 (Tomorrow)" in llm.chat(HELLO)[0].outputs[0].error and len(server.bodies) == 3


def test_a_stream_is_begun_again_only_if_nothing_has_come(served):
    server, llm = served([CLOSE, events("Hel", "lo"), events("Hel", is_whole=False)])
    assert [piece.text for piece in llm.stream(HELLO)] == ["Hel", "lo", ""]
    first, last = llm.stream(HELLO)
    assert (first.text, last.output.finish_reason, len(server.bodies)) == ("Hel", "error", 3)


def test_requests_run_at_once_up_to_max_batch_size(served):
    together, running, most = threading.Barrier(3, timeout=20), [], []

    def script(body):
        running.append(body)
        most.append(len(running))
        together.wait()
        running.pop()
        return answer(body)

    _, llm = served(script, max_batch_size=3)
    outputs = llm.extract([f"To town{number}" for number in range(9)], Trip)
    assert [each.value.city for each in outputs] == [f"town{number}" for number in range(9)]
    assert max(most) == 3


def test_callers_take_turns(mock):
    both_have_asked = threading.Event()
    server = mock(lambda body: both_have_asked.wait(20) and "Hi")

    async def main():
        llm = tokenrail.AsyncLLM("m", base_url=server.url, max_batch_size=1)
        many = asyncio.create_task(llm.chat([HELLO] * 12))
        while not server.bodies:
            await asyncio.sleep(0.01)
        one = asyncio.create_task(llm.chat([{"role": "user", "content": "Me too"}]))
        await asyncio.sleep(0.3)
        both_have_asked.set()
        await asyncio.gather(many, one)

    asyncio.run(main())
    assert [body["messages"][0]["content"] for body in server.bodies].index("Me too") < 6


@pytest.mark.parametrize("wait", [HANG, error(429, "Slow down", "50")], ids=["hang", "back-off"])
def test_cancelling_ends_the_wait_and_frees_the_place(mock, wait):
    server = mock([wait, '{"city": "Oslo"}'])

    async def main():
        llm = tokenrail.AsyncLLM("m", base_url=server.url, max_batch_size=1)
        stuck = asyncio.create_task(llm.extract(["To Rome", "To Bern"], Trip))
        while len(server.paths) < 2:
            await asyncio.sleep(0.01)
        stuck.cancel()
        return await asyncio.wait_for(llm.extract("To Oslo", Trip), 20)

    assert asyncio.run(main())[0].value.city == "Oslo"
    assert len(server.bodies) == 2
    assert wait is not HANG or server.dropped.acquire(timeout=20)


def test_ctrl_c_and_exit_do_not_hang_and_no_torch_is_needed(mock):
    server = mock(['{"city": "Oslo"}', HANG])
    program = f"""if True:
        import signal, sys, threading, tokenrail
        llm = tokenrail.LLM("m", base_url={server.url!r})
        schema = {{"properties": {{"city": {{"type": "string", "x-quote": True}}}}}}
        print(llm.extract("To Oslo", schema)[0].fields["/city"].span, llm.tokenizer, llm.backend)
        threading.Thread(target=llm.chat, args=[{HELLO}], daemon=True).start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            llm.chat({HELLO})
        except KeyboardInterrupt:
            print(sorted(sys.modules.keys() & {{"torch", "transformers"}}))
    """
    assert run_python("-c", program, timeout=60).splitlines() == ["(3, 7) None None", "[]"]


@pytest.fixture
def batch(cli, tmp_path):
    """Run `tokenrail batch --extract` on 40 rows, and read what it has written."""
    rows = [{"request": f"To town{number}"} for number in range(40)]
    source, target = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"

    def run(url, *flags):
        done = cli(
            *("batch", source, target, "--model", "m", "--base-url", url, *flags),
            *("--extract", "request", "--schema", json.dumps(Trip.model_json_schema())),
        )
        lines = target.read_text().splitlines() if target.exists() else []
        return done, [json.loads(line).get("city") for line in lines]

    return run


TOWNS = [f"town{number}" for number in range(40)]


def test_a_batch_loses_no_row(mock, batch):
    faults = [*(each for each in FAULTS.values() if each is not HANG), "Junk", "", '{"city": "X"}']
    asked = collections.Counter()

    def script(body):
        asked[text := text_asked_about(body)] += 1
        number = int(text.removeprefix("To town"))
        return faults[number * asked[text] % len(faults)] if asked[text] < 3 else answer(body)

    done, cities = batch(mock(script).url)
    assert (done.exit_code, cities) == (0, TOWNS)


def test_a_batch_stops_when_the_server_goes_down_and_resumes(mock, batch):
    def script(body):
        return answer(body) if text_asked_about(body)[3:] in TOWNS[:7] else error(503, "Down")

    done, cities = batch(mock(script).url)
    assert done.exit_code and "503 (Down)" in done.output and cities == TOWNS[:7]
    done, cities = batch((healthy := mock(answer)).url)
    assert (done.exit_code, cities, len(healthy.bodies)) == (0, TOWNS, 33)


@pytest.mark.parametrize(
    ("reply", "flags", "message"),
    [
        (error(401, "Who are you?"), [], "It got no key"),
        (error(400, "API key not valid"), ["--api-key", KEY], "Check api_key"),
        (error(404, "The model m does not exist"), [], "Check the model's name"),
        (Raw(404, "<html>Not found</html>"), [], "usually ends in /v1"),
        ("Unused", ["--top-k", 5], "cannot honour top_k"),
    ],
)
def test_a_wrong_setting_fills_no_batch(mock, batch, reply, flags, message):
    healthy = mock(answer)
    broken = mock(
        lambda body: answer(body) if text_asked_about(body)[3:] in TOWNS[:35] else reply,
        listing=Raw(404, ""),
    )
    done, cities = batch(broken.url, *flags)
    assert done.exit_code and message in done.output and cities == TOWNS[: len(cities)]
    assert "--top-k" in flags or batch(healthy.url, *flags)[1] == TOWNS


def test_a_wrong_key_address_or_name_is_refused_at_once(mock):
    with socket.socket() as closed, pytest.raises(tokenrail.ConfigError, match="cannot be reached"):
        closed.bind(("127.0.0.1", 0))
        tokenrail.LLM("m", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    with pytest.raises(tokenrail.ConfigError, match="refused access with 401"):
        tokenrail.LLM("m", base_url=mock([], listing=error(401, "No")).url, api_key=KEY)
    with pytest.raises(tokenrail.ConfigError, match="Unknown model 'mm'. Did you mean 'm'"):
        tokenrail.LLM("mm", base_url=mock([], "vllm").url)
    host = mock([]).url.removeprefix("http://")
    for url in (host, f"http://user:{KEY}@{host}", f"ftp://{KEY}@{host}", "http://"):
        with pytest.raises(tokenrail.ConfigError, match="no URL") as caught:
            tokenrail.LLM("m", base_url=url)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize("listing", [Raw(404, ""), Raw(501, ""), error(403, "No"), Raw(200, "?")])
def test_a_server_needs_no_list_of_models(mock, listing):
    llm = tokenrail.LLM("any", base_url=mock(["Hi"], listing=listing).url)
    assert llm.chat(HELLO)[0].outputs[0].text == "Hi"


@pytest.mark.parametrize(
    "reply",
    [
        error(401, f"Bad key {KEY}"),
        error(400, "x" * 392 + KEY),
        error(500, f"Bearer {KEY}"),
        Raw(200, f"<p>{KEY}</p>", (("X-Request-Id", KEY),)),
        json.dumps({"city": KEY}),
    ],
    ids=["401", "400", "500", "junk", "content"],
)
@pytest.mark.parametrize("place", ["api_key", "user", "query"])
def test_the_key_is_never_shown(mock, caplog, reply, place):
    server, quoted = mock([reply]), "sk-very%2Fsecret%2Bkey"
    settings = {
        "api_key": {"base_url": server.url, "api_key": KEY},
        "user": {"base_url": server.url.replace("//", f"//{quoted}@")},
        "query": {"base_url": f"{server.url}?key={quoted}"},
    }[place]
    with caplog.at_level(logging.DEBUG):
        llm = tokenrail.LLM("m", **settings, model_kwargs={"max_retries": 1})
        try:
            shown = repr(vars(llm.chat(HELLO, constraint=Trip)[0].outputs[0]))
        except tokenrail.TokenrailError as failure:
            shown, link = "".join(traceback.format_exception(failure)), failure
            while link := link.__cause__ or link.__context__:
                shown += repr(link) + repr(vars(link))
    assert "sk-very" not in shown + caplog.text + repr(llm) + repr(vars(llm))
    sent = server.headers[-1]["Authorization"]
    assert (sent is None and quoted in server.paths[-1]) or sent == f"Bearer {KEY}"


def test_the_key_is_in_no_logged_traceback(mock, caplog):
    llm = tokenrail.LLM("m", base_url=mock(["Hi"]).url, api_key=KEY)
    logging.getLogger("openai._base_client").error("Failed", exc_info=ValueError(f"at ?{KEY} now"))
    assert "ValueError: at ?" in caplog.text and KEY not in caplog.text + repr(llm)


def test_the_key_is_in_no_file_of_a_batch(mock, batch, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRAIL_API_KEY", KEY)
    server = mock(lambda body: error(400, KEY) if "town3\n" in str(body["messages"]) else KEY)
    done, cities = batch(f"{server.url}?token=sk-very-other")
    assert len(cities) == 40 and server.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert "sk-very" not in done.output + "".join(path.read_text() for path in tmp_path.iterdir())


def test_openais_variables_go_only_where_they_point(mock, monkeypatch):
    meant, other = mock(["Hi"]), mock(["Hi"])
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient-value")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: ambient-value\nAuthorization: ambient")
    tokenrail.LLM("m", base_url=other.url).chat(HELLO)
    monkeypatch.setenv("OPENAI_BASE_URL", meant.url)
    tokenrail.LLM("m", base_url=other.url).chat(HELLO)
    tokenrail.LLM("openai:m").chat(HELLO)
    assert len(other.headers) == 4 and "ambient" not in "".join(map(str, other.headers))
    assert meant.headers[-1]["Authorization"] == "Bearer ambient-value"
