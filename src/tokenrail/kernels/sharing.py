"""Find the sequences of a pass that begin with the same cells, so attention reads those once."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class SharedPrefix(NamedTuple):
    """The tables at the indices `members` have their first `length` cells in common."""

    length: int
    members: list[int]

    @property
    def saving(self) -> int:
        """How many fewer cells are read if the members read the prefix together."""
        return self.length * (len(self.members) - 1)


@dataclass
class _Branch:
    """Sorted tables from `first` on that share `length` cells, and the best groups within them."""

    length: int
    first: int
    groups: list[SharedPrefix]


def shared_prefixes(tables: Sequence[np.ndarray], shortest: int) -> list[SharedPrefix]:
    """Group the tables by prefixes of at least `shortest` cells, to save the most reading.

    No table is in two groups. So where several documents follow one system prompt, either each
    document's questions form a group, or all do.
    """
    marks = {
        i: table.item(shortest - 1) for i, table in enumerate(tables) if len(table) >= shortest
    }
    counts = collections.Counter(marks.values())
    # Sorting brings tables with a common prefix together, as the leaves of a trie.
    order = [index for index, mark in marks.items() if counts[mark] > 1]
    order.sort(key=lambda index: tables[index].tobytes())
    path = [_Branch(0, 0, [])]
    for end, index in enumerate(order, 1):
        common = _common_length(tables[index], tables[order[end]]) if end < len(order) else 0
        first = end - 1
        groups: list[SharedPrefix] = []
        while path[-1].length > common:
            branch = path.pop()
            first, groups = branch.first, branch.groups + groups
            whole = SharedPrefix(branch.length, order[first:end])
            if whole.length >= shortest and whole.saving > sum(each.saving for each in groups):
                groups = [whole]
        if path[-1].length < common:
            path.append(_Branch(common, first, []))
        path[-1].groups += groups
    return path[0].groups


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    place = int(differs.argmax())
    return place if differs[place] else size
