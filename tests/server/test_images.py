"""The official clients send images to a real server."""

import concurrent.futures
import json
import struct
import sys
import zlib

import anthropic
import openai
import psutil
import pytest
from playwright.sync_api import expect

import tokenrail
from tests.server.conftest import _serving
from tests.server.test_playground import generate
from tests.vision import asking, data_url, encoded, noise, save_tiny_vlm

WORD = {"type": "string", "pattern": "^[a-z]{12}$"}
SCHEMA = {"type": "object", "properties": {"word": WORD}, "required": ["word"]}
SCHEMA |= {"additionalProperties": False}
QUESTION = "What is it?"


def ask_chat(client, url):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    answer = client.chat.completions.create(
        model="vlm",
        messages=[{"role": "user", "content": content}],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        temperature=0,
    )
    return json.loads(answer.choices[0].message.content)


def ask_responses(client, url):
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    answer = client.responses.create(
        model="vlm",
        input=[{"role": "user", "content": content}],
        text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        temperature=0,
    )
    return json.loads(answer.output_text)


def ask_messages(client, url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    answer = client.messages.create(
        model="vlm",
        messages=[{"role": "user", "content": content}],
        max_tokens=100,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        extra_body={"temperature": 0},
    )
    return json.loads(answer.content[0].text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny_vlm("idefics3", folder := tmp_path_factory.mktemp("vlm"))
    (folder / "a.png").write_bytes(encoded(noise(0)))
    return folder


@pytest.fixture(scope="module")
def vlm(folder):
    options = ["--model", folder, "--served-model-name", "vlm", "--max-seq-len", 400]
    with _serving(folder / "server.log", *options) as server:
        server.client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        yield server


def test_each_api_answers_as_the_library_does_and_opens_nothing(vlm, folder):
    path, client = folder / "a.png", vlm.client
    url, chat = data_url(path.read_bytes()), asking(path, QUESTION)
    expected = tokenrail.generate(tokenrail.LLM(folder), chat, SCHEMA, temperature=0)
    for bad, cause in [
        (str(path), "no text is taken for a path"),
        (path.as_uri(), "no URL is fetched"),
        (f"{vlm.url}/health", "no URL is fetched"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask_chat(client, bad)
        body = {"texts": [{"type": "image_url", "image_url": {"url": bad}}], "schema": SCHEMA}
        assert cause in vlm.http.post("/v1/extract", json=body).json()["outputs"][0]["error"]
    assert ask_chat(client, url) == ask_responses(client, url) == expected
    assert ask_messages(anthropic.Anthropic(base_url=vlm.url, api_key="none"), url) == expected
    served = tokenrail.LLM("vlm", base_url=f"{vlm.url}/v1")
    assert tokenrail.generate(served, chat, SCHEMA, temperature=0) == expected


def test_a_photo_fits_in_a_body(vlm):
    url = data_url(encoded(noise(0, (1500, 1500)), "BMP"))
    assert len(url) > 8_000_000 and ask_chat(vlm.client, url)["word"]


def white_png(side):
    """A whole file of so many pixels a side, with one bit for each."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\xff" * (side // 8)) * side, 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap another process")
def test_a_huge_image_is_refused_under_a_memory_cap_while_others_are_served(vlm):
    good, huge = data_url(encoded(noise(0))), data_url(white_png(30_000))
    expected, process = ask_chat(vlm.client, good), psutil.Process(vlm.process.pid)
    before = process.rlimit(psutil.RLIMIT_DATA)
    # Pillow would need 900 MB to decode it.
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (400 << 20), before[1]))
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            answers = [pool.submit(ask_chat, vlm.client, url) for url in [good, huge] * 4]
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)
    assert [each.result() for each in answers[::2]] == [expected] * 4
    assert all("over 50,000,000 pixels" in str(each.exception()) for each in answers[1::2])


def test_the_playground_takes_an_image(vlm, folder, page):
    page.goto(vlm.url)
    page.set_input_files("#images", folder / "a.png")
    shown = generate(page, "regex", prompt=QUESTION, constraint="[a-z]{12}")
    chat, regex = asking(folder / "a.png", QUESTION), tokenrail.Regex("[a-z]{12}")
    assert shown == tokenrail.generate(tokenrail.LLM(folder), chat, regex, temperature=0)
    page.check("#mode-extract")
    expect(page.locator("#prompt")).to_be_disabled()
    generate(page, constraint=json.dumps(SCHEMA))
    expect(page.locator("#extracted .pictures img")).to_have_js_property("naturalWidth", 50)
    assert page.text_content("#extracted .source").strip()
    page.click("#detach")
    expect(page.locator("#prompt")).to_be_enabled()
