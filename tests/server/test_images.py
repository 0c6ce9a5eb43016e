"""The official clients send images to a real server."""

import json

import anthropic
import openai
import pytest

import tokenrail
from tests.documents.test_images import claiming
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


def test_each_api_answers_as_the_library_does_and_opens_nothing(serving, tmp_path):
    save_tiny_vlm("idefics3", folder := tmp_path / "vlm")
    (path := tmp_path / "a.png").write_bytes(encoded(noise(0)))
    url, chat = data_url(path.read_bytes()), asking(path, QUESTION)
    expected = tokenrail.generate(tokenrail.LLM(folder), chat, SCHEMA, temperature=0)
    with serving("--model", folder, "--served-model-name", "vlm") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        for bad, cause in [
            (str(path), "no text is taken for a path"),
            (path.as_uri(), "no URL is fetched"),
            (f"{server.url}/health", "no URL is fetched"),
            (claiming(30_000), "pixels"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                ask_chat(client, bad)
        assert ask_chat(client, url) == ask_responses(client, url) == expected
        assert (
            ask_messages(anthropic.Anthropic(base_url=server.url, api_key="none"), url) == expected
        )
        served = tokenrail.LLM("vlm", base_url=f"{server.url}/v1")
        assert tokenrail.generate(served, chat, SCHEMA, temperature=0) == expected
