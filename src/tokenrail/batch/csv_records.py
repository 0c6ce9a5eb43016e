"""The rows of a CSV or TSV file. A stray quote costs one row, and not those after it."""

import collections
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenrail.batch.tables import Columns, Header, Row, fields_of, find_header, require_usable
from tokenrail.files import open_text

_SEPARATORS = ",;\t|"
_IN_PROSE = ",;"
_LONGEST_CELL = 2**31 - 1


class Record(NamedTuple):
    """The cells of one CSV record, which may span several lines."""

    line_number: int
    cells: list[str]
    # A cell opens a quote that is never properly closed. The record is then its first line alone.
    has_open_quote: bool = False


def read_csv(
    path: Path,
    columns: list[str],
    encoding: str | None,
    keeps_empty_cell: bool,
    keeps_rows_in_quotes: bool,
) -> Iterator[Columns | Row]:
    csv.field_size_limit(_LONGEST_CELL)
    header, separator = _find_header(path, columns, encoding)
    require_usable(header)
    yield Columns(list(filter(None, header.names)))
    width = len(header.names) if keeps_rows_in_quotes else 0
    with open_text(path, "", encoding) as file:
        records = read_records(file, separator, width)
        for number, cells, has_open_quote in itertools.islice(records, header.above + 1, None):
            is_one_cell = keeps_empty_cell and len(cells) == len(header.names) == 1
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


def _find_header(path: Path, columns: list[str], encoding: str | None) -> tuple[Header, str]:
    """The likeliest header, and the separator that gives it."""
    found = []
    for separator in _SEPARATORS:
        with open_text(path, "", encoding) as file:
            table = (record.cells for record in read_records(file, separator))
            found.append((find_header(table, columns), separator))
    return min(found, key=lambda pair: pair[0].rank)


def read_records(lines: Iterable[str], separator: str, width: int = 0) -> Iterator[Record]:
    """Split lines into records. One with a stray quote ends with its first line.

    Given the table's `width`, a quote is also stray if the lines that it encloses look like rows.
    """
    unread, number = iter(lines), 1
    put_back: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def take_lines() -> Iterator[str]:
        while (line := put_back.popleft() if put_back else next(unread, None)) is not None:
            taken.append(line)
            yield line

    while True:
        taken.clear()
        try:
            # Only a record whose quotes are all in order may run over several lines.
            cells = next(csv.reader(take_lines(), delimiter=separator, strict=True))
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells is None or _are_rows(taken, cells, separator, width):
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            record = _one_line(number, taken[0], separator)
        else:
            record = Record(number, cells)
        number += len(taken)
        yield record


def _are_rows(lines: list[str], cells: list[str], separator: str, width: int) -> bool:
    """Whether the lines of one record are rows of their own, joined by two unrelated quotes.

    Most programs write TSV with no quoting, so a later cell such as `12"` closes an open quote.
    """
    if len(lines) < 2 or width < 2:
        return False
    # A text that has a comma on each line is nothing odd, if its record fits the table.
    if separator in _IN_PROSE and len(cells) == width:
        return False
    first, *later = [line.count(separator) + 1 for line in lines if line.strip()]
    # A row may leave out its last cells where they are empty.
    return first <= width and 2 * later.count(width) > len(later)


def _one_line(number: int, line: str, separator: str) -> Record:
    *cells, last = next(csv.reader([line.rstrip("\r\n") + "\n"], delimiter=separator))
    cells.append(last.removesuffix("\n"))
    # Quotes within a cell, as in `"Heat" is a film`, are the text's own.
    if len(raw := line.rstrip("\r\n").split(separator)) == len(cells) and not last.endswith("\n"):
        cells = [cell if own.endswith('"') else own for cell, own in zip(cells, raw, strict=True)]
    return Record(number, cells, last.endswith("\n"))
