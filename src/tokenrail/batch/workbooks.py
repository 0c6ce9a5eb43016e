"""Excel's .xlsx files."""

import contextlib
import datetime
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell.cell import WriteOnlyCell

from tokenrail.batch.tables import Columns, Header, Row, fields_of, find_header, require_usable
from tokenrail.errors import unknown_name

_LONGEST_CELL = 32_767
_CUT_MARK = " [cut to fit the cell]"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Excel writes a control character as `_x000D_`, and the `_` of a text like that as `_x005F_`.
_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_")
_LIKE_AN_ESCAPE = re.compile("_(?=x[0-9A-Fa-f]{4}_)")
_AWAITS_CALCULATION = re.compile(rb'fullCalcOnLoad="(1|true)"')
# XML's errors are SyntaxErrors, and a part or a text that is missing is a LookupError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError)


class _Cell(NamedTuple):
    value: Any
    # Why the value is not what the cell should show.
    problem: str | None = None


def read_workbook(
    path: Path,
    columns: list[str],
    sheet: str | None,
    keeps_unsaved_formulas: bool,
    preferred_sheet: str | None,
) -> Iterator[Columns | Row]:
    """The rows of `sheet`, or else of the one sheet that has the `columns`."""
    try:
        with _opened(path, data_only=True) as values, _opened(path, data_only=False) as formulas:
            name, header = _find_table(values, columns, sheet, preferred_sheet)
            yield Columns(list(filter(None, header.names)))
            written = (formulas if keeps_unsaved_formulas else values)[name]
            table = _checked(values[name], written, _awaits_calculation(path))
            yield from _rows(table, header, columns)
    except _DAMAGE:
        raise ValueError(
            "it is damaged, is not an .xlsx workbook, or has a password. Save it again in Excel"
        ) from None


def _opened(path: Path, data_only: bool) -> contextlib.closing[Any]:
    return contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only))


def _awaits_calculation(path: Path) -> bool:
    """Whether a script wrote the workbook, and left its formulas for Excel to work out."""
    # openpyxl reports this flag as set wherever it is missing.
    with zipfile.ZipFile(path) as archive:
        names = (name for name in archive.namelist() if name.endswith("workbook.xml"))
        return any(_AWAITS_CALCULATION.search(archive.read(name)) for name in names)


def _find_table(
    book: Any, columns: list[str], sheet: str | None, preferred: str | None
) -> tuple[str, Header]:
    sheets = {each.title: each for each in book.worksheets}
    if not sheets:
        raise ValueError("it is damaged, or in the Strict format. Save it as an ordinary .xlsx")
    if sheet is not None and sheet not in sheets:
        raise ValueError(unknown_name("sheet", sheet, sheets).rstrip("."))
    headers = {
        name: find_header(([_plain(c.value) for c in row] for row in _cells(sheets[name])), columns)
        for name in (sheets if sheet is None else [sheet])
    }
    usable = [name for name, header in headers.items() if not header.lacking]
    if preferred is not None and preferred in usable:
        name = preferred
    elif len(usable) > 1:
        fix = "choose one with --sheet, or for --examples with --examples-sheet, or keep only one"
        raise ValueError(f"the sheets {usable} all have that column; {fix}")
    else:
        name = min(headers, key=lambda name: headers[name].rank)
    require_usable(headers[name])
    return name, headers[name]


def _rows(table: Iterable[list[_Cell]], header: Header, needed: list[str]) -> Iterator[Row]:
    blanks = 0
    for number, cells in enumerate(table):
        if number <= header.above:
            continue
        if not any(str(cell.value).strip() for cell in cells):
            # In a single column it is an empty document, unless nothing follows.
            if sum(map(bool, header.names)) == 1:
                blanks += 1
            continue
        yield from [Row(fields_of(header, []))] * blanks
        blanks = 0
        pairs = zip(header.names, cells, strict=False)
        problem = next((c.problem for name, c in pairs if name in needed and c.problem), None)
        yield Row(fields_of(header, [cell.value for cell in cells]), problem)


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    # Some programs record a wrong size, and the rows past it would be lost.
    sheet.reset_dimensions()
    return sheet.iter_rows()


def _checked(values: Any, formulas: Any, awaits_calculation: bool) -> Iterator[list[_Cell]]:
    """A sheet's cells, from one view with its saved values and one with its formulas."""

    def checked(saved: Any, written: Any) -> _Cell:
        # XlsxWriter saves 0 for each formula. One that gives "" has a type of its own.
        is_unsaved = saved.value is None or (awaits_calculation and saved.value == 0)
        if written.data_type == "f" and saved.data_type == "n" and is_unsaved:
            return _Cell(
                str(getattr(written.value, "text", written.value)),
                f"Cell {written.coordinate} has a formula with no saved value. Open the workbook "
                "in Excel, and save it.",
            )
        if saved.data_type == "e":
            return _Cell(saved.value or "", f"Cell {saved.coordinate} has the error {saved.value}.")
        return _Cell(_plain(saved.value))

    for rows in zip(_cells(values), _cells(formulas), strict=True):
        yield list(map(checked, *rows))


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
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
    text = _NOT_XML.sub("\ufffd", text.encode(errors="backslashreplace").decode())
    text = _LIKE_AN_ESCAPE.sub("_x005F_", text)
    if len(text) > _LONGEST_CELL:
        text = text[: _LONGEST_CELL - len(_CUT_MARK)] + _CUT_MARK
    cell = WriteOnlyCell(sheet, text)
    # Or a text that begins with "=" would be a formula.
    cell.data_type = "s"
    return cell
