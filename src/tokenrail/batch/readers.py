"""Read a file's rows, with the reader that is registered for its suffix."""

import contextlib
import csv
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenrail.batch.tables import Columns, Row
from tokenrail.errors import ConfigError, TokenrailError, describe
from tokenrail.registry.hooks import call_with_accepted
from tokenrail.registry.plugins import installed
from tokenrail.types.document import Document


class Reading(NamedTuple):
    """How to read a file. A reader gets each of these that it has a parameter for."""

    encoding: str | None = None
    sheet: str | None = None
    # Whether `""` in a CSV file of one column is a row. A job that began without such rows must
    # go on without them.
    keeps_empty_cell: bool = True
    # The same for a workbook's row that has only formulas, with no saved values.
    keeps_unsaved_formulas: bool = True
    # The same for the rows between an open quote and a later one that happens to close it.
    keeps_rows_in_quotes: bool = True
    # With no `sheet`, the one to take if it is among several that have the columns.
    preferred_sheet: str | None = None


AS_FOUND = Reading()


def read_rows(
    path: Path, needed: list[str], file_format: str | None = None, reading: Reading = AS_FOUND
) -> Iterator[Row]:
    """The file's rows. One that cannot be read has an error, and harms no other.

    `needed` are the columns by which a table's header and separator are known. `file_format` is a
    suffix to use in place of the file's own.
    """
    with reporting_errors(path, reading.encoding):
        items = _items(path, needed, file_format, reading)
        yield from _as_rows((item for item in items if not isinstance(item, Columns)), needed)


def read_columns(path: Path, needed: list[str], reading: Reading) -> list[str]:
    """The columns of a file that has no rows, if its format names them."""
    with reporting_errors(path, reading.encoding):
        items = _items(path, needed, None, reading)
        return next((item.names for item in items if isinstance(item, Columns)), [])


@contextlib.contextmanager
def reporting_errors(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Turn whatever reading a file raises into an error that names it."""
    try:
        yield
    except TokenrailError:
        raise
    except UnicodeError as error:
        raise ConfigError(
            f"Cannot read {path}: it is not {encoding or 'UTF-8 or UTF-16'} ({error}). "
            "Save it as UTF-8, or give its --encoding, such as cp1252 for Excel on Windows."
        ) from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Check the file.") from None
    except Exception as error:
        raise ConfigError(
            f"Cannot read {path}: its reader raised {describe(error)}. Check the file."
        ) from error


def _reader_for(path: Path, file_format: str | None) -> Any:
    plugins = installed()
    suffix = file_format or plugins.readers.suffix_of(path.name)
    if suffix is None:
        known = ", ".join(plugins.readers.claims)
        message = f"{path} has an unknown extension. Use one of: {known}."
        raise ConfigError(" ".join([message, *plugins.failures]))
    return plugins.readers.resolve(suffix)


def _items(
    path: Path, needed: list[str], file_format: str | None, reading: Reading
) -> Iterable[Any]:
    reader = _reader_for(path, file_format)
    content = call_with_accepted(reader, path, columns=needed, **reading._asdict())
    content = content.text if isinstance(content, Document) else content
    items = [content] if isinstance(content, str | Mapping) else content
    if not isinstance(items, Iterable) or isinstance(items, bytes):
        raise ValueError(f"its reader returned {type(content).__name__}, and not rows or a text")
    return items


def _as_rows(items: Iterable[Any], needed: list[str]) -> Iterator[Row]:
    """What a reader gave, as rows. A text is a row of one column."""
    for number, item in enumerate(items, 1):
        if isinstance(item, Row):
            yield item
        elif isinstance(item, Mapping):
            yield Row({str(name): cell for name, cell in item.items()})
        elif isinstance(item, str):
            yield Row({needed[0] if len(needed) == 1 else "text": item})
        elif isinstance(item, Exception):
            yield Row({}, f"Row {number} cannot be read: {str(item).rstrip('.')}.")
        else:
            yield Row({"item": repr(item)}, f"Row {number} is not a mapping.")
