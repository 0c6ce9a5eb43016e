"""Grouping tables by their common prefixes, against a search of all groupings."""

import itertools

import numpy as np

from tokenrail.kernels.sharing import SharedPrefix, shared_prefixes


def common_length(tables):
    columns = zip(*tables, strict=False)
    return len(list(itertools.takewhile(lambda cells: len(set(cells)) == 1, columns)))


def best_saving(tables, shortest):
    """A group is all the tables that have some prefix."""
    length = common_length(tables)
    whole = length * (len(tables) - 1) if length >= shortest else 0
    branches = {table[length] for table in tables if len(table) > length}
    parts = ([t for t in tables if len(t) > length and t[length] == cell] for cell in branches)
    return max(whole, sum(best_saving(part, shortest) for part in parts))


def test_the_groups_are_true_and_save_the_most():
    random = np.random.default_rng(0)
    for _ in range(300):
        tables = [
            random.choice([7, 300], random.integers(9), p=[0.8, 0.2]).astype(np.int32)
            for _ in range(random.integers(1, 12))
        ]
        groups = shared_prefixes(tables, shortest := int(random.integers(1, 4)))
        members = [index for group in groups for index in group.members]
        assert len(members) == len(set(members))
        for length, indices in groups:
            assert shortest <= length == common_length([tables[index] for index in indices])
        assert sum(group.saving for group in groups) == best_saving(tables, shortest)


def test_documents_after_one_system_prompt():
    def table(document, question):
        return np.array([*range(10), *range(document, document + 90), question], np.int32)

    tables = [table(100, 1), table(200, 2), table(100, 3), table(200, 4), table(300, 5)]
    assert shared_prefixes(tables, 8) == [SharedPrefix(100, [0, 2]), SharedPrefix(100, [1, 3])]
