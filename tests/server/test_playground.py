import contextlib
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import SMOL


def load(page, server, width=1100, height=680):
    page.unroute_all()
    page.set_viewport_size({"width": width, "height": height})
    page.goto(server.url)


def generate(page, kind=None, **fields):
    if kind:
        page.select_option("#kind", kind)
    for name, value in fields.items():
        page.fill(f"#{name.replace('_', '-')}", value)
    page.click("#run")
    expect(page.locator("#run")).to_be_enabled(timeout=60_000)
    return page.text_content("#output")


def texts_of(page, kind):
    return page.locator(f"#output .{kind}").all_text_contents()


def test_each_example_gives_a_right_answer(page, server, tmp_path):
    load(page, server)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    assert json.loads(generate(page)) == {"name": "Lea Roth", "age": 67, "city": "kyoto"}
    assert all(texts_of(page, kind) for kind in ("forced", "free", "pushed"))
    assert page.locator("#output .newline").count() == page.text_content("#output").count("\n") > 0
    page.locator("#output .pushed").last.hover()
    expect(page.locator("#alternatives")).to_contain_text("masked")
    page.screenshot(path=tmp_path / "playground.png")
    assert generate(page, "regex") == "Lea is 67 years old."
    assert generate(page, "choice") == "Paris"
    assert len(set(generate(page, "grammar").split(", "))) == 3
    assert "Paris" in generate(page, "none")
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    assert generate(page, "choice", constraint=markup) == markup
    assert page.locator("#output img, #output b").count() == 0
    assert all(url.startswith(server.url) for url in asked)


@pytest.mark.parametrize("mode", ["raw", "constrained"])
def test_what_was_pushed_is_never_free(page, server, serving, mode):
    other = serving("--model", SMOL, "--logprobs-mode", mode) if mode != "raw" else None
    with other or contextlib.nullcontext(server) as running:
        load(page, running)
        question = "What is 60 + 7? Answer with the number."
        assert (
            generate(page, "regex", prompt=question, constraint=r"\d+ ok", max_tokens="2") == "6 ok"
        )
        assert texts_of(page, "free") == [] and "Most tokens ran out" in page.text_content(
            "#status"
        )
        assert generate(page, "choice", constraint="𓀀\n𓀁", max_tokens="9") in "𓀀𓀁"
        assert len(texts_of(page, "pushed")) == 1 == page.locator("#output span").count()
        assert generate(page, constraint="zebra\nyak")
        assert texts_of(page, "pushed")


def test_a_phone_shows_errors_in_the_pages_own_words(page, server):
    load(page, server, 320, 568)
    generate(page, max_tokens="3")
    expect(page.locator("#status")).to_be_in_viewport(ratio=1)
    assert re.fullmatch(r"[^_]*Raise Most tokens\.", page.text_content("#status"))
    generate(page, max_tokens="128")
    expect(page.locator("#output")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_alternatives_never_cover_the_tapped_token(page, server):
    load(page, server, 320, 568)
    generate(page, "regex", constraint=r"(a\n){14}𓀀")
    tokens, panel = page.locator("#output span"), page.locator("#alternatives")
    for token in (tokens.first, tokens.last):
        token.tap()
        expect(panel).to_be_in_viewport(ratio=0.99)
        expect(token).to_be_in_viewport(ratio=0.9)
        box = token.bounding_box()
        assert box["y"] + box["height"] <= panel.bounding_box()["y"]


def test_alternatives_are_characters_and_never_bytes(page, server):
    load(page, server)
    assert generate(page, "choice", prompt="用中文说：龍", constraint="龍鳳中\n龍龜中")[0] == "龍"
    titles = [each.get_attribute("title") for each in page.locator("#output span").all()]
    assert "token 2 of" in titles[0] and 'this part of "龍"' in titles[0]
    assert not any("\\x" in title or "\ufffd" in title for title in titles)


def test_a_change_of_layout_pushes_no_token(page, server):
    load(page, server)
    roomy = generate(page)
    assert texts_of(page, "pushed") == ["ky"]
    tight = generate(page, max_tokens=str(page.locator("#output span").count() - 6))
    assert json.loads(tight) == json.loads(roomy) and len(tight) < len(roomy)
    assert texts_of(page, "pushed") == ["ky"] and {" Roth", "6"} < {*texts_of(page, "free")}


def test_each_kind_keeps_its_own_prompt(page, server):
    load(page, server)
    page.fill("#prompt", "Mine")
    page.select_option("#kind", "choice")
    assert page.input_value("#prompt") == "What is the capital of France?"
    page.check("#mode-extract")
    page.fill("#prompt", "A text")
    page.check("#mode-generate")
    page.select_option("#kind", "json")
    assert page.input_value("#prompt") == "Mine"


def test_errors_keep_the_users_words_and_name_their_cause(page, server):
    load(page, server)
    for name in ("temperature", "max_tokens", "structured_outputs"):
        generate(page, constraint=json.dumps({"properties": {name: {"type": "int"}}}))
        expect(page.locator("#status")).to_contain_text(f'#/properties/{name}/type: "int" is not')
        expect(page.locator("#status")).to_contain_text("array, boolean, integer, null, number")
    generate(page, key="密")
    expect(page.locator("#status")).to_contain_text("API key has a character")
    for failure, message in [
        (lambda route: route.abort(), "The connection to the server was lost."),
        (lambda route: route.fulfill(body=""), "The connection to the server was lost."),
        (lambda route: route.fulfill(status=502, body="<html>"), "status 502"),
    ]:
        page.route("**/v1/**", failure)
        generate(page, key="")
        expect(page.locator("#status")).to_contain_text(message)


def test_extracting_marks_each_fields_words(page, server):
    load(page, server)
    page.check("#mode-extract")
    text = "😀 </script><img src=x> Lea Roth would like 4 seats in Kyoto"
    schema = page.input_value("#constraint").replace("seats", "<b>seats</b>")
    generate(page, prompt=text, constraint=schema)
    assert page.text_content(".source") == text and not page.locator("img, b").count()
    assert page.locator("mark[title*=city]").all_text_contents() == ["Kyoto"]
    shares = [int(each[:-1]) for each in page.locator(".confidence").all_text_contents()]
    assert shares == sorted(shares) and len(shares) > 1
    generate(page, constraint="{")
    expect(page.locator("#status")).to_contain_text("JSON Schema is not JSON")
