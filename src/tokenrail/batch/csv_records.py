"""Split a CSV file into records, so that a stray quote costs one row and not those after it."""

import collections
import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Record(NamedTuple):
    line_number: int
    cells: list[str]
    # A cell opens a quote that is never properly closed. The record is then its first line alone.
    has_open_quote: bool = False


def read_records(lines: Iterable[str], separator: str) -> Iterator[Record]:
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
    return Record(number, [*cells, last.removesuffix("\n")], last.endswith("\n"))
