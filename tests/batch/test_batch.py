import csv
import datetime
import json
import os
import signal
import subprocess
import time

import psutil
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import COMMAND, ROOT, run_python, write_lines

TABLE = 'id,text\n1,"Hello, ""Zoë""\nagain"\n2,=1+1\n'


@pytest.fixture
def batch(cli, tiny_folder):
    return lambda source, target, *options: cli(
        "batch", source, target, "--model", tiny_folder, "--seed", 1, *options
    )


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def numbered(path, count):
    return write_lines(path, [{"prompt": f"Row {number}"} for number in range(count)])


def test_bad_rows_get_their_errors_and_the_rest_go_on(batch, tmp_path):
    rules = [{"regex": "a{3}"}, {"regex": "("}, ["x"], '{"const": [1]}', None]
    source = write_lines(
        tmp_path / "in.jsonl", [{"prompt": "p", "rule": rule} for rule in rules] + [{"rule": None}]
    )
    source.write_text(source.read_text() + "\n{broken\n")
    assert (
        batch(
            source, tmp_path / "out.jsonl", "--constraint-column", "rule", "--choice", "y"
        ).exit_code
        == 0
    )
    rows = read_lines(tmp_path / "out.jsonl")
    assert [row["value"] for row in rows] == ["aaa", None, "x", [1], "y", None, None]
    assert [row["valid"] for row in rows] == [True, False, True, True, True, False, False]
    assert [row["rule"] for row in rows[:5]] == rules and rows[6]["line"] == "{broken"
    assert (
        "position 0" in rows[1]["error"]
        and "'prompt'" in rows[5]["error"]
        and "Line 8" in rows[6]["error"]
    )


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.encode("utf-8-sig"),
        TABLE.replace("\n", "\r\n").encode(),
        TABLE.encode("utf-16"),
        TABLE.replace("id,text", "ID, Text").encode(),
        TABLE.replace("id,", "id;").replace("1,", "1;").replace("2,", "2;").encode(),
        TABLE.replace("id,", "id\t").replace("1,", "1\t").replace("2,", "2\t").encode("utf-16-le"),
        f"Export of May,\n\n{TABLE},\n\n".encode(),
    ],
    ids=["mark", "crlf", "utf-16", "header case", "semicolons", "tabs", "title and blank rows"],
)
def test_files_as_people_save_them(saved, batch, tmp_path):
    for name, data in (("clean", TABLE.encode()), ("saved", saved)):
        (tmp_path / f"{name}.csv").write_bytes(data)
        batch(
            tmp_path / f"{name}.csv",
            tmp_path / f"{name}.jsonl",
            "--template",
            "{id}: {text}",
            "--regex",
            "[a-z]{9}",
        )
    rows = read_lines(tmp_path / "saved.jsonl")
    assert rows == read_lines(tmp_path / "clean.jsonl")
    assert [row["input_text"] for row in rows] == ['Hello, "Zoë"\nagain', "=1+1"]


def test_csv_cells_cannot_run_and_a_torn_row_is_redone(batch, tmp_path):
    (tmp_path / "in.csv").write_text(TABLE)
    arguments = (
        tmp_path / "in.csv",
        tmp_path / "out.csv",
        "--prompt-column",
        "text",
        "--choice",
        "@SUM(1)",
    )
    batch(*arguments)
    whole = arguments[1].read_bytes()
    with arguments[1].open(newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["input_text"], row["text"], row["valid"]) == ("'=1+1", "'@SUM(1)", "true")
    for length in (3, whole.index(b"again"), len(whole) - 1):
        arguments[1].write_bytes(whole[:length])
        assert batch(*arguments).exit_code == 0 and arguments[1].read_bytes() == whole


def test_no_row_can_stop_a_batch(batch, tmp_path, monkeypatch):
    from tokenrail.runner.fused.runner import FusedRunner

    def forward(runner, queued, run=FusedRunner._forward):
        if any(77 in work.slot.tokens[:1] for work in queued):
            raise MemoryError("too long")
        return run(runner, queued)

    monkeypatch.setattr(FusedRunner, "_forward", forward)
    odd = [5, {"a": 1}, [[]], [{"role": "user", "content": 5}], "\ud800", [10**30], [77], True]
    rows = [{"prompt": prompt} for prompt in odd]
    rows += [{"prompt": "p", "rule": rule} for rule in (5, [None], {"regex": 1}, "[" * 5000)]
    rows += [{"prompt": "p", "rule": {"const": "cut inside a string, as it is long"}}]
    source = write_lines(tmp_path / "in.jsonl", [*rows, {"prompt": "fine"}])
    options = ["--constraint-column", "rule", "--choice", "y", "--on-length", "truncate"]
    assert (
        batch(
            source, tmp_path / "out.jsonl", *options, "--max-tokens", 4, "--no-jump-forward"
        ).exit_code
        == 0
    )
    *bad, good = read_lines(tmp_path / "out.jsonl")
    assert [bool(row["error"]) for row in bad] == [True] * len(rows) and good["value"] == "y"

    # A model that fails on every row is no row's fault, so they are left for the next run.
    source = write_lines(tmp_path / "all.jsonl", [{"prompt": [78]}] + [{"prompt": [77]}] * 40)
    result = batch(source, tmp_path / "all-out.jsonl", "--max-tokens", 2)
    assert result.exit_code == 2 and "MemoryError: too long" in result.stderr
    assert len(read_lines(tmp_path / "all-out.jsonl")) == 1


def test_parquet_keeps_its_columns(batch, tmp_path):
    rows = [{"prompt": "p", "day": datetime.date(2030, 1, 2), "tags": ["a"]}] * 3
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    for _ in range(2):
        assert (
            batch(
                tmp_path / "in.parquet", tmp_path / "out.parquet", "--schema", '{"const": {"a": 1}}'
            ).exit_code
            == 0
        )
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [{key: row[key] for key in rows[0]} for row in found] == rows
    assert [(json.loads(row["value"]), row["valid"]) for row in found] == [({"a": 1}, True)] * 3


def test_it_refuses_what_is_not_its_own(batch, tmp_path):
    source, target = numbered(tmp_path / "in.jsonl", 2), tmp_path / "out.jsonl"

    def refusal(*options, into=target):
        before = into.read_bytes()
        result = batch(source, into, *options)
        assert result.exit_code == 2 and into.read_bytes() == before
        return result.stderr

    batch(source, target, "--choice", "a")
    assert "another constraint" in refusal("--choice", "b")
    assert "another backend" in refusal("--choice", "a", "--backend", "pytorch")
    assert batch(source, target, "--choice", "a", "--max-batch-size", 3).exit_code == 0
    assert "not the output of a batch" in refusal(into=source)
    assert "no column 'text'" in refusal("--prompt-column", "text")
    target.write_text("my notes\n")
    assert "not the output" in refusal("--choice", "a")
    numbered(source, 3)
    assert "another input" in refusal("--choice", "a")


def command_for(tiny_folder, source, target, *options):
    return [
        *COMMAND,
        "batch",
        source,
        target,
        "--model",
        tiny_folder,
        "--seed",
        "1",
        "--regex",
        r"\d{12}",
        *options,
    ]


def wait_for_rows(path, count, process):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.01)


def test_three_kills_lose_and_double_nothing(batch, tiny_folder, tmp_path):
    source, target = numbered(tmp_path / "in.jsonl", 500), tmp_path / "killed.jsonl"
    for count in (30, 150, 300):
        with subprocess.Popen(
            command_for(tiny_folder, source, target), stderr=subprocess.DEVNULL
        ) as process:
            wait_for_rows(target, count, process)
            process.kill()
    assert target.read_bytes().count(b"\n") < 500
    for path in (target, tmp_path / "whole.jsonl"):
        batch(source, path, "--regex", r"\d{12}")
    assert target.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_ray_gives_the_same_rows_even_if_an_actor_dies(batch, tiny_folder, tmp_path):
    source, target = numbered(tmp_path / "in.jsonl", 400), tmp_path / "ray.jsonl"
    command = command_for(tiny_folder, source, target, "--ray", "local", "--actors", "2")
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        wait_for_rows(target, 16, process)
        children = psutil.Process(process.pid).children(recursive=True)
        actors = [child for child in children if "MapWorker" in " ".join(child.cmdline())]
        os.kill(actors[0].pid, signal.SIGKILL)
        assert target.read_bytes().count(b"\n") < 400
    assert (process.returncode, len(actors)) == (0, 2), (tmp_path / "log").read_text()
    batch(source, tmp_path / "alone.jsonl", "--regex", r"\d{12}")
    assert target.read_bytes() == (tmp_path / "alone.jsonl").read_bytes()


def test_the_class_for_map_batches(tiny_folder):
    program = f"""
import ray, tokenrail
from tokenrail.integrations.ray import Generator
ray.init("local", include_dashboard=False)
rows = ray.data.from_items([{{"prompt": "a"}}, {{"prompt": ""}}])
arguments = ({tiny_folder!r}, tokenrail.Choice(["x"]))
pool = ray.data.ActorPoolStrategy(size=1)
done = rows.map_batches(Generator, fn_constructor_args=arguments, compute=pool)
print(sorted((row["prompt"], row["text"], bool(row["valid"])) for row in done.take_all()))
"""
    assert "[('', None, False), ('a', 'x', True)]" in run_python("-c", program, cwd=ROOT)
