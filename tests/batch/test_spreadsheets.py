import csv
import datetime
import json
import sys

import openpyxl
import pytest

from tests.support import SMOL
from tokenrail.batch.readers import read_rows

MODELS = """
import pydantic, tokenrail

class Booking(pydantic.BaseModel):
    guest: tokenrail.Quote | None = pydantic.Field(None, description="Name of the guest")
    city: tokenrail.Quote | None = pydantic.Field(None, description="Name of the city")
    seats: int | None = None
"""
EXAMPLES = """request;guest;city;seats
2 seats for Ana Ruiz in Málaga;Ana Ruiz;Málaga;2
A table in Lima, please;;Lima;
Raj needs 6 seats;Raj;;6
"""
TEXTS = ["Lea Roth would like 4 seats in Kyoto", " ", "Omar needs 3 seats in São Paulo"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "bookings", raising=False)
    (tmp_path / "bookings.py").write_text(MODELS)
    return tmp_path


def save_workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_each_field_and_its_confidence_is_a_column(cli, folder):
    rows = "".join(f"{number};{text};x\r\n" for number, text in enumerate(TEXTS))
    (folder / "in.csv").write_bytes(f"id;request;city\r\n{rows}".encode("cp1252"))
    (folder / "examples.csv").write_bytes(EXAMPLES.encode("cp1252"))
    command = ["batch", "in.csv", "out.csv", "--extract", "request", "--model", SMOL]
    command += ["--schema", "bookings:Booking", "--examples", "examples.csv"]
    assert "--encoding" in cli(*command).output
    assert "1 of the new ones" in cli(*command, "--encoding", "cp1252").output
    first, empty, last = csv.DictReader((folder / "out.csv").read_text().splitlines())
    assert list(first)[:5] == ["id", "request", "input_city", "guest", "guest_confidence"]
    assert [first[name] for name in ("guest", "city", "seats")] == ["Lea Roth", "Kyoto", "4"]
    assert last["city"] == "São Paulo" and 0 < float(last["city_confidence"]) <= 1
    assert (empty["valid"], empty["city"], "is empty" in empty["error"]) == ("false", "", True)
    assert "3 were done before" in cli(*command, "--encoding", "cp1252").output
    other = cli(*command, "--encoding", "cp1252", "--instructions", "Be brief.")
    assert "begun with another instructions" in other.output


def test_a_workbook_is_classified_into_a_workbook(cli, folder):
    requests = [["Play a song by Queen", datetime.datetime(2031, 5, 4)], [None, 1]]
    requests += [["How cold is it in Lima?", 2.5], ["+1 " * 9000, True]]
    sheet = [["Requests of May"], [], ["Request", "when"], *requests]
    save_workbook(folder / "in.xlsx", About=[["Notes"]], May=sheet)
    examples = [
        {"request": "Is it sunny in Oslo?", "label": "weather"},
        {"request": "Put on some jazz", "label": "music"},
    ]
    (folder / "examples.json").write_text(json.dumps(examples, indent=2))
    command = ["batch", "in.xlsx", "out.xlsx", "--classify", "request", "--model", SMOL]
    command += ["--choice", "music", "--choice", "weather", "--examples", "examples.json"]
    assert cli(*command, "--calibrate").exit_code == 0
    header, *rows = openpyxl.load_workbook(folder / "out.xlsx").active.values
    song, empty, rain, long = (dict(zip(header, row, strict=True)) for row in rows)
    assert (song["label"], song["when"], song["valid"]) == ("music", "2031-05-04", True)
    assert (rain["label"], rain["when"]) == ("weather", 2.5) and rain["label_confidence"] > 0.5
    assert "is empty" in empty["error"] and "Shorten" in long["error"]
    assert "4 were done before" in cli(*command, "--calibrate").output


def test_text_stays_text_in_a_workbook(cli, folder, tiny_folder):
    (folder / "in.json").write_text(json.dumps(["=1+1", {"prompt": "a\x07", "id": 10**17}, 3]))
    cli("batch", "in.json", "out.xlsx", "--model", tiny_folder, "--choice", "=A1")
    sheet = openpyxl.load_workbook(folder / "out.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} <= set("snb")
    header, formula, odd, number = sheet.values
    assert (formula[0], formula[header.index("text")]) == ("=1+1", "=A1")
    assert odd[:2] == ("a\ufffd", str(10**17)) and "Item 3 is not" in number[header.index("error")]


@pytest.mark.parametrize("name", ["in.csv", "one.csv", "in.json", "in.xlsx"])
def test_an_empty_document_is_an_error_row(cli, folder, tiny_folder, name):
    (folder / "in.csv").write_text("id,body\n1,a\n2,\n3,b\n")
    (folder / "one.csv").write_text('body\na\n""\nb\n\n')
    (folder / "in.json").write_text('[{"body": "a"}, {"body": " "}, {"body": "b"}]')
    save_workbook(folder / "in.xlsx", One=[["body"], ["a"], [None], ["b"], [None]])
    cli("batch", name, "out.jsonl", "-m", tiny_folder, "--template", "Say {body}", "--choice", "x")
    assert [row["error"] for row in read_lines(folder / "out.jsonl")] == [
        None,
        "The row's 'body' is empty.",
        None,
    ]
    misspelt = cli("batch", name, "new.jsonl", "-m", tiny_folder, "--template", "Say {bdy}")
    assert misspelt.exit_code == 2 and "'bdy'" in misspelt.output and "body" in misspelt.output


def test_a_job_that_began_without_empty_cells_goes_on_without_them(cli, folder, tiny_folder):
    (folder / "in.csv").write_text('prompt\na\n""\nb\nc\n')
    command = ["batch", "in.csv", "out.jsonl", "-m", tiny_folder, "--choice", "x"]
    cli(*command)
    state, lines = folder / "out.jsonl.tokenrail", (folder / "out.jsonl").read_text().splitlines()
    stamp = json.loads(state.read_text())
    del stamp["keeps_empty_cell"]
    state.write_text(json.dumps(stamp))
    (folder / "out.jsonl").write_text(f"{lines[0]}\n{lines[2]}\n")
    cli(*command)
    assert [row["prompt"] for row in read_lines(folder / "out.jsonl")] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--extract a", "needs --schema"),
        ("--classify a", "Give --choice"),
        ("--extract a --schema bookings:Bookin", "cannot be imported"),
        ("--extract a --schema bookings.py:Booking --template {a}", "--template is of no use"),
        ("--extract a --schema bookings:Booking --examples bad.csv", "'town', and the fields are"),
        ("--classify a --choice x --examples bad.csv", "label 'y'"),
        ("--classify a --choice x --temperature 1", "--temperature is of no use"),
        ("--classify a --choice x", "choose one with --sheet"),
        ("--classify a --choice x --sheet June", "sheet 'June'"),
        ("--examples bad.csv", "needs --extract or --classify"),
        ("--classify a --choice x --examples-sheet May", "needs --examples"),
        ("--encoding cp9999", "is unknown"),
    ],
)
def test_a_mistake_is_named_before_any_work(cli, folder, arguments, message):
    save_workbook(folder / "in.xlsx", April=[["a"], ["b"]], May=[["a"], ["c"]])
    (folder / "bad.csv").write_text("a,town,label\nb,c,y\n")
    result = cli("batch", "in.xlsx", "out.csv", "--model", "none", *arguments.split())
    assert result.exit_code == 2 and message in result.output, result.output
    assert not (folder / "out.csv").exists()


def test_the_other_commands_take_a_class(cli, folder, tiny_folder):
    schema = ["--schema", "bookings:Booking"]
    output = cli(
        "generate", "Oslo", "-m", tiny_folder, "--json", "--max-tokens", 30, *schema
    ).stdout
    assert json.loads(output)["value"].keys() == {"guest", "city", "seats"}
    assert cli("check", '{"seats": 2}', *schema).exit_code == 0
    assert "seats" in cli("check", '{"seats": "many"}', *schema).output


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_title_that_is_the_column_s_name_is_no_header(folder, name):
    rows = [["Feedback", ""], ["", ""], ["id", "feedback"], ["x", '"Heat" is good']]
    (folder / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    save_workbook(folder / "a.xlsx", one=rows)
    (row,) = read_rows(folder / name, ["feedback"])
    assert row.fields == {"id": "x", "feedback": '"Heat" is good'}


@pytest.mark.parametrize("command", ["batch in.xlsx out.csv", "eval in.xlsx"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--examples two.xlsx", "label 'of May'"),
        ("--examples two.xlsx --examples-sheet April", "label 'of April'"),
        ("--examples two.xlsx --examples-sheet June", "sheet 'June'"),
        ("--examples one.xlsx", "label 'of Only'"),
        ("--examples in.xlsx", "--examples-sheet"),
        ("--examples in.xlsx --examples-sheet April", "label 'of April'"),
    ],
)
def test_the_sheet_of_the_examples_is_chosen(cli, folder, command, flags, message):
    """Each sheet has a wrong label of its own, so the error says which one was read."""
    sheets = {name: [["a", "label"], ["b", f"of {name}"]] for name in ("April", "May", "Only")}
    save_workbook(folder / "in.xlsx", April=sheets["April"], May=[["a", "label"], ["c", "x"]])
    save_workbook(folder / "two.xlsx", April=sheets["April"], May=sheets["May"])
    save_workbook(folder / "one.xlsx", May=[["Notes"]], Only=sheets["Only"])
    result = cli(*f"{command} -m none --classify a --choice x --sheet May {flags}".split())
    assert result.exit_code == 2 and message in result.output, result.output


def test_tune_reads_the_sheet_that_is_named(cli, folder):
    sheets = {name: [["text", "label"], ["b", f"of {name}"]] for name in ("April", "May")}
    save_workbook(folder / "in.xlsx", **sheets)
    result = cli("tune", "in.xlsx", "out", "-m", "none", "--choice", "x", "--sheet", "May")
    assert "label 'of May'" in result.output
