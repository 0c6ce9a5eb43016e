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
_LONGEST_CELL = 2**31 - 1


class Record(NamedTuple):
    """The cells of one CSV record, which may span several lines."""

    line_number: int
    cells: list[str]
    # A cell opens a quote that is never properly closed. The record is then its first line alone.
    has_open_quote: bool = False


def read_csv(
    path: Path, columns: list[str], encoding: str | None, keeps_empty_cell: bool
) -> Iterator[Columns | Row]:
    csv.field_size_limit(_LONGEST_CELL)
    header, separator = _find_header(path, columns, encoding)
    require_usable(header)
    yield Columns(list(filter(None, header.names)))
    with open_text(path, "", encoding) as file:
        records = itertools.islice(read_records(file, separator), header.above + 1, None)
        for number, cells, has_open_quote in records:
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


def read_records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Split lines into records. One with a stray quote ends with its first line."""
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
            record = Record(
                number, next(csv.reader(take_lines(), delimiter=separator, strict=True))
            )
        except StopIteration:
            return
        except csv.Error:
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            record = _one_line(number, taken[0], separator)
        number += len(taken)
        yield record


def _one_line(number: int, line: str, separator: str) -> Record:
    *cells, last = next(csv.reader([line.rstrip("\r\n") + "\n"], delimiter=separator))
    cells.append(last.removesuffix("\n"))
    # Quotes within a cell, as in `"Heat" is a film`, are the text's own.
    if len(raw := line.rstrip("\r\n").split(separator)) == len(cells) and not last.endswith("\n"):
        cells = [cell if own.endswith('"') else own for cell, own in zip(cells, raw, strict=True)]
    return Record(number, cells, last.endswith("\n"))
