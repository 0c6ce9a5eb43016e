"""What a batch reads: a table, which may be a folder of parts, or documents."""

import abc
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenrail.batch.folders import Sees, list_folder
from tokenrail.batch.parquet import ParquetTable, rows_of
from tokenrail.batch.readers import Reading, read_columns, read_rows, reporting_errors
from tokenrail.batch.saved import Key
from tokenrail.batch.tables import Row
from tokenrail.documents.limits import MOST_FILE_BYTES
from tokenrail.documents.pictures import document_of, is_image_file
from tokenrail.errors import ConfigError, RequestError
from tokenrail.registry.builtin import DOCUMENT_READERS


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Input(abc.ABC):
    """Rows, each with a key that its seed and its saved results depend on."""

    keys: Sequence[Key]
    # Those that the output copies.
    columns: list[str]
    # What the state file records.
    stamp: dict[str, Any]
    # A sentence on the files that are not read.
    skipped: str | None = None
    parquet: ParquetTable | None = None

    @abc.abstractmethod
    def rows(self, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Key, Row]]:
        """The rows whose keys are wanted, in order."""


class Table(Input):
    """A file of rows, or the `parts` of a folder. It must not change between two runs."""

    def __init__(
        self, path: Path, needed: list[str], reading: Reading, parts: Sequence[Path] = ()
    ) -> None:
        self._path, self._needed, self._reading = path, needed, reading
        if parts:
            self.parquet = ParquetTable(path, list(parts))
        elif path.suffix.lower() == ".parquet":
            self.parquet = ParquetTable(path.parent, [path])
        count = 0
        columns: dict[str, None] = {}
        for row in self._rows():
            count += 1
            columns |= dict.fromkeys(row.fields)
        if missing := [name for name in needed if count and name not in columns]:
            raise ConfigError(
                f"{path} has no column {missing[0]!r}. It has: {', '.join(columns)}. Use one."
            )
        self.keys, self.columns = range(count), list(columns) or self._declared_columns()
        listed = "".join(
            f"{digest_of(part)} {part.relative_to(path).as_posix()}\n" for part in parts
        )
        digest = hashlib.sha256(os.fsencode(listed)).hexdigest() if parts else digest_of(path)
        self.stamp = {"input": digest, **reading._asdict()}

    def rows(self, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Key, Row]]:
        return ((number, row) for number, row in enumerate(self._rows()) if is_wanted(number))

    def _rows(self) -> Iterator[Row]:
        if self.parquet is None:
            yield from read_rows(self._path, self._needed, reading=self._reading)
            return
        with reporting_errors(self._path):
            for batch in self.parquet.batches():
                yield from map(Row, rows_of(batch))

    def _declared_columns(self) -> list[str]:
        if self.parquet:
            return self.parquet.schema.names
        return read_columns(self._path, self._needed, self._reading)


class Documents(Input):
    """A row for each file. Its key is its name and content, so files may come, go and change."""

    def __init__(
        self,
        source: Path,
        paths: list[Path],
        target: Path,
        needed: list[str],
        encoding: str | None,
        sees: Sees,
    ) -> None:
        self.columns = ["file", "warning"]
        others = [name for name in needed if name not in self.columns]
        if len(others) != 1:
            raise ConfigError(
                f"A document is one text, with its name in 'file', and the command needs "
                f"{', '.join(map(repr, needed))}. Call the document 'text'."
            )
        self._column, self._encoding, self._sees = others[0], encoding, sees
        folder = source if source.is_dir() else source.parent
        names = {path.relative_to(folder).as_posix(): path for path in paths}
        self._files = {f"{name} {_version_of(path)}": (name, path) for name, path in names.items()}
        self.keys = list(self._files)
        # By this, another folder's rows never replace these. Both may be moved together.
        self.stamp = {"input": f"documents at {_way_to(source, target)}"}

    def rows(self, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Key, Row]]:
        return ((key, self._row(*self._files[key])) for key in self._files if is_wanted(key))

    def path_of(self, key: Key) -> Path:
        return self._files[str(key)][1]

    def gone(self, earlier: Iterable[Key]) -> list[str]:
        """The names of the files that an earlier run had the keys of, and that are gone now."""
        names = {str(key).rpartition(" ")[0] for key in earlier}
        return sorted(names - {name for name, _ in self._files.values()})

    def _row(self, name: str, path: Path) -> Row:
        try:
            document = document_of(
                path, path.suffix.lower() == ".pdf" and bool(self._sees()), self._encoding
            )
        except RequestError as error:
            return Row({"file": name, "warning": None}, str(error))
        return Row({"file": name, "warning": document.warning, self._column: document})


def _way_to(source: Path, target: Path) -> str:
    """The path of the input from the output's folder."""
    try:
        return Path(os.path.relpath(source.resolve(), target.resolve().parent)).as_posix()
    except ValueError:
        # On Windows, none leads from one drive to another.
        return source.resolve().as_posix()


def _version_of(path: Path) -> str:
    """The hash of a file. What keeps it from having one is said when it is read."""
    try:
        is_readable = path.is_file() and path.stat().st_size <= MOST_FILE_BYTES
        return digest_of(path) if is_readable else "unread"
    except OSError:
        return "unread"


def input_at(
    source: Path,
    target: Path,
    needed: list[str],
    reading: Reading,
    is_own: Callable[[Path], bool],
    sees: Sees,
) -> Input:
    """Open a batch's input. `is_own` tells the files that the batch writes."""
    if not source.exists():
        raise ConfigError(f"Cannot read {source}: there is no such file or folder. Check the path.")
    if not source.is_dir():
        if source.suffix.lower() in DOCUMENT_READERS or is_image_file(source):
            return Documents(source, [source], target, needed, reading.encoding, sees)
        return Table(source, needed, reading)
    documents, parts, skipped = list_folder(source, is_own, sees)
    given: Input
    if documents:
        given = Documents(source, documents, target, needed, reading.encoding, sees)
    elif target.suffix.lower() == ".parquet" and source.resolve() in target.resolve().parents:
        raise ConfigError(f"{target} would be taken for a part of {source}. Put it elsewhere.")
    else:
        given = Table(source, needed, reading, parts)
    given.skipped = skipped
    return given
