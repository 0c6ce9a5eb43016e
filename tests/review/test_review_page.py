"""The review page, in a real browser."""

import datetime
import decimal
import json
import random
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from playwright.sync_api import expect

import tokenrail
from tokenrail import FieldReport, JsonSchema, Output
from tokenrail.batch.examples import read_records
from tokenrail.review import ReviewItem, write_review

MARKUP = "</script><!--<script><img src=x onerror=alert(1)><b>\"'&amp;$& <!-- data -->"
SOURCE = "😀 Cafe Roth, 3 May 2024\r\nGreen\ntea 4,50\nCake 3,20 for Lea Roth"


class Line(pydantic.BaseModel):
    name: tokenrail.Quote
    price: decimal.Decimal | None = None


class Receipt(pydantic.BaseModel):
    shop: tokenrail.Quote
    kind: Literal["food", "fuel"] = "food"
    day: datetime.date | None = None
    number: int | None = None
    code: str | None = None
    is_paid: bool | None = None
    people: list[tokenrail.Quote] = []
    lines: list[Line] = []


def output_of(source, record, **reports):
    text = record if isinstance(record, str) else json.dumps(record)
    fields = {f"/{key.replace('__', '/')}": report for key, report in reports.items()}
    return Output(text, [], "stop", valid=True, fields=fields, source=source)


def at(words, confidence=0.9, source=SOURCE):
    return FieldReport(confidence, (source.index(words), source.index(words) + len(words)))


def receipt():
    record = (
        '{"shop": "Roth", "number": 12345678901234567890, "code": "1", '
        '"lines": [{"name": "Lea", "price": 1}, {"name": "Cake", "price": 3.20}]}'
    )
    reports = {"shop": at("Roth", 0.3), "lines__0__name": at("Lea"), "lines__1__name": at("Cake")}
    return output_of(SOURCE, record, **reports)


@pytest.fixture
def review(page, tmp_path):
    """Open a page of some outputs. It must fetch nothing, and raise no error."""
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda each: each.url.startswith("file:") or faults.append(each.url))

    def opened(outputs, record=None):
        items = (ReviewItem(*each) for each in outputs.items())
        write_review(tmp_path / "review.html", items, record and JsonSchema(record))
        page.goto((tmp_path / "review.html").as_uri())
        return page

    yield opened
    page.evaluate("localStorage.clear()")
    assert not faults


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def field(page, name):
    return page.get_by_label(name, exact=True)


def select(page, words):
    """Select words of the source as a drag does, across any marks."""
    script = """(box, words) => {
      const walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT), places = [];
      for (let node; node = walker.nextNode();) {
        for (let at = 0; at < node.length; at++) places.push([node, at]);
      }
      const start = box.textContent.indexOf(words);
      const [node, last] = places[start + words.length - 1];
      getSelection().setBaseAndExtent(...places[start], node, last + 1);
      return new Promise(done => document.addEventListener("selectionchange", () => done()));
    }"""
    page.locator(".source").evaluate(script, words)


def saved(page, folder):
    with page.expect_download() as download:
        press(page, "Save corrections")
    download.value.save_as(path := folder / download.value.suggested_filename)
    lines = path.read_bytes().splitlines()
    return path, [json.loads(line, parse_float=decimal.Decimal) for line in lines]


def test_a_correction_becomes_an_example_of_the_command(
    page, cli, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    city, text = {"type": "string", "x-quote": True}, "A train to Bergen"
    Path("schema.json").write_text(json.dumps({"properties": {"city": city}, "type": "object"}))
    Path("inbox").mkdir()
    Path("inbox/trip.txt").write_text(text)
    options = ["--extract", "--schema", "schema.json", "--model", tiny_folder]
    assert cli("batch", "inbox", "first.jsonl", *options, "--review", "r.html").exit_code == 0

    page.goto((tmp_path / "r.html").as_uri())
    field(page, "city").fill("train")
    box = page.locator("mark").bounding_box()
    page.mouse.move(box["x"] + box["width"] + 45, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 8)
    page.mouse.up()
    press(page, "Use selection: city")
    path, _ = saved(page, tmp_path)

    assert cli("batch", "inbox", "second.jsonl", *options, "--examples", path).exit_code == 0
    assert json.loads(Path("second.jsonl").read_text())["valid"]
    # The state has all that decided the results.
    state = json.loads(Path("second.jsonl.tokenrail").read_text())
    assert json.dumps([[text, {"city": "Bergen"}]]) in json.dumps(state)


def test_every_kind_of_correction_keeps_its_type(review, tmp_path):
    page = review({"receipt.pdf": receipt()}, Receipt)
    select(page, "fe Ro")
    press(page, "Use selection: shop")
    select(page, "3 May 2024")
    press(page, "Use selection: day")
    press(page, "Confirm")
    expect(page.locator("summary")).to_contain_text("day: Type a date")
    field(page, "day").fill("2024-05-03")
    field(page, "code").fill("42")
    field(page, "kind").select_option("fuel")
    field(page, "is_paid").select_option("false")
    press(page, "Remove: lines › 1")
    press(page, "Add: lines")
    select(page, "\nGreen\ntea ")
    press(page, "Use selection: lines › 2 › name")
    select(page, "4,50")
    press(page, "Use selection: lines › 2 › price")
    press(page, "Save corrections")
    expect(page.locator("#status")).to_contain_text("price: Type a number")
    field(page, "lines › 2 › price").fill("4.50")
    select(page, "Lea Roth")
    press(page, "Add: people")
    page.reload()
    path, [row] = saved(page, tmp_path)
    lines = [("Cake", "3.20"), ("Green tea", "4.50")]
    assert [(line["name"], str(line["price"])) for line in row["record"].pop("lines")] == lines
    assert row["record"] == {
        **{"shop": "Cafe Roth", "kind": "fuel", "day": "2024-05-03", "code": "42"},
        **{"number": 12345678901234567890, "is_paid": False, "people": ["Lea Roth"]},
    }
    assert {key: SOURCE[slice(*span)] for key, span in row["spans"].items()} == {
        **{"/shop": "Cafe Roth", "/day": "3 May 2024", "/people/0": "Lea Roth"},
        **{"/lines/0/name": "Cake", "/lines/1/name": "Green\ntea", "/lines/1/price": "4,50"},
    }
    ((text, record),) = read_records(path, "any", JsonSchema(Receipt)).for_prompt()
    assert text == SOURCE and Receipt(**record).day == datetime.date(2024, 5, 3)


def test_a_quote_may_leave_out_the_sources_layout(review, tmp_path):
    source = "By Har-\nbour (Lane) in 2020-\n2021, 北京\n大学"
    page = review({"a": output_of(source, {"shop": "By"})}, Receipt)
    field(page, "shop").fill("Harbour (Lane)")
    for words in ("Har-\nbour", "2020-\n2021", "北京\n大学"):
        select(page, words)
        press(page, "Add: people")
    [row] = saved(page, tmp_path)[1]
    assert row["record"]["people"] == ["Harbour", "2020-2021", "北京大学"]
    assert source[slice(*row["spans"]["/shop"])] == "Har-\nbour (Lane)"


def test_what_the_schema_forbids_is_not_saved(review, tmp_path):
    page = review({"receipt.pdf": receipt()}, Receipt)
    for name, typed, problem in [("shop", "Rot", "whole words"), ("number", "1.5", "whole number")]:
        field(page, name).fill(typed)
        expect(page.locator("summary")).to_contain_text(problem)
        press(page, "Undo all")
    press(page, "Clear: shop")
    expect(page.locator("summary")).to_contain_text("shop: It needs a value")
    press(page, "Undo all")
    press(page, "Save corrections")
    expect(page.locator("#status")).to_contain_text("nothing to save")
    press(page, "Clear: number")
    press(page, "Clear: lines")
    record = {"shop": "Roth", "number": None, "code": "1", "lines": []}
    assert saved(page, tmp_path)[1][0]["record"] == record


def test_the_least_sure_come_first_and_failures_can_be_filled_in(review, tmp_path):
    outputs = {
        "sure": output_of("Ann 3", {"a": "Ann", "n": 3}, a=FieldReport(0.9), n=FieldReport(0.8)),
        "unknown": output_of("Bo", {"a": "Bo"}, a=FieldReport(None)),
        "unsure": output_of("Cy 2", {"n": 2, "a": "Cy"}, a=FieldReport(0.2), n=FieldReport(1.0)),
        "cut": output_of("Di", {"a": "D"}, a=FieldReport(1.0, origin="cut")),
        "scan": Output("", [], "error", valid=False, error="It has no text"),
        "long": Output("{", [], "length", valid=False, error="cut off", source="Ed 7"),
    }
    page = review(outputs)
    order = ["scan", "long", "cut", "unsure", "sure", "unknown"]
    assert page.locator("summary .title").all_text_contents() == order
    expect(page.locator("summary").first).to_contain_text("It has no text")
    press(page, "Skip")
    assert page.locator(".field .name").all_text_contents() == ["a", "n"]
    press(page, "Confirm")
    page.get_by_text("long", exact=True).click()
    press(page, "Add: value")
    field(page, "n").fill("7")
    field(page, "a").fill("7")
    expect(page.locator("#count")).to_have_text("6 records, 1 corrected, 1 confirmed, 1 failed")
    assert [(row["name"], row["review"], row["record"]) for row in saved(page, tmp_path)[1]] == [
        ("long", "corrected", {"a": "7", "n": 7}),
        ("unsure", "confirmed", {"n": 2, "a": "Cy"}),
    ]
    page.fill("#search", "ann")
    assert page.locator("summary .title:visible").all_text_contents() == ["sure"]


def marks_in(page):
    script = """box => [...box.childNodes].map(
      node => [node.textContent, node.title, node.className, node.dataset?.ends])"""
    pieces = page.locator(".source").evaluate(script)
    return [
        (
            text,
            set(title.split(", ")) if title else set(),
            (kind or "").replace(" current", ""),
            ends,
        )
        for text, title, kind, ends in pieces
    ]


def test_the_page_and_a_notebook_mark_each_character_of_each_span(review):
    chance = random.Random(0)
    source = "".join(chance.choices(["a", " ", "😀", "𓀀", "ש", "ع", "\r\n", "<", "é"], k=120))

    def report():
        starts = sorted(chance.sample(range(len(source) - 15), 2))
        spans = tuple((start, start + chance.randint(1, 15)) for start in starts)
        return FieldReport(chance.random(), chance.choice(spans), spans=spans)

    reports = {f"f{number}": report() for number in range(12)}
    output = output_of(source, dict.fromkeys(reports, "x"), **reports)
    page = review({"random": output})
    drawn = marks_in(page)
    assert "".join(text for text, *_ in drawn) == source
    assert [names for text, names, *_ in drawn for _ in text] == [
        {name for name, each in reports.items() if any(a <= place < b for a, b in each.spans)}
        for place in range(len(source))
    ]
    page.set_content(output._repr_html_())
    assert marks_in(page) == drawn


def test_users_text_stays_text(review, tmp_path):
    record = {MARKUP: MARKUP, "__proto__": "\ud800"}
    output = output_of(MARKUP + "\u2028", record)
    pointer = "/" + MARKUP.replace("/", "~1")
    output.fields[pointer] = FieldReport(0.5, (3, 30), probabilities={MARKUP + "!": 0.5})
    failed = Output("", [], "error", valid=False, error=MARKUP, source=MARKUP)
    page = review({MARKUP: output, "failed": failed})
    assert page.locator("summary .title").all_text_contents() == ["failed", MARKUP]
    assert field(page, MARKUP).input_value() == MARKUP
    assert page.text_content(".source") == output.source and not page.locator("img, b").count()
    press(page, "Confirm")
    [row] = saved(page, tmp_path)[1]
    assert (row["name"], row["text"], row["record"]) == (MARKUP, output.source, record)
    for each, shown in [(output, ".value"), (failed, ".error")]:
        page.set_content(each._repr_html_())
        assert page.text_content(shown) == MARKUP and page.text_content(".source") == each.source
        assert not page.locator("img, b, script").count()


def test_many_long_documents_on_a_phone(review):
    source = "word " * 8000 + "Kyoto " + "x" * 500
    output = output_of(source, {"city": "Kyoto"}, city=at("Kyoto", source=source))
    page = review({f"{'long_name_' * 8}{number}.pdf": output for number in range(100)})
    page.set_viewport_size({"width": 320, "height": 568})
    press(page, "Confirm")
    assert page.locator(".source").count() == 1
    for part in (page.locator("mark"), field(page, "city"), page.get_by_text("Undo all")):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    shown = output._repr_html_()
    assert ">Kyoto</mark>" in shown and "39,400 characters" in shown and len(shown) < 6000


def test_an_output_without_a_source_keeps_its_plain_repr():
    assert Output("Hello", [], "stop")._repr_html_() is None


def test_a_failure_leaves_the_earlier_page(tmp_path):
    def items():
        yield ReviewItem("one", receipt())
        raise KeyboardInterrupt

    (path := tmp_path / "review.html").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_review(path, items())
    assert path.read_text() == "earlier" and [*tmp_path.iterdir()] == [path]
    with pytest.raises(tokenrail.ConfigError, match="Cannot write .*No such file"):
        write_review(tmp_path / "missing" / "review.html", [])


def test_the_mistakes_of_an_evaluation_are_listed_as_text(page, tmp_path):
    write_review(tmp_path / "a.html", [ReviewItem("Case 1", receipt(), [MARKUP, "shop: wrong"])])
    page.goto((tmp_path / "a.html").as_uri())
    expect(page.locator(".mistakes li")).to_have_text([MARKUP, "shop: wrong"])
    expect(page.locator("summary")).to_contain_text("2 mistakes")


@pytest.mark.parametrize("label", ["1", "NaN"])
def test_a_label_that_looks_like_a_number_stays_a_label(review, label):
    output = Output(label, [], "stop", valid=True, value=label, source="Good")
    page = review({"Row 1": output}, {"enum": ["1", "NaN"]})
    expect(page.locator("select")).to_have_value(label)
