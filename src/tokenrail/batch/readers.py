"""Rows of JSON Lines, CSV and Parquet files, as people save them."""

import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tokenrail.batch.csv_records import read_records
from tokenrail.errors import ConfigError
from tokenrail.files import open_text

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20
_LONGEST_CELL = 2**31 - 1


class Row(NamedTuple):
    fields: dict[str, Any]
    # Why the row cannot be read.
    error: str | None = None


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


def read_rows(path: Path, needed: list[str], file_format: str | None = None) -> Iterator[Row]:
    """`needed` are columns by which a CSV file's header and separator are known."""
    reader = {"jsonl": _json_rows, "csv": _csv_rows, "parquet": _parquet_rows}[
        file_format or format_of(path)
    ]
    try:
        yield from reader(path, needed)
    except UnicodeError as error:
        raise ConfigError(
            f"Cannot read {path}: it is not UTF-8 or UTF-16 ({error}). Save it as UTF-8."
        ) from None
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Check the file.") from None


def _json_rows(path: Path, needed: list[str]) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            if number == 1 and line.lstrip().startswith("[") and not _has_object_lines(path):
                raise ValueError("it is a JSON array, and JSON Lines has one object on each line")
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


def _has_object_lines(path: Path) -> bool:
    """Whether a file that begins with a bracket is JSON Lines with one bad row."""
    with open_text(path) as file:
        first, second = file.readline(), file.readline()
    return first.rstrip().endswith("]") and second.startswith("{")


def _names(cells: list[str], needed: list[str]) -> list[str]:
    """A header's names. One that differs from a needed name only in case is taken for it."""
    names = [cell.strip() for cell in cells]
    missing = {name.lower(): name for name in needed if name not in names}
    return [missing.get(name.lower(), name) for name in names]


def _find_header(path: Path, needed: list[str]) -> tuple[str, int]:
    """The separator, and how many rows stand above the header."""
    found = []
    for separator in _SEPARATORS:
        with open_text(path, newline="") as file:
            records = itertools.islice(read_records(file, separator), _MOST_TITLE_ROWS)
            for above, (_, cells, _) in enumerate(records):
                if set(needed) <= set(_names(cells, needed)):
                    found.append((above, -len(cells), _SEPARATORS.index(separator)))
                    break
    if not found:
        with open_text(path) as file:
            first = file.readline().strip()
        raise ValueError(
            f"no header has the column {', '.join(map(repr, needed))}; its first line is "
            f"{first!r:.200}"
        )
    above, _, index = min(found)
    return _SEPARATORS[index], above


def _csv_rows(path: Path, needed: list[str]) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    separator, above = _find_header(path, needed)
    with open_text(path, newline="") as file:
        records = read_records(file, separator)
        header = _names(next(itertools.islice(records, above, None)).cells, needed)
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"its header has the column {repeated[0]!r} twice")
        for number, cells, has_open_quote in records:
            if not has_open_quote and not any(cell.strip() for cell in cells):
                continue
            pairs = enumerate(itertools.zip_longest(header, cells, fillvalue=""), 1)
            fields = {
                name or f"column_{at}": cell.replace("\r\n", "\n")
                for at, (name, cell) in pairs
                if name or cell
            }
            problem = None
            if has_open_quote:
                problem = (
                    f"Line {number} opens a quote that is not closed. Close it, and write each "
                    'quote inside a quoted cell as "".'
                )
            elif any(cells[len(header) :]):
                problem = (
                    f"Line {number} has more cells than the header. Quote cells that hold "
                    f"{separator!r}."
                )
            yield Row(fields, problem)


def _parquet_rows(path: Path, needed: list[str]) -> Iterator[Row]:
    for batch in parquet().ParquetFile(path).iter_batches(1024):
        yield from map(Row, batch.to_pylist())
