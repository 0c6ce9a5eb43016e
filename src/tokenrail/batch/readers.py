"""Rows of JSON, CSV, Excel and Parquet files, as people save them."""

import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tokenrail.batch.csv_records import read_records
from tokenrail.batch.tables import Header, Row, fields_of, find_header, require_usable
from tokenrail.errors import ConfigError
from tokenrail.files import open_text

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
_SEPARATORS = ",;\t|"
_LONGEST_CELL = 2**31 - 1


class Reading(NamedTuple):
    encoding: str | None = None
    sheet: str | None = None
    # Whether `""` in a CSV file of one column is a row. A job that began without such rows must
    # go on without them.
    keeps_empty_cell: bool = True


_AS_FOUND = Reading()


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"{path} has an unknown extension. Use one of: {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


def parquet() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(
            "Parquet files need pyarrow. Install it with: pip install pyarrow"
        ) from None
    return pyarrow.parquet


def read_rows(
    path: Path, needed: list[str], file_format: str | None = None, reading: Reading = _AS_FOUND
) -> Iterator[Row]:
    """`needed` are columns by which a table's header and separator are known."""
    readers = {"jsonl": _json_rows, "csv": _csv_rows, "parquet": _parquet_rows, "xlsx": _excel_rows}
    try:
        yield from readers[file_format or format_of(path)](path, needed, reading)
    except UnicodeError as error:
        raise ConfigError(
            f"Cannot read {path}: it is not {reading.encoding or 'UTF-8 or UTF-16'} ({error}). "
            "Save it as UTF-8, or give its --encoding, such as cp1252 for Excel on Windows."
        ) from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Check the file.") from None


def _json_rows(path: Path, needed: list[str], reading: Reading) -> Iterator[Row]:
    with open_text(path, encoding=reading.encoding) as file:
        if _is_array(file):
            yield from _array_rows(json.load(file), needed)
            return
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
                if not isinstance(fields, dict):
                    raise ValueError("it is not an object")
            except (ValueError, RecursionError) as error:
                yield Row(
                    {"line": line.rstrip("\n")}, f"Line {number} is not a JSON object: {error}."
                )
            else:
                yield Row(fields)


def _is_array(file: TextIO) -> bool:
    """A file that begins with a bracket may also be JSON Lines with one bad row."""
    first, second, *_ = *itertools.islice(filter(str.strip, iter(file.readline, "")), 2), "", ""
    file.seek(0)
    return first.lstrip().startswith("[") and not (
        first.rstrip().endswith("]") and second[:1] == "{"
    )


def _array_rows(items: list[Any], needed: list[str]) -> Iterator[Row]:
    for number, item in enumerate(items, 1):
        if isinstance(item, str) and len(needed) == 1:
            item = {needed[0]: item}
        is_object = isinstance(item, dict)
        yield (
            Row(item) if is_object else Row({"item": item}, f"Item {number} is not a JSON object.")
        )


def _find_header(path: Path, needed: list[str], encoding: str | None) -> tuple[Header, str]:
    """With its separator."""
    found = []
    for separator in _SEPARATORS:
        with open_text(path, "", encoding) as file:
            table = (record.cells for record in read_records(file, separator))
            found.append((find_header(table, needed), separator))
    return min(found, key=lambda pair: pair[0].rank)


def _csv_rows(path: Path, needed: list[str], reading: Reading) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    header, separator = _find_header(path, needed, reading.encoding)
    require_usable(header)
    with open_text(path, "", reading.encoding) as file:
        records = itertools.islice(read_records(file, separator), header.above + 1, None)
        for number, cells, has_open_quote in records:
            is_one_cell = reading.keeps_empty_cell and len(cells) == len(header.names) == 1
            if not (has_open_quote or is_one_cell or any(cell.strip() for cell in cells)):
                continue
            problem = None
            if has_open_quote:
                problem = (
                    f"Line {number} opens a quote that is not closed. Close it, and write each "
                    'quote inside a quoted cell as "".'
                )
            elif any(cells[len(header.names) :]):
                problem = (
                    f"Line {number} has more cells than the header. Quote cells that hold "
                    f"{separator!r}."
                )
            yield Row(fields_of(header, [cell.replace("\r\n", "\n") for cell in cells]), problem)


def _excel_rows(path: Path, needed: list[str], reading: Reading) -> Iterator[Row]:
    from tokenrail.batch.workbooks import read_workbook

    return read_workbook(path, needed, reading.sheet)


def _parquet_rows(path: Path, needed: list[str], reading: Reading) -> Iterator[Row]:
    for batch in parquet().ParquetFile(path).iter_batches(1024):
        yield from map(Row, batch.to_pylist())
