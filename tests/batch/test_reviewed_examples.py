"""The review page's file as `--examples`."""

import json
import random

import pytest

import tokenrail
from tokenrail.batch.examples import read_labels, read_records
from tokenrail.tasks.excerpts import excerpt

SCHEMA = tokenrail.JsonSchema({"properties": {"record": {"type": "string"}}, "type": "object"})
FILLER = "The parties agree to the terms that follow. "


def write(path, *rows):
    marks = {"name": "a.pdf", "review": "corrected", "spans": {}}
    path.write_text("".join(json.dumps(marks | row) + "\n" for row in rows))
    return path


def test_it_serves_any_column_and_labels_too(tmp_path):
    path = write(tmp_path / "a.jsonl", {"text": "An LP", "record": {"record": "LP"}})
    assert read_records(path, "review", SCHEMA).for_prompt() == [("An LP", {"record": "LP"})]
    path = write(tmp_path / "b.jsonl", {"text": "Fine", "record": "good"})
    labels = tokenrail.Choice(["good", "bad"])
    assert read_labels(path, "review", labels).for_prompt() == [("Fine", "good")]
    path = write(tmp_path / "c.jsonl", {"text": "Fine", "record": "good", "spans": {"": 5}})
    with pytest.raises(tokenrail.ConfigError, match="Example 1 of .* 'spans' is wrong"):
        read_labels(path, "review", labels)


def test_every_row_is_used_and_a_long_one_is_whole_only_if_that_is_asked(tmp_path):
    rows = [{"text": f"{number} {FILLER * 200}", "record": {}} for number in range(100)]
    path = write(tmp_path / "a.jsonl", *rows)
    examples = read_records(path, "text", SCHEMA)
    assert [text for text, _ in examples.whole] == [row["text"] for row in rows]
    assert [len(text) < 1300 for text, _ in examples.for_prompt()] == [True] * 100


def test_an_excerpt_shows_a_number_or_a_date_however_it_is_spelt():
    text = f"{FILLER * 300}Signed on 3 May 2024. {FILLER * 300}Rent: 1.234,50 €. {FILLER * 300}"
    shown, _ = excerpt(text, {"day": "2024-05-03", "rent": 1234.5}, {})
    assert "3 May 2024" in shown and "1.234,50" in shown and len(shown) < 700


def test_a_long_document_becomes_the_passages_around_its_values():
    text = f"LEASE. {FILLER * 300}Signed on 3 May 2024. {FILLER * 300}The law of Peru applies."
    record = {"day": "2024-05-03", "law": "Peru", "is_lease": True, "rent": None}
    start = text.index("3 May")
    shown, kept = excerpt(text, record, {"/day": (start, start + 10)})
    assert kept == record and len(shown) < 600
    first, second, third = shown.split("\n[…]\n")
    assert first.startswith("LEASE.") and "3 May 2024" in second and third.endswith("Peru applies.")
    assert set(shown.split()) <= {*text.split(), "[…]"}


@pytest.mark.parametrize("seed", range(10))
def test_a_list_keeps_just_the_items_that_the_passages_show(seed):
    chance = random.Random(seed)
    record = {key: [f"{key}{number}x" for number in range(30)] for key in ("Ann", "Bob")}
    words = [*record["Ann"], *record["Bob"]] * 2 + FILLER.split() * 300
    chance.shuffle(words)
    shown, kept = excerpt(" ".join(words), {"names": record}, {})
    assert len(shown) < 1300
    for key, names in record.items():
        assert kept["names"][key] == [name for name in names if name in shown] != []
