"""`--min-confidence`, and a batch's output as a file of examples."""

import json

import pytest

from tests.models.mock_server import MockServer, completion, text_asked_about
from tests.support import read_table, write_lines
from tokenrail import ConfigError, JsonSchema
from tokenrail.batch.examples import read_records
from tokenrail.batch.layouts import FlaggingLayout, RecordLayout

QUOTE = {"type": "string", "x-quote": True}
PROPERTIES = {
    "text": QUOTE,
    "seats": {"type": "integer"},
    "with": {"type": "array", "items": QUOTE},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
RECORDS = {
    "=Two for Oslo with Zoë": {"text": "=Two", "seats": 2, "with": ["Zoë"]},
    "007 in Lima": {"text": "007"},
    "Maybe Quito": {"text": "Quito"},
}


@pytest.fixture
def batch(cli):
    """A served model labels the texts. It is unsure of the one that says "Maybe"."""

    def answer(body):
        text = text_asked_about(body)
        record = json.dumps(RECORDS[text], ensure_ascii=False)
        return completion(record, [(each, -0.5 if "Maybe" in text else 0.0) for each in record])

    server = MockServer(answer)
    flags = ["-m", "m", "--base-url", server.url, "--schema", json.dumps(SCHEMA), "--extract"]
    yield lambda *paths: cli("batch", *paths, *flags, "--min-confidence", 0.8)
    server.stop()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_the_sure_rows_are_examples(batch, tmp_path, suffix, is_folder, caplog):
    source, output = tmp_path / ("in" if is_folder else "in.jsonl"), tmp_path / f"out{suffix}"
    if is_folder:
        source.mkdir()
        for number, text in enumerate([*RECORDS, ""]):
            (source / f"{number} a.txt").write_text(text)
    else:
        write_lines(source, [{"id": 1, "text": text} for text in [*RECORDS, ""]])
    assert batch(source, output).exit_code == 0
    flags = [row["needs_review"] or None for row in read_table(output)]
    assert flags == [None, None, "text", "(record)"]
    assert read_records(output, "text", JsonSchema(SCHEMA)).whole == list(RECORDS.items())[:2]
    assert "2 rows" in caplog.text


def test_a_cell_that_a_person_corrected_counts(batch, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"text": "Maybe Quito"}])
    batch(source, output := tmp_path / "out.jsonl")
    write_lines(output, [read_table(output)[0] | {"needs_review": None, "seats": 5}])
    examples = read_records(output, "text", JsonSchema(SCHEMA)).whole
    assert examples == [("Maybe Quito", {"text": "Quito", "seats": 5})]
    with pytest.raises(ConfigError, match="has no 'city'. Give the schema of that batch"):
        read_records(output, "text", JsonSchema({"type": "object", "properties": {"city": {}}}))


def test_the_row_of_an_item_lists_its_own_values_and_the_records():
    confidences = {"/seats": None, "/with": 0.1, "/with/0": 0.9, "/with/1": 0.1}
    report = {"span": None, "spans": [], "page": None, "origin": "model"}
    results = {
        "valid": True,
        "value": {"text": None, "seats": 2, "with": ["a", "b"]},
        "fields": {at: report | {"confidence": each} for at, each in confidences.items()},
    }
    layout = FlaggingLayout(RecordLayout(JsonSchema(SCHEMA), "with", False), 0.5)
    assert [row["needs_review"] for row in layout.rows_of(results)] == ["seats", "seats, with/1"]
