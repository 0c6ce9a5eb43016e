"""Excel's .xlsx files."""

import contextlib
import datetime
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

from tokenrail.batch.tables import Row, fields_of, find_header, require_usable
from tokenrail.errors import unknown_name

_LONGEST_CELL = 32_767
_CUT_MARK = " [cut to fit the cell]"


def read_workbook(path: Path, columns: list[str], sheet: str | None) -> Iterator[Row]:
    """The rows of `sheet`, or else of the one sheet that has the `columns`."""
    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError):
        raise ValueError("it is not an .xlsx workbook, or it has a password") from None
    with contextlib.closing(book):
        sheets = {each.title: each for each in book.worksheets}
        if sheet is not None and sheet not in sheets:
            raise ValueError(unknown_name("sheet", sheet, sheets).rstrip("."))
        names = list(sheets) if sheet is None else [sheet]
        headers = {name: find_header(_cells(sheets[name]), columns) for name in names}
        if len(usable := [name for name in names if not headers[name].lacking]) > 1:
            raise ValueError(f"the sheets {usable} all have that column; choose one with --sheet")
        name = min(names, key=lambda name: headers[name].rank)
        require_usable(header := headers[name])
        blanks = 0
        for number, cells in enumerate(_cells(sheets[name])):
            if number <= header.above:
                continue
            if not any(str(cell).strip() for cell in cells):
                # In a single column it is an empty document, unless nothing follows.
                if sum(map(bool, header.names)) == 1:
                    blanks += 1
                continue
            yield from [Row(fields_of(header, []))] * blanks
            yield Row(fields_of(header, cells))
            blanks = 0


def _cells(sheet: Any) -> Iterator[list[Any]]:
    # Some programs record a wrong size, and the rows past it would be lost.
    sheet.reset_dimensions()
    return (list(map(_plain, row)) for row in sheet.iter_rows(values_only=True))


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return "" if value is None else value


def write_workbook(path: Path, rows: Iterable[list[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    for row in rows:
        sheet.append([_cell(sheet, value) for value in row])
    book.save(path)


def _cell(sheet: Any, value: Any) -> Any:
    # Excel keeps only 15 digits of a number.
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e15):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = ILLEGAL_CHARACTERS_RE.sub("\ufffd", text.encode(errors="backslashreplace").decode())
    if len(text) > _LONGEST_CELL:
        text = text[: _LONGEST_CELL - len(_CUT_MARK)] + _CUT_MARK
    cell = WriteOnlyCell(sheet, text)
    # Or a text that begins with "=" would be a formula.
    cell.data_type = "s"
    return cell
