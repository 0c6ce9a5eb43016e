"""A Parquet file, or a folder of parts as Spark and Ray write it. They need pyarrow."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenrail.batch.tables import Columns
from tokenrail.errors import ConfigError

_ROWS_AT_ONCE = 1024
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# An id such as "007" is no integer, as it would lose its zeros.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def parquet() -> Any:
    """The module `pyarrow.parquet`."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(
            "Parquet files need pyarrow. Install it with: pip install 'tokenrail[parquet]'"
        ) from None
    return pyarrow.parquet


def is_parquet(path: Path) -> bool:
    """Whether a file is a part of a table. Hive and Athena give their parts no extension."""
    with contextlib.suppress(OSError):
        if not path.suffix and path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"PAR1"
    return path.suffix.lower() in (".parquet", ".parq", ".pq")


def read_parquet(path: Path) -> Iterator[Columns | dict[str, Any]]:
    table = ParquetTable(path.parent, [path])
    yield Columns(table.schema.names)
    for batch in table.batches():
        yield from rows_of(batch)


class ParquetTable:
    """Some parts as one table. A folder's name such as `year=2030` is a column of those in it."""

    def __init__(self, folder: Path, parts: list[Path]) -> None:
        parquet()
        import pyarrow

        self._partitions = {part: _partition_of(part.relative_to(folder)) for part in parts}
        # One part may lack a column, or have only nulls or a narrower type in it.
        schemas = []
        for part in parts:
            with _opened(part) as file:
                schemas.append(pyarrow.schema(map(_as_stored, file.schema_arrow)))
        try:
            self.schema = pyarrow.unify_schemas(_alike(schemas), promote_options="permissive")
        except pyarrow.ArrowException as error:
            raise ConfigError(
                f"Cannot read {folder} as one table: {error}. Give each column one name and type."
            ) from None
        partitions = self._partitions.values()
        for name in dict.fromkeys(name for partition in partitions for name in partition):
            if name not in self.schema.names:
                values = {partition.get(name) for partition in partitions}
                is_integer = all(_INTEGER.fullmatch(each) for each in values if each is not None)
                self.schema = self.schema.append(
                    pyarrow.field(name, pyarrow.int64() if is_integer else pyarrow.string())
                )

    def batches(self) -> Iterator[Any]:
        """The rows in order, as Arrow tables that all have `schema`."""
        import pyarrow

        for part, partition in self._partitions.items():
            with _opened(part) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE):
                    columns = [_column(batch, field, partition) for field in self.schema]
                    yield pyarrow.table(columns, names=self.schema.names)


def _as_stored(field: Any) -> Any:
    """A column without Ray's own type, which would run a pickle in it if Ray is imported."""
    is_of_ray = getattr(field.type, "extension_name", "").startswith("ray.")
    return field.with_type(field.type.storage_type) if is_of_ray else field


def _alike(schemas: list[Any]) -> list[Any]:
    """A column that only some parts keep as a dictionary, as for a categorical, is plain in all."""
    import pyarrow

    is_dictionary = pyarrow.types.is_dictionary
    plain = {field.name for schema in schemas for field in schema if not is_dictionary(field.type)}

    def alike(field: Any) -> Any:
        is_decoded = field.name in plain and is_dictionary(field.type)
        return field.with_type(field.type.value_type) if is_decoded else field

    return [pyarrow.schema(map(alike, schema), schema.metadata) for schema in schemas]


def rows_of(table: Any) -> list[dict[str, Any]]:
    """The rows as Python's values. A time that Python cannot hold stays text."""
    try:
        return table.to_pylist()
    except OverflowError:
        columns = {name: list(map(_as_python, table[name])) for name in table.schema.names}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _as_python(cell: Any) -> Any:
    try:
        return cell.as_py()
    except OverflowError:
        return cell.cast("string").as_py()


def _column(batch: Any, field: Any, partition: dict[str, str | None]) -> Any:
    import pyarrow

    if field.name in batch.schema.names:
        return batch[field.name].cast(field.type)
    if (value := partition.get(field.name)) is None:
        return pyarrow.nulls(len(batch), field.type)
    return pyarrow.repeat(value, len(batch)).cast(field.type)


def _partition_of(part: Path) -> dict[str, str | None]:
    pairs = (
        map(urllib.parse.unquote, name.split("=", 1)) for name in part.parts[:-1] if "=" in name
    )
    return {name: None if value == _NULL_PARTITION else value for name, value in pairs}


@contextlib.contextmanager
def _opened(part: Path) -> Iterator[Any]:
    import pyarrow

    try:
        # In nanoseconds, Spark's times before 1677 or after 2262 would wrap around in silence.
        with parquet().ParquetFile(part, coerce_int96_timestamp_unit="us") as file:
            yield file
    except (OSError, pyarrow.ArrowException) as error:
        reason = str(error).strip().rstrip(".")
        raise ConfigError(f"Cannot read {part}: {reason}. Check the file.") from None
