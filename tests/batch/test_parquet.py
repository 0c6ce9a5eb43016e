"""Parquet as Spark, Ray and pyarrow write it."""

import datetime
import json

import polars
import pyarrow
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT
from tokenrail.batch.inputs import Table
from tokenrail.batch.readers import Reading


@pytest.fixture
def batch(cli, tiny_folder, tmp_path, monkeypatch, loaded_once):
    monkeypatch.chdir(tmp_path)
    return lambda source, target="out.parquet", *options: cli(
        "batch", source, target, "-m", tiny_folder, *(options or ["--choice", "x"])
    )


def save(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pyarrow.table(columns), path)


def read(*columns, path="out.parquet"):
    return polars.read_parquet(path, columns=list(columns)).rows()


def test_what_spark_wrote(batch):
    """`spark.parquet` is from PySpark 4.3, by `write.partitionBy("city", "year").parquet`."""
    result = batch(ROOT / "tests" / "data" / "spark.parquet")
    assert "_SUCCESS" in result.stderr
    assert sorted(read("id", "city", "year", "until", "tags", "text")) == [
        (1, "São Paulo", 2030, datetime.datetime(9999, 12, 31), ["a"], "x"),
        (2, "a/b=c", 2031, datetime.datetime(2030, 1, 2), [], "x"),
        (3, None, 2030, None, None, "x"),
    ]


def test_parts_whose_columns_differ_are_one_table(batch, tmp_path):
    folder = tmp_path / "in"
    save(folder / "zip=007" / "0.parquet", prompt=["a"], note=[None], price=[1])
    save(folder / "zip=007" / "1.parquet", prompt=pyarrow.array([], pyarrow.string()))
    save(folder / "zip=8" / "000000_0", price=[2.5], note=["n"], prompt=["b"], more=[True])
    save(folder / "_temporary" / "0.parquet", prompt=["unfinished"])
    (folder / "README.md").write_text("About")
    assert "README.md, _temporary/0.parquet" in batch("in").stderr
    assert read("prompt", "note", "price", "more", "zip") == [
        ("a", None, 1.0, None, "007"),
        ("b", "n", 2.5, True, "8"),
    ]


def test_a_folder_resumes_unless_it_has_changed(batch, tmp_path):
    for day in (1, 2):
        # Ray has also kept a partition's column in its parts.
        save(tmp_path / "in" / f"day={day}" / "0.parquet", prompt=["a"], day=[day])
    batch("in", target := tmp_path / "out.jsonl")
    target.write_bytes((whole := target.read_bytes())[:-5])
    assert "1 were done before" in batch("in", target).stderr and target.read_bytes() == whole
    assert [json.loads(line)["day"] for line in whole.splitlines()] == [1, 2]
    (tmp_path / "in" / "day=2").rename(tmp_path / "in" / "day=3")
    assert "another input" in batch("in", target).stderr


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "1.parquet").write_bytes(b"PAR1"), "1.parquet"),
        (lambda folder: save(folder / "1.parquet", prompt=[1]), "as one table"),
        (lambda folder: (folder / "_delta_log").mkdir(), "Delta Lake"),
        (lambda folder: None, "Put it elsewhere"),
    ],
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(spoil, message, batch, tmp_path):
    save(tmp_path / "in" / "0.parquet", prompt=["a"])
    spoil(tmp_path / "in")
    result = batch("in", "in/out.parquet" if "elsewhere" in message else "out.parquet")
    assert result.exit_code == 2 and message in result.stderr


def test_the_outputs_of_empty_failed_and_good_parts_have_one_schema(batch, tmp_path):
    kinds = {"count": "integer", "price": "number", "paid": "boolean"}
    fields = {name: {"type": kind} for name, kind in kinds.items()}
    schema = json.dumps({"type": "object", "properties": fields})
    for name, texts in {"empty": [], "failed": [""], "good": ["2"]}.items():
        save(tmp_path / f"{name}.parquet", text=pyarrow.array(texts, pyarrow.string()))
        options = ["--extract", "--schema", schema, "--max-tokens", 12]
        batch(f"{name}.parquet", f"out-{name}.parquet", *options)
    first, *others = map(pq.read_schema, tmp_path.glob("out-*.parquet"))
    assert others == [first, first] and first.names[0] == "input_text"
    assert [str(first.field(name).type) for name in kinds] == ["int64", "double", "bool"]


def test_a_table_with_only_a_header_keeps_it(batch, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n")
    batch("in.csv", "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("id,prompt,text,")


def test_bytes_and_nan_never_become_a_prompt_s_words(batch, tmp_path):
    save(tmp_path / "in.parquet", body=["é".encode(), b"\xff", b"a"], n=[1.0, 1.0, float("nan")])
    batch("in.parquet", "out.parquet", "--template", "{body} {n}", "--choice", "x")
    assert read("error") == [
        (None,),
        ("The row has binary data in place of a text.",),
        ("The row has no 'n'.",),
    ]


def test_a_categorical_part_and_a_time_past_9999_are_read(tmp_path):
    times = pyarrow.array([0, 2**58], pyarrow.timestamp("us"))
    parts = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for part, texts in zip(
        parts, [pyarrow.array("ab").dictionary_encode(), ["c", "d"]], strict=True
    ):
        pq.write_table(pyarrow.table({"text": texts, "at": times}), part)
    rows = [
        row.fields for _, row in Table(tmp_path, ["text"], Reading(), parts).rows(lambda _: True)
    ]
    assert [row["text"] for row in rows] == list("abcd")
    assert rows[0]["at"] == datetime.datetime(1970, 1, 1) and rows[1]["at"].startswith("11103-")
