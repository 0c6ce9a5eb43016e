"""The prefix tree, against plain sets of tuples."""

import random

import numpy as np

from tokenrail.runner.prefixes import PrefixTree


def prefixes_of(texts):
    return {text[:end] for text in texts for end in range(1, len(text) + 1)}


def test_a_prefix_is_stored_once_and_stays_while_it_is_held():
    chance, tree, held, cell_of = random.Random(0), PrefixTree(), {}, {}
    for step in range(2000):
        owner, text = chance.randrange(6), tuple(chance.choices([5, 6], k=chance.randrange(9)))
        tokens, action = np.array(text, np.int32), chance.randrange(4)
        known = [text[:end] for end in range(1, len(text) + 1) if text[:end] in cell_of]
        assert tree.match(tokens)[1] == len(known)
        if action == 0:
            cells = np.arange(len(text)) + 10 * step
            assert tree.add(owner, tokens, cells).tolist() == cells[len(known) :].tolist()
            cell_of = {text[: end + 1]: cell for end, cell in enumerate(cells)} | cell_of
            held[owner] = text
        elif action == 1:
            assert tree.hold_match(owner, tokens).tolist() == [cell_of[each] for each in known]
            held[owner] = text[: len(known)]
        elif action == 2:
            tree.release(owner)
            held.pop(owner, None)
        else:
            while tree.idle_leaves:
                dropped = set(tree.drop(next(iter(tree.idle_leaves))))
                cell_of = {prefix: cell for prefix, cell in cell_of.items() if cell not in dropped}
            assert cell_of.keys() == prefixes_of(held.values())
        assert tree.size == len(cell_of) and sorted(tree.all_cells()) == sorted(cell_of.values())
