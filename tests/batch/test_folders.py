"""A batch over documents, a row for each item, and the review page."""

import csv
import json
import re
import shutil

import openpyxl
import pyarrow.parquet
import pytest

from tests.documents.makers import SCAN, save_pdf, save_word
from tests.support import ROOT, SMOL, read_table, write_lines
from tokenrail import FieldReport, Output
from tokenrail.tasks.extract import Extraction

ITEM = {"type": "object", "properties": {"name": {"type": "string"}, "count": {"type": "integer"}}}
FIELDS = {"name": {"type": "string"}, "items": {"type": "array", "items": ITEM}}
ORDER = json.dumps({"type": "object", "properties": FIELDS})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, loaded_once):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def asked(monkeypatch):
    """The texts that were extracted from. "Lea 2 tea" is Lea's order, with one item."""
    texts = []

    def task(self, abilities, document, seed):
        text = document.text
        if text.startswith("Kill"):
            raise KeyboardInterrupt
        texts.append(text)
        yield []

        def report(span):
            return FieldReport(0.5, span, spans=(span,), page=document.page_at(span[0]))

        name, items = re.match(r"\S+", text), list(re.finditer(r"(\d+) (\w+)", text))
        reports = {"/name": report(name.span())}
        reports |= {f"/items/{at}/name": report(item.span(2)) for at, item in enumerate(items)}
        record = {"name": name[0], "items": [{"name": i[2], "count": int(i[1])} for i in items]}
        return Output(json.dumps(record), [], "stop", True, record, fields=reports, source=text)

    monkeypatch.setattr(Extraction, "task", task)
    return texts


@pytest.fixture
def extract(cli, tiny_folder, asked):
    def run(target, *options, source="in"):
        asked.clear()
        command = ["batch", source, target, "-m", tiny_folder, "--extract", "--schema", ORDER]
        return cli(*command, *options)

    return run


def put(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text)


def cells(path, *columns):
    return [tuple(row[name] for name in columns) for row in read_table(path)]


def review_items(path):
    blocks = re.findall(r'class="item">(.*?)</script>', path.read_text())
    return {item["name"]: item for item in map(json.loads, blocks)}


def test_each_file_is_a_row_or_is_said_to_be_skipped(extract, folder, tmp_path):
    (folder / "may").mkdir()
    save_pdf(folder / "may" / "b.PDF", ["Lea", SCAN, "3 tea"])
    save_pdf(folder / "scan.pdf", [SCAN])
    save_word(folder / "c.docx", "Omar")
    (folder / "a.html").write_text("<p>Zoë")
    (folder / "lost.md").symlink_to("nowhere")
    (folder / "loop").symlink_to(folder)
    for name in ("photo.jpg", "~$c.docx", ".DS_Store"):
        (folder / name).write_text("?")
    result = extract("out.jsonl")
    assert "loop, photo.jpg, .DS_Store, ~$c.docx." in result.stderr
    assert "5 rows from 5 files. 2 of the new ones have an error" in result.stderr
    page, word, lost, pdf, scan = read_table(tmp_path / "out.jsonl")
    assert [row["name"] for row in (page, word, lost, pdf)] == ["Zoë", "Omar", None, "Lea"]
    assert (pdf["file"], pdf["name_page"], page["name_page"]) == ("may/b.PDF", 1, None)
    evidence = {"confidence": 0.5, "span": [9, 12], "spans": [[9, 12]], "page": 3}
    assert pdf["fields"]["/items/0/name"] == evidence and "Page 2 has" in pdf["warning"]
    assert (scan["file"], scan["valid"]) == ("scan.pdf", False) and "OCR" in scan["error"]
    assert "No such file" in lost["error"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
def test_a_killed_run_goes_on_with_files_added_changed_and_removed(
    suffix, extract, asked, folder, tmp_path
):
    target = tmp_path / f"out.{suffix}"
    put(folder, b="Bo 1 tea 2 jam", c="Cy", d="Di 3 oil", e="Kill")
    assert extract(target, "--each", "items").exit_code == 1
    with (tmp_path / f"out.{suffix}.tokenrail-results").open("a") as file:
        file.write('["torn')
    put(folder, e="Ed")
    assert "3 were done before" in extract(target, "--each", "items").stderr and asked == ["Ed"]

    put(folder, a="Al 4 rye", d="Di 5 ham")
    (folder / "c.txt").unlink()
    assert "were removed: c.txt" in extract(target, "--each", "items").stderr
    assert asked == ["Al 4 rye", "Di 5 ham"]
    extract(f"whole.{suffix}", "--each", "items")
    assert read_table(target) == read_table(tmp_path / f"whole.{suffix}")
    assert [(name, item or None) for name, item in cells(target, "name", "items_name")] == [
        *[("Al", "rye"), ("Bo", "tea"), ("Bo", "jam"), ("Di", "ham"), ("Ed", None)]
    ]
    assert not list(tmp_path.glob("*edited*"))


def test_a_file_that_failed_is_tried_again(extract, asked, folder, tmp_path):
    put(folder, a="Zoë")
    (folder / "b.txt").write_bytes("René".encode("cp1252"))
    extract("out.csv")
    extract("out.csv", "--encoding", "cp1252")
    assert asked == ["René"] and cells(tmp_path / "out.csv", "name") == [("Zoë",), ("René",)]


def test_no_rerun_loses_what_is_in_the_output(extract, folder, tmp_path):
    put(folder, a="Al")
    extract(target := tmp_path / "out.csv")
    target.write_bytes(edited := target.read_bytes().replace(b"Al", b"Alan"))
    assert "now " in extract(target).stderr
    assert (tmp_path / "out.edited-1.csv").read_bytes() == edited
    whole = target.read_bytes()
    put(folder, a="Kill")
    assert extract(target).exit_code == 1 and target.read_bytes() == whole
    shutil.copytree(folder, tmp_path / "other")
    assert "another input" in extract(target, source="other").stderr
    assert target.read_bytes() == whole


def test_the_output_and_the_review_may_lie_among_the_documents(extract, folder):
    put(folder, a="Al")
    for _ in range(2):
        result = extract("in/out.parquet", "--review", "in/review.html")
        assert cells(folder / "out.parquet", "file") == [("a.txt",)]
        assert "Skipped" not in result.stderr


def test_a_table_s_rows_are_repeated_for_their_items(extract, tmp_path):
    ids = pyarrow.array([1, 2, 3], pyarrow.int8())
    table = pyarrow.table({"id": ids, "text": ["Al", None, "Bo 1 tea 2 jam"]})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    assert "4 rows from 3" in extract("out.parquet", "--each", "items", source="in.parquet").stderr
    assert cells(tmp_path / "out.parquet", "id", "item", "count", "valid", "value") == [
        (1, None, None, True, None),
        (2, None, None, False, None),
        (3, 1, 1, True, '{"name": "tea", "count": 1}'),
        (3, 2, 2, True, '{"name": "jam", "count": 2}'),
    ]
    last = read_table(tmp_path / "out.parquet")[-1]
    assert list(json.loads(last["fields"])) == ["/name", "/items/1/name"]


def test_a_list_of_plain_values_is_one_column(cli, tiny_folder, folder, tmp_path):
    put(folder, a="=x")
    tags = {
        "type": "array",
        "items": {"type": "string", "x-quote": True, "pattern": "^=.$"},
        "minItems": 1,
        "maxItems": 1,
    }
    schema = json.dumps({"type": "object", "properties": {"tags": tags}, "required": ["tags"]})
    cli("batch", "in", "o.xlsx", "-m", tiny_folder, "--extract", "--schema", schema, "--each=tags")
    assert cells(tmp_path / "o.xlsx", "item", "tags") == [(1, "=x")]
    assert "f" not in {c.data_type for row in openpyxl.load_workbook("o.xlsx").active for c in row}


def test_one_document_with_a_real_engine(cli, tiny_folder, tmp_path):
    save_pdf(tmp_path / "a.pdf", ["", "Kyoto"])
    city = {"city": {"type": "string", "x-quote": True}}
    schema = json.dumps({"type": "object", "properties": city, "required": ["city"]})
    command = ["batch", "a.pdf", "-m", tiny_folder]
    cli(*command, "out.csv", "--extract", "--schema", schema)
    assert cells(tmp_path / "out.csv", "file", "city", "city_page") == [("a.pdf", "Kyoto", "2")]
    cli(*command, "labels.csv", "--classify", "--choice", "x", "--review", "labels.html")
    assert cells(tmp_path / "labels.csv", "file", "label") == [("a.pdf", "x")]
    assert review_items(tmp_path / "labels.html")["a.pdf"]["record"] == '"x"'
    cli(*command, "answers.csv", "--template", "{file}: {text}", "--choice", "y")
    assert cells(tmp_path / "answers.csv", "file", "text") == [("a.pdf", "y")]


def test_the_review_has_the_files_of_all_runs_and_those_that_failed(extract, folder, tmp_path):
    put(folder, a="Al 1 tea 2 jam", b="")
    extract("out.csv", "--each", "items")
    put(folder, c="Cy")
    extract("out.csv", "--each", "items", "--review", "review.html")
    first, empty, last = review_items(tmp_path / "review.html").values()
    assert (first["name"], first["source"], last["source"]) == ("a.txt", "Al 1 tea 2 jam", "Cy")
    assert first["fields"]["/items/1/name"]["span"] == [11, 14] and "is empty" in empty["error"]


def test_the_review_of_a_table_that_was_cut_off(extract, asked, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"text": "Al"}, {"text": ""}, {"text": "Cy"}])
    extract(target := tmp_path / "out.jsonl", source="in.jsonl")
    target.write_bytes(target.read_bytes()[:-5])
    extract(target, "--review", "review.html", source="in.jsonl")
    items = review_items(tmp_path / "review.html")
    assert asked == ["Cy"] and list(items) == ["Row 1", "Row 2", "Row 3"]
    assert items["Row 1"]["fields"]["/name"]["span"] == [0, 2] and items["Row 2"]["error"]


def test_the_review_of_a_batch_that_an_earlier_release_wrote(cli, tmp_path):
    release = ROOT / "tests" / "data" / "released" / "8840e1c"
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    shutil.copy(release / "whole" / "extract.csv", tmp_path)
    command = ["batch", "requests.csv", "extract.csv", "-m", SMOL, "--backend", "cpu"]
    command += ["--extract", "request", "--schema", "bookings.py:Booking"]
    assert cli(*command, "--examples", "records.csv", "--review", "review.html").exit_code == 0
    rows = list(csv.DictReader((tmp_path / "extract.csv").read_text().splitlines()))
    items = list(review_items(tmp_path / "review.html").values())
    assert [(each["source"], each["record"] or "", each["error"] or "") for each in items] == [
        (row["request"], row["text"], row["error"]) for row in rows
    ]
    assert items[0]["fields"]["/city"]["confidence"] == float(rows[0]["city_confidence"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in --extract --schema S --each item", "Did you mean 'items'"),
        ("in --extract --schema S --each name", "Unknown list 'name'"),
        ("in --classify --choice a --each items", "--each needs --extract"),
        ("in --extract file --schema S", "Call the document 'text'"),
        ("in --review a.html", "--review needs --extract"),
        ("in --extract --schema S --review a.csv", "End its name with .html"),
        ("in --extract --schema S --review no/a.html", "its folder is missing"),
        ("in --extract --schema S --review in/a.html", "is not a review page"),
        ("tables --extract --schema S", "no documents.*part.csv"),
        ("nowhere --extract --schema S", "no such file or folder"),
    ],
)
def test_a_mistake_is_named_before_any_work(arguments, message, cli, folder, tmp_path):
    (folder / "a.html").write_text("Al")
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "part.csv").write_text("text\nAl\n")
    source, *options = (ORDER if each == "S" else each for each in arguments.split())
    result = cli("batch", source, "out.csv", "--model", "none", *options)
    assert result.exit_code == 2 and re.search(message, result.stderr), result.stderr
    assert not list(tmp_path.glob("out.csv*"))
