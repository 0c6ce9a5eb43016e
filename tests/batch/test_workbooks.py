import zipfile

import openpyxl
import pytest
import xlsxwriter

from tokenrail import ConfigError
from tokenrail.batch.readers import Reading, read_rows
from tokenrail.batch.workbooks import write_workbook
from tokenrail.batch.writers import writer_for

ROWS = [["id", "review"], [1, "fine"], ["=A2+1", '=B2&"!"'], ["=A3+1", "good"]]


def by_openpyxl(path, rows=ROWS):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


def by_xlsxwriter(path, rows=ROWS):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return path


def edited(path, change):
    with zipfile.ZipFile(path) as old:
        parts = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in parts.items():
            if data is not None:
                new.writestr(name, data)
    return path


@pytest.mark.parametrize("save", [by_openpyxl, by_xlsxwriter])
def test_a_formula_that_was_never_worked_out_is_an_error_where_it_is_needed(save, tmp_path):
    fine, unsaved, good = read_rows(save(tmp_path / "a.xlsx"), ["review"])
    assert fine == ({"id": 1, "review": "fine"}, None)
    assert "B3 has a formula with no saved value" in unsaved.error
    assert good == ({"id": "=A3+1", "review": "good"}, None)


def test_a_job_that_began_without_such_rows_goes_on_without_them(tmp_path):
    reading = Reading(keeps_unsaved_formulas=False)
    rows = read_rows(by_openpyxl(tmp_path / "a.xlsx"), ["review"], reading=reading)
    assert [row.fields["review"] for row in rows] == ["fine", "good"]


def test_formulas_as_excel_saves_them(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["review", "id"])
        for number, value in enumerate(["text", 0, "EMPTY", "#N/A"], 1):
            sheet.write_formula(number, 0, "=Z9", None, value)
    edited(path, lambda _, xml: xml.replace(b' fullCalcOnLoad="1"', b"").replace(b"EMPTY", b""))
    assert [(row.fields["review"], row.error) for row in read_rows(path, ["review"])] == [
        ("text", None),
        (0, None),
        ("#N/A", "Cell A5 has the error #N/A."),
    ]


def test_excel_s_escapes_are_read(tmp_path):
    path = by_xlsxwriter(tmp_path / "a.xlsx", [["review"], ["a\r\nb\x0bc"]])
    assert [row.fields["review"] for row in read_rows(path, ["review"])] == ["a\nb\x0bc"]


def test_any_character_can_be_written(tmp_path):
    texts = ["a\ufffeb\uffff\x00\ud800", "First_x0020_Name_x000D_"]
    write_workbook(tmp_path / "a.xlsx", [["text"], *([text] for text in texts)])
    found = [row.fields["text"] for row in read_rows(tmp_path / "a.xlsx", ["text"])]
    assert found == ["a\ufffdb\ufffd\ufffd\\ud800", texts[1]]


@pytest.mark.parametrize("part", ["sheet1.xml", "sharedStrings.xml", "workbook.xml", "Types].xml"])
@pytest.mark.parametrize("spoil", [lambda xml: xml[:-20], lambda xml: None], ids=["cut", "lost"])
def test_a_damaged_workbook_is_refused(part, spoil, tmp_path):
    path = by_xlsxwriter(tmp_path / "a.xlsx")
    edited(path, lambda name, xml: spoil(xml) if name.endswith(part) else xml)
    with pytest.raises(ConfigError, match=r"a.xlsx: it .*damaged"):
        list(read_rows(path, ["review"]))


def test_more_rows_than_excel_opens_are_refused(tmp_path):
    writer = writer_for(tmp_path / "a.xlsx", [], {})
    writer.require_room(2**20 - 1)
    with pytest.raises(ConfigError, match="Write CSV or Parquet"):
        writer.require_room(2**20)
