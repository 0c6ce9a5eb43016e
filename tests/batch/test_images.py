"""Images and scanned pages in `extract` and in a batch, with a tiny model that sees."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.documents.makers import save_pdf
from tests.support import read_table
from tests.vision import encoded, noise, save_tiny_vlm
from tokenrail import LLM

SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "x-quote": True}}}
SCHEMA |= {"required": ["word"]}
EXTRACT = ["--extract", "--schema", json.dumps(SCHEMA)]


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    save_tiny_vlm("idefics3", folder := tmp_path_factory.mktemp("vlm"))
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokenrail.tasks.transcribe._PAGE_TOKENS", 8)
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jpg").write_bytes(encoded(noise(0), "JPEG"))
    (folder / "b.png").write_bytes(encoded(noise(1))[:500])
    save_pdf(folder / "c.pdf", ["Cover", noise(2), "End"])
    save_pdf(folder / "d.pdf", [noise(3)])
    (folder / "e.txt").write_text("Plain words")
    return folder


def test_scanned_pages_are_transcribed_in_their_places(vlm, folder):
    mixed, scan = LLM(vlm).extract([folder / "c.pdf", folder / "d.pdf"], SCHEMA)
    assert mixed.source.startswith("Cover\n\n") and mixed.source.endswith("\n\nEnd")
    assert mixed.source[5:-3].strip() not in ("", scan.source)
    assert scan.valid and scan.fields["/word"].page == 1


def test_a_folder_of_images_is_extracted_resumed_and_reviewed(vlm, cli, page, tmp_path):
    command = ["batch", "in", "out.csv", "-m", vlm, *EXTRACT]
    cli(*command)
    rows = {row["file"]: row for row in read_table(Path("out.csv"))}
    assert list(rows) == ["a.jpg", "b.png", "c.pdf", "d.pdf", "e.txt"]
    assert [name for name in rows if rows[name]["error"]] == ["b.png"]
    assert "damaged" in rows["b.png"]["error"]
    assert rows["c.pdf"]["warning"] == "The transcript of page 2 is cut off."
    assert "4 were done before" in cli(*command, "--review", "review.html").stderr
    page.goto((tmp_path / "review.html").as_uri())
    for name, width in [("a.jpg", 50), ("c.pdf", 849), ("e.txt", None)]:
        page.evaluate("name => items.find(item => item.name === name).open()", name)
        expect(page.locator(".source")).to_contain_text(rows[name]["word"].lstrip("'"))
        expect(page.locator(".pictures img")).to_have_count(1 if width else 0)
        if width:
            expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", width)


def test_a_prompt_is_asked_about_each_image(vlm, cli, folder):
    options = ["--template", "{text}What is it?", "--regex", "[a-z]{9}", "--temperature", 0]
    cli("batch", "in", "out.jsonl", "-m", vlm, *options)
    texts = {row["file"]: row["text"] for row in read_table(Path("out.jsonl"))}
    alone = cli("generate", "-m", vlm, "--image", folder / "a.jpg", "What is it?", *options[2:])
    assert texts["a.jpg"] == alone.stdout.strip() and texts["d.pdf"] and not texts["b.png"]


def test_a_model_for_text_skips_images_and_says_so(cli, tiny_folder):
    done = cli("batch", "in", "out.csv", "-m", tiny_folder, *EXTRACT)
    rows = {row["file"]: row for row in read_table(Path("out.csv"))}
    assert "a.jpg, b.png" in done.stderr and list(rows) == ["c.pdf", "d.pdf", "e.txt"]
    assert "Page 2 has pictures" in rows["c.pdf"]["warning"] and "a scan" in rows["d.pdf"]["error"]
