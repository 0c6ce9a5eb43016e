"""Rows from a table of cells, which may have titles above its header."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_MOST_TITLE_ROWS = 20


class Row(NamedTuple):
    """One row's cells by column, and why it could not be read, if so."""

    fields: dict[str, Any]
    # Why the row cannot be read.
    error: str | None = None


class Columns(NamedTuple):
    """The names that a table has even if it has no rows. Its reader yields them first."""

    names: list[str]


class Header(NamedTuple):
    """A guess at a table's header: the needed columns it lacks, the rows above it, its names."""

    lacking: list[str]
    above: int
    names: list[str]

    @property
    def rank(self) -> tuple[int, ...]:
        """What guesses are sorted by. The better one is the smaller."""
        width = sum(map(bool, self.names))
        if self.lacking:
            # The widest row is then the likeliest header.
            return len(self.lacking), -width, self.above
        # One cell of a wider table may be a title that has the column's name.
        return 0, width == 1 < len(self.names), self.above, -width


def find_header(table: Iterable[list[Any]], needed: list[str]) -> Header:
    """The likeliest header. A name that differs from a needed one only in case is taken for it."""
    guesses = []
    for above, cells in enumerate(itertools.islice(table, _MOST_TITLE_ROWS)):
        names = [str(cell).strip() for cell in cells]
        missing = {name.lower(): name for name in needed if name not in names}
        names = [missing.get(name.lower(), name) for name in names]
        guesses.append(Header([name for name in needed if name not in names], above, names))
    return min(guesses, key=lambda guess: guess.rank, default=Header(needed, 0, []))


def require_usable(header: Header) -> None:
    names = list(filter(None, header.names))
    if header.lacking:
        raise ValueError(f"it has no column {header.lacking[0]!r}. It has: {', '.join(names):.500}")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"its header has the column {repeated[0]!r} twice")


def fields_of(header: Header, cells: list[Any]) -> dict[str, Any]:
    """A row's cells by their columns' names. A cell with no name gets its column's number."""
    pairs: Iterator = enumerate(itertools.zip_longest(header.names, cells, fillvalue=""), 1)
    return {name or f"column_{at}": cell for at, (name, cell) in pairs if name or cell != ""}
