"""Result files that can be cut off at any byte and go on from their last whole row."""

import csv
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenrail.batch.parquet import ParquetTable, parquet
from tokenrail.batch.readers import read_rows
from tokenrail.errors import ConfigError

_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r" *[-+](?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)? ?%? *")
_PARQUET_ROWS = 4096
# Below the header.
_MOST_EXCEL_ROWS = 1_048_575


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _cell(value: Any) -> str:
    """A value as a CSV cell, which a spreadsheet will not run as a formula."""
    if value is None:
        return ""
    if isinstance(value, dict | list | bool):
        return _as_json(value)
    if not isinstance(value, str):
        return str(value)
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return "'" + value if is_formula and not _NUMBER.fullmatch(value) else value


def unguarded(cell: Any) -> Any:
    """A CSV cell without the apostrophe that kept a spreadsheet from running it."""
    return cell[1:] if isinstance(cell, str) and cell and _cell(cell[1:]) == cell else cell


class Writer:
    """Writes results as JSON Lines, and is the base of the other writers."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        self.path, self.columns = path, columns
        # The file that grows row by row.
        self.journal = path

    def _encode(self, record: dict[str, Any]) -> str:
        return _as_json(record) + "\n"

    def _whole_rows(self) -> Iterator[int]:
        """The length in bytes of each row that was written whole."""
        with self.journal.open("rb") as file:
            yield from (len(line) for line in file if line.endswith(b"\n"))

    def resume(self) -> int:
        """Drop a torn last row, and return how many rows are done."""
        self.journal.touch()
        count = size = 0
        for length in self._whole_rows():
            count, size = count + 1, size + length
        os.truncate(self.journal, size)
        return count

    def restart(self) -> None:
        """Drop all rows."""
        self.journal.write_bytes(b"")
        self.resume()

    def require_room(self, rows: int) -> None:
        """Refuse more rows than the format can hold."""

    def write(self, records: Iterator[dict[str, Any]], counts: list[int] | None = None) -> None:
        """Add rows. Once they are all given, `counts` has how many each row of the input has."""
        with self.journal.open("ab") as file:
            for record in records:
                file.write(self._encode(record).encode(errors="backslashreplace"))
                file.flush()
            os.fsync(file.fileno())


class _CsvWriter(Writer):
    def _encode(self, record: dict[str, Any]) -> str:
        line = io.StringIO()
        separator = "\t" if self.path.suffix.lower() == ".tsv" else ","
        csv.writer(line, delimiter=separator).writerow(
            [_cell(record.get(name)) for name in self.columns]
        )
        return line.getvalue()

    def _whole_rows(self) -> Iterator[int]:
        length = quotes = 0
        with self.journal.open("rb") as file:
            for line in file:
                length, quotes = length + len(line), quotes + line.count(b'"')
                if quotes % 2 == 0 and line.endswith(b"\n"):
                    yield length
                    length = 0

    def resume(self) -> int:
        count = super().resume()
        if not count:
            self.write(iter([{name: name for name in self.columns}]))
        return max(count - 1, 0)


class _ConvertingWriter(Writer):
    """Writes a format that cannot be appended to. The rows gather as JSON Lines first."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        super().__init__(path, columns)
        self.journal = path.with_name(path.name + ".partial")

    def resume(self) -> int:
        is_converted = self.path.exists() and not self.journal.exists()
        return self._converted_rows() if is_converted else super().resume()

    def write(self, records: Iterator[dict[str, Any]], counts: list[int] | None = None) -> None:
        if not self.journal.exists():
            return
        super().write(records)
        unfinished = self.path.with_name(self.path.name + ".converting")
        self._convert(unfinished, counts)
        unfinished.replace(self.path)
        self.journal.unlink()

    def _records(self) -> Iterator[dict[str, Any]]:
        with self.journal.open("rb") as file:
            yield from map(json.loads, file)

    def _converted_rows(self) -> int:
        raise NotImplementedError

    def _convert(self, target: Path, counts: list[int] | None) -> None:
        raise NotImplementedError


class _ExcelWriter(_ConvertingWriter):
    def _converted_rows(self) -> int:
        return sum(1 for _ in read_rows(self.path, self.columns[-1:]))

    def require_room(self, rows: int) -> None:
        if rows > _MOST_EXCEL_ROWS:
            raise ConfigError(
                f"{self.path} would have {rows:,} rows, and Excel opens {_MOST_EXCEL_ROWS:,}. "
                "Write CSV or Parquet."
            )

    def _convert(self, target: Path, counts: list[int] | None) -> None:
        from tokenrail.batch.workbooks import write_workbook

        self.require_room(sum(counts or ()))
        rows = ([record.get(name) for name in self.columns] for record in self._records())
        write_workbook(target, itertools.chain([self.columns], rows))


class _ParquetWriter(_ConvertingWriter):
    def __init__(
        self, path: Path, columns: list[str], types: dict[str, type], source: ParquetTable | None
    ) -> None:
        super().__init__(path, columns)
        self._parquet, self._types, self._source = parquet(), types, source

    def _converted_rows(self) -> int:
        return self._parquet.ParquetFile(self.path).metadata.num_rows

    def _convert(self, target: Path, counts: list[int] | None) -> None:
        import pyarrow

        schema, records = self._schema(), self._records()
        with self._parquet.ParquetWriter(target, schema) as out:
            for size, copied in self._copied_columns(counts):
                if not (chunk := list(itertools.islice(records, size))):
                    return
                added = [_column_of(chunk, field) for field in list(schema)[len(copied) :]]
                out.write_table(pyarrow.table(copied + added, schema=schema))

    def _copied_columns(self, counts: list[int] | None) -> Iterator[tuple[int, list[Any]]]:
        """For each group of rows, their number and the columns of a Parquet input, as they are."""
        if self._source is None:
            yield from itertools.repeat((_PARQUET_ROWS, []))
            return
        upcoming = iter(counts or ())
        for table in filter(len, self._source.batches()):
            if counts:
                times = enumerate(itertools.islice(upcoming, len(table)))
                table = table.take([index for index, count in times for _ in range(count)])
            yield len(table), table.columns

    def _schema(self) -> Any:
        """Each column's type. A result's is the same in every output that its values allow."""
        import pyarrow

        kinds = {
            name: {self._types[name]} if name in self._types else set() for name in self.columns
        }
        for record in self._records():
            for name, value in record.items():
                if value is not None:
                    kinds[name].add(_kind_of(value, self._types.get(name)))
        plain = [({bool}, pyarrow.bool_()), ({int}, pyarrow.int64()), ({float}, pyarrow.float64())]
        types = {
            name: next((t for k, t in plain if k == kinds[name]), pyarrow.string())
            for name in self.columns
        }
        # The input's columns come first.
        copied = self._source.schema.types if self._source else []
        return pyarrow.schema(types | dict(zip(self.columns, copied, strict=False)))


def _kind_of(value: Any, expected: type | None) -> type:
    if type(value) is not int:
        return type(value)
    if expected is float:
        return float if abs(value) <= 2**53 else str
    return int if abs(value) < 2**63 else str


def _column_of(records: Iterable[dict[str, Any]], field: Any) -> Any:
    import pyarrow

    def as_text(value: Any) -> str | None:
        if value is None:
            return None
        text = value if isinstance(value, str) and field.name != "value" else _as_json(value)
        return text.encode(errors="backslashreplace").decode()

    cells = [record.get(field.name) for record in records]
    is_text = field.type == pyarrow.string()
    return pyarrow.array(list(map(as_text, cells)) if is_text else cells, field.type)


def writer_for(
    path: Path, columns: list[str], types: dict[str, type], source: ParquetTable | None = None
) -> Writer:
    """The writer for the path's suffix. `types` are the results', and `source` is the input."""
    writers: dict[str, Callable[[Path, list[str]], Writer]] = {
        **dict.fromkeys([".jsonl", ".ndjson", ".json"], Writer),
        **dict.fromkeys([".csv", ".tsv"], _CsvWriter),
        ".parquet": functools.partial(_ParquetWriter, types=types, source=source),
        ".xlsx": _ExcelWriter,
    }
    if path.suffix.lower() not in writers:
        raise ConfigError(f"{path} has an unknown extension. Use one of: {', '.join(writers)}.")
    return writers[path.suffix.lower()](path, columns)
