import contextlib
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import SMOL


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )


def opened(browser, server, width=1100, height=680):
    page = browser.new_page(viewport={"width": width, "height": height})
    page.goto(server.url)
    return page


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


def test_each_example_gives_a_right_answer(browser, server, tmp_path):
    page, asked = opened(browser, server), []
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
def test_what_was_pushed_is_never_free(browser, server, serving, mode):
    other = serving("--model", SMOL, "--logprobs-mode", mode) if mode != "raw" else None
    with other or contextlib.nullcontext(server) as running:
        page = opened(browser, running)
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


def test_a_phone_shows_errors_in_the_pages_own_words(browser, server):
    page = opened(browser, server, 320, 568)
    generate(page, max_tokens="3")
    expect(page.locator("#status")).to_be_in_viewport(ratio=1)
    assert re.fullmatch(r"[^_]*Raise Most tokens\.", page.text_content("#status"))
    generate(page, max_tokens="128")
    expect(page.locator("#output")).to_be_in_viewport(ratio=1)
    page.locator("#output span").last.focus()
    expect(page.locator("#alternatives")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
