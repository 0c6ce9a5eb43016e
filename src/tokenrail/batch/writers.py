"""Result files that can be cut off at any byte and go on from their last whole row."""

import csv
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenrail.batch.parquet import parquet
from tokenrail.batch.readers import read_rows
from tokenrail.errors import ConfigError

_FORMULA_STARTS = ("=", "+", "-", "@")
_NUMBER = re.compile(r" *[-+](?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)? ?%? *")
_PARQUET_ROWS = 4096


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

    def write(self, records: Iterator[dict[str, Any]]) -> None:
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

    def write(self, records: Iterator[dict[str, Any]]) -> None:
        if not self.journal.exists():
            return
        super().write(records)
        unfinished = self.path.with_name(self.path.name + ".converting")
        self._convert(unfinished)
        unfinished.replace(self.path)
        self.journal.unlink()

    def _records(self) -> Iterator[dict[str, Any]]:
        with self.journal.open("rb") as file:
            yield from map(json.loads, file)

    def _converted_rows(self) -> int:
        raise NotImplementedError

    def _convert(self, target: Path) -> None:
        raise NotImplementedError


class _ExcelWriter(_ConvertingWriter):
    def _converted_rows(self) -> int:
        return sum(1 for _ in read_rows(self.path, self.columns[-1:]))

    def _convert(self, target: Path) -> None:
        from tokenrail.batch.workbooks import write_workbook

        rows = ([record.get(name) for name in self.columns] for record in self._records())
        write_workbook(target, itertools.chain([self.columns], rows))


class _ParquetWriter(_ConvertingWriter):
    def __init__(self, path: Path, columns: list[str], source: Path) -> None:
        super().__init__(path, columns)
        self._parquet, self._source = parquet(), source

    def _converted_rows(self) -> int:
        return self._parquet.ParquetFile(self.path).metadata.num_rows

    def _convert(self, target: Path) -> None:
        schema = self._schema()
        with self._parquet.ParquetWriter(target, schema) as out:
            for table in self._tables(schema):
                out.write_table(table)

    def _source_fields(self) -> dict[str, Any]:
        """A Parquet input's columns, by their names in the output, in which they come first."""
        if self._source.suffix.lower() != ".parquet":
            return {}
        return dict(zip(self.columns, self._parquet.read_schema(self._source), strict=False))

    def _schema(self) -> Any:
        import pyarrow

        kinds: dict[str, set[type]] = {name: set() for name in self.columns}
        for record in self._records():
            for name, value in record.items():
                is_huge = isinstance(value, int) and abs(value) >= 2**63
                kinds[name] |= set() if value is None else {str if is_huge else type(value)}
        plain = [({bool}, pyarrow.bool_()), ({int}, pyarrow.int64()), ({float}, pyarrow.float64())]
        types = {
            name: next((t for k, t in plain if k == kinds[name]), pyarrow.string())
            for name in self.columns
        }
        types |= {name: field.type for name, field in self._source_fields().items()}
        return pyarrow.schema(types | {"valid": pyarrow.bool_(), "value": pyarrow.string()})

    def _tables(self, schema: Any) -> Iterator[Any]:
        import pyarrow

        def convert(value: Any, field: Any) -> Any:
            is_plain = value is None or field.type != pyarrow.string()
            if is_plain:
                return value
            text = value if isinstance(value, str) and field.name != "value" else _as_json(value)
            return text.encode(errors="backslashreplace").decode()

        kept, records = self._source_fields(), self._records()
        originals = (
            self._parquet.ParquetFile(self._source).iter_batches(_PARQUET_ROWS) if kept else None
        )
        while True:
            original = next(originals, None) if originals else None
            chunk = list(itertools.islice(records, len(original) if original else _PARQUET_ROWS))
            if not chunk:
                return
            columns = [
                original[kept[field.name].name]
                if original and field.name in kept
                else pyarrow.array(
                    [convert(record.get(field.name), field) for record in chunk], field.type
                )
                for field in schema
            ]
            yield pyarrow.table(columns, schema=schema)


def writer_for(path: Path, columns: list[str], source: Path) -> Writer:
    """The writer for the path's suffix. `source` is the file that the rows came from."""
    writers: dict[str, Callable[[Path, list[str]], Writer]] = {
        **dict.fromkeys([".jsonl", ".ndjson", ".json"], Writer),
        **dict.fromkeys([".csv", ".tsv"], _CsvWriter),
        ".parquet": functools.partial(_ParquetWriter, source=source),
        ".xlsx": _ExcelWriter,
    }
    if path.suffix.lower() not in writers:
        raise ConfigError(f"{path} has an unknown extension. Use one of: {', '.join(writers)}.")
    return writers[path.suffix.lower()](path, columns)
