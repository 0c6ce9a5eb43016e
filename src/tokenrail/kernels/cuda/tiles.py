"""How the attention of one pass is cut into pieces of work, on the host.

A tile is a few queries that read the same keys. There are three kinds, each with a list of items:

- A *wide* tile has neighbouring queries of a sequence with many new tokens.
- A *narrow* tile has those of a sequence with few.
- A *shared* tile has queries from several narrow tiles, and reads a prefix that they all have.
  Those narrow tiles then begin after it.

A narrow or shared tile with many keys is split into parts, and an item is one part. A query with
several parts has a slot for the result of each, and its last narrow part to finish merges them.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tokenrail.kernels.attention import Span
from tokenrail.kernels.cuda.launch import blocks_in
from tokenrail.kernels.sharing import SharedPrefix, shared_prefixes

# The queries of a tile. A shared one is wide.
NARROW = 4
WIDE = 64
_MOST_NARROW_TOKENS = 32
# The keys of all narrow tiles are shared out to about this many parts, times the key heads.
_SHARES = 33
_SHORTEST_PART = 128
# A program takes about so many of a shared tile's queries.
_SHARED_QUERIES = 16
# Shared tiles take a launch and a merge, which must save the reading of so many keys.
_LEAST_SAVING = 8192
# torch's own kernel is the faster for a prompt of so many tokens, if few of them are cached.
_LONG_PROMPT = 2048
# It takes long to plan for a new length, so it gets only multiples of this.
_PROMPT_STEP = 256


class Item(NamedTuple):
    """One part of a tile, as the kernel reads it. An unused item is all zeros."""

    # The first query's row. For a shared tile, where its `Member`s start among the tables.
    row: int
    queries: int
    # Where the sequence's table starts.
    table: int
    # The first query's position. For a shared tile, the length of the prefix.
    position: int
    first_key: int = 0
    part: int = 0
    parts: int = 1
    # The first query's first slot, and how many each query has. The prefix's come last.
    slot: int = 0
    slots: int = 1


class Member(NamedTuple):
    """A query of a shared tile, with the slot for the result of the prefix's first part."""

    row: int
    position: int
    slot: int


class Prompt(NamedTuple):
    """A sequence that torch's kernel may take. Its table is padded to `padded` cells."""

    row: int
    cached: int
    new: int
    table: int
    padded: int


class Layout(NamedTuple):
    """The length of each list, and the slots. Passes of one layout launch the same programs."""

    shared: int
    wide: int
    narrow: int
    slots: int
    # Their tiles are the first of the wide ones.
    prompts: tuple[Prompt, ...] = ()


def plan(
    spans: list[Span], *, for_graph: bool, least_saving: int = _LEAST_SAVING
) -> tuple[Layout, np.ndarray]:
    """Lay out a pass's three lists, and then its tables, as one int32 array.

    For a graph the lists are padded, so that the layout depends only on the number of tokens and
    on whether a prefix is shared.
    """
    tables: list[np.ndarray] = []
    prompts: list[Prompt] = []
    of_prompts: list[Item] = []
    wide: list[Item] = []
    narrow: list[Item] = []
    # The cached cells of each narrow tile's sequence.
    cached: list[np.ndarray] = []
    row = table = 0
    for cells, new in spans:
        old = len(cells) - new
        tiles, size = (narrow, NARROW) if new <= _MOST_NARROW_TOKENS else (wide, WIDE)
        if not for_graph and new >= max(_LONG_PROMPT, 8 * old):
            cells = np.pad(cells, (0, -len(cells) % _PROMPT_STEP), "edge")
            prompts.append(Prompt(row, old, new, table, len(cells)))
            tiles = of_prompts
        for done in range(0, new, size):
            tiles.append(Item(row + done, min(size, new - done), table, old + done))
            if tiles is narrow:
                cached.append(cells[:old])
        tables.append(cells)
        row, table = row + new, table + len(cells)

    groups = shared_prefixes(cached, _SHORTEST_PART)
    if sum(group.saving for group in groups) < least_saving:
        groups = []
    prefix_parts = _prefix_parts(groups, narrow)
    for group, parts in zip(groups, prefix_parts, strict=True):
        for index in group.members:
            narrow[index] = Item(*narrow[index][:4], first_key=group.length, slots=1 + parts)
    slots = _split(narrow)
    shared, members = _shared_items(groups, prefix_parts, narrow, table)
    lists = [shared, _longest_first(of_prompts) + _longest_first(wide), _parts_of(narrow)]
    if for_graph:
        layout = _largest_layout(row, bool(groups))
    else:
        layout = Layout(len(lists[0]), len(lists[1]), len(lists[2]), slots, tuple(prompts))
    pieces = map(_flattened, lists, layout[:3])
    return layout, np.concatenate([*pieces, *tables, members], dtype=np.int32)


def _largest_layout(tokens: int, has_shared: bool) -> Layout:
    sequences = tokens // (_MOST_NARROW_TOKENS + 1)
    wide = sequences and sequences + tokens // WIDE
    # A tile is split only if it is longer than a share, so into under twice its fair number.
    slots = 2 * _SHARES * NARROW
    if not has_shared:
        return Layout(0, wide, tokens + _SHARES, slots)
    slots += 2 * tokens + _SHARES * _SHARED_QUERIES
    return Layout(tokens // 2 + _SHARES, wide, tokens + _SHARES, slots)


def _prefix_parts(groups: list[SharedPrefix], narrow: list[Item]) -> list[int]:
    """Choose how many parts each group's prefix is split into."""
    work = sum(
        group.length * blocks_in(sum(narrow[i].queries for i in group.members), _SHARED_QUERIES)
        for group in groups
    )
    longest = max(_SHORTEST_PART, blocks_in(work, _SHARES))
    return [blocks_in(group.length, longest) for group in groups]


def _split(narrow: list[Item]) -> int:
    """Give each tile its number of parts and its slots. Return the number of all slots."""
    lengths = [tile.position + tile.queries - tile.first_key for tile in narrow]
    longest, slot = max(_SHORTEST_PART, blocks_in(sum(lengths), _SHARES)), 0
    for index, (tile, length) in enumerate(zip(narrow, lengths, strict=True)):
        if length > longest or tile.slots > 1:
            parts = blocks_in(length, longest)
            narrow[index] = tile = Item(*tile[:6], parts, slot, tile.slots - 1 + parts)
            slot += tile.queries * tile.slots
    return slot


def _shared_items(
    groups: list[SharedPrefix], prefix_parts: list[int], narrow: list[Item], start: int
) -> tuple[list[Item], np.ndarray]:
    """List the shared tiles' items, and their members, which will lie at `start` in the tables."""
    items: list[Item] = []
    members: list[Member] = []
    for group, parts in zip(groups, prefix_parts, strict=True):
        tiles, first = [narrow[index] for index in group.members], len(members)
        members += [
            Member(tile.row + i, tile.position + i, tile.slot + i * tile.slots + tile.parts)
            for tile in tiles
            for i in range(tile.queries)
        ]
        for done in range(first, len(members), WIDE):
            place, count = start + done * len(Member._fields), min(WIDE, len(members) - done)
            items += [
                Item(place, count, tiles[0].table, group.length, 0, part, parts)
                for part in range(parts)
            ]
    return items, np.fromiter(itertools.chain.from_iterable(members), np.int32)


def _longest_first(tiles: list[Item]) -> list[Item]:
    """Start the longest work first, so that none of it is left running alone at the end."""
    return sorted(tiles, key=lambda tile: (tile.first_key - tile.position) / tile.parts)


def _parts_of(narrow: list[Item]) -> list[Item]:
    items = []
    for tile in _longest_first(narrow):
        items.append(tile)
        items += [Item(*tile[:5], part, *tile[6:]) for part in range(1, tile.parts)]
    return items


def _flattened(items: list[Item], length: int) -> np.ndarray:
    numbers = np.zeros(length * len(Item._fields), np.int32)
    used = np.fromiter(itertools.chain.from_iterable(items), np.int32)
    numbers[: len(used)] = used
    return numbers
