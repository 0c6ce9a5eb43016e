"""How the attention of one pass is cut into pieces of work, on the host.

A tile is a few queries that read the same keys. There are three kinds, each with a list of items:

- A *wide* tile has neighbouring queries of a sequence with many new tokens.
- A *narrow* tile has those of a sequence with few.
- A *shared* tile has queries from several narrow tiles, and reads a prefix that they all have.
  Those narrow tiles then begin after it.

A narrow or shared tile with many keys is split into parts, and an item is one part. A query with
several parts has a slot for the result of each, and its last narrow part to finish merges them.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tokenrail.jit import entry_point
from tokenrail.kernels.attention import Span, Spans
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


# A list of either is an array of these. The device waits for the plan, so its loops are compiled.
_ITEM, _MEMBER = (np.dtype([(name, np.int32) for name in kind._fields]) for kind in (Item, Member))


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
    spans: Spans, *, for_graph: bool, least_saving: int = _LEAST_SAVING
) -> tuple[Layout, np.ndarray]:
    """Lay out a pass's three lists, and then its tables, as one int32 array.

    For a graph the lists are padded, so that the layout depends only on the number of tokens and
    on whether a prefix is shared.
    """
    prompts: list[Prompt] = []
    olds = spans.lengths - spans.news
    if not for_graph and spans.news.max() >= _LONG_PROMPT:
        spans, prompts = _with_prompts_padded(spans)
    wide, narrow, long_cached = _cut(spans.lengths, olds, spans.news)
    if prompts:
        is_other = ~np.isin(wide["table"], [prompt.table for prompt in prompts])
        wide = wide[is_other.argsort(kind="stable")]
    groups = _groups(spans, olds, narrow) if long_cached > least_saving else []
    if sum(group.saving for group in groups) < least_saving:
        groups = []
    prefix_parts = _prefix_parts(groups, narrow)
    for group, parts in zip(groups, prefix_parts, strict=True):
        narrow["first_key"][group.members], narrow["slots"][group.members] = group.length, 1 + parts
    parts_of_narrow, slots = _split(narrow, _SHARES)
    shared, members = _shared_items(groups, prefix_parts, narrow, len(spans.cells))
    lists = [shared, wide, parts_of_narrow]
    if for_graph:
        layout = _largest_layout(int(spans.news.sum()), bool(groups))
    else:
        layout = Layout(len(shared), len(wide), len(parts_of_narrow), slots, tuple(prompts))
    pieces = [
        used.tobytes().ljust(length * _ITEM.itemsize, b"\0")
        for used, length in zip(lists, layout[:3], strict=True)
    ]
    return layout, np.frombuffer(bytearray().join([*pieces, spans.cells.data, *members]), np.int32)


def _with_prompts_padded(spans: Spans) -> tuple[Spans, list[Prompt]]:
    """Find the sequences that torch's kernel may take, and pad their tables."""
    padded, prompts, row, table = [], [], 0, 0
    for cells, new in spans:
        if new >= max(_LONG_PROMPT, 8 * (old := len(cells) - new)):
            cells = np.pad(cells, (0, -len(cells) % _PROMPT_STEP), "edge")
            prompts.append(Prompt(row, old, new, table, len(cells)))
        padded.append(Span(cells, new))
        row, table = row + new, table + len(cells)
    return Spans.of(padded), prompts


@functools.partial(entry_point, releases_gil=False)
def _cut(sizes: np.ndarray, olds: np.ndarray, news: np.ndarray) -> tuple[Any, Any, int]:
    """Cut the sequences' queries into wide tiles, the longest first, and narrow ones.

    `sizes` are those of their tables. Also returns how many cached keys the narrow tiles could
    share at most.
    """
    wide, narrow = np.zeros(news.sum() // WIDE + len(news), _ITEM), np.zeros(news.sum(), _ITEM)
    wides = narrows = row = table = long_cached = 0
    for index in range(len(news)):
        old, new = olds[index], news[index]
        is_narrow = new <= _MOST_NARROW_TOKENS
        width = NARROW if is_narrow else WIDE
        for done in range(0, new, width):
            tile = narrow[narrows] if is_narrow else wide[wides]
            tile.row, tile.queries = row + done, min(width, new - done)
            tile.table, tile.position, tile.parts, tile.slots = table, old + done, 1, 1
            wides, narrows = wides + (not is_narrow), narrows + is_narrow
            long_cached += old if is_narrow and old >= _SHORTEST_PART else 0
        row, table = row + new, table + sizes[index]
    order = np.argsort(-wide[:wides]["position"].astype(np.float64), kind="mergesort")
    return wide[order], narrow[:narrows], long_cached


def _groups(spans: Spans, olds: np.ndarray, narrow: np.ndarray) -> list[SharedPrefix]:
    """Group the narrow tiles by the prefixes that their sequences have cached."""
    ends = narrow["table"] + olds[spans.starts.searchsorted(narrow["table"])]
    bounds = zip(narrow["table"].tolist(), ends.tolist(), strict=True)
    return shared_prefixes([spans.cells[start:end] for start, end in bounds], _SHORTEST_PART)


def _largest_layout(tokens: int, has_shared: bool) -> Layout:
    sequences = tokens // (_MOST_NARROW_TOKENS + 1)
    wide = sequences and sequences + tokens // WIDE
    # A tile is split only if it is longer than a share, so into under twice its fair number.
    slots = 2 * _SHARES * NARROW
    if not has_shared:
        return Layout(0, wide, tokens + _SHARES, slots)
    slots += 2 * tokens + _SHARES * _SHARED_QUERIES
    return Layout(tokens // 2 + _SHARES, wide, tokens + _SHARES, slots)


def _prefix_parts(groups: list[SharedPrefix], narrow: np.ndarray) -> list[int]:
    """Choose how many parts each group's prefix is split into."""
    work = sum(
        group.length * blocks_in(int(narrow["queries"][group.members].sum()), _SHARED_QUERIES)
        for group in groups
    )
    longest = max(_SHORTEST_PART, blocks_in(work, _SHARES))
    return [blocks_in(group.length, longest) for group in groups]


@functools.partial(entry_point, releases_gil=False)
def _split(narrow: Any, shares: int) -> tuple[np.ndarray, int]:
    """Give each tile its number of parts and its slots. Return the parts, and how many slots.

    The longest work starts first, so that none of it is left running alone at the end.
    """
    keys = slots = count = 0
    for tile in narrow:
        keys += tile.position + tile.queries - tile.first_key
    longest, work = max(_SHORTEST_PART, -(-keys // shares)), np.empty(len(narrow))
    for index in range(len(narrow)):
        tile = narrow[index]
        tile.parts = -(-(tile.position + tile.queries - tile.first_key) // longest)
        tile.slots += tile.parts - 1
        if tile.slots > 1:
            tile.slot, slots = slots, slots + tile.queries * tile.slots
        work[index], count = (tile.position - tile.first_key) / tile.parts, count + tile.parts
    items, count = np.empty(count, _ITEM), 0
    for index in np.argsort(-work, kind="mergesort"):
        for part in range(narrow[index].parts):
            items[count] = narrow[index]
            items[count].part, count = part, count + 1
    return items, slots


def _shared_items(
    groups: list[SharedPrefix], prefix_parts: list[int], narrow: np.ndarray, start: int
) -> tuple[np.ndarray, list[bytes]]:
    """List the shared tiles' items, and their members, which will lie at `start` in the tables."""
    items: list[Item] = []
    every: list[bytes] = []
    for group, parts in zip(groups, prefix_parts, strict=True):
        counts = narrow["queries"][group.members]
        tiles, members = narrow[group.members].repeat(counts), np.empty(counts.sum(), _MEMBER)
        queries = np.arange(len(tiles)) - (counts.cumsum() - counts).repeat(counts)
        members["row"], members["position"] = tiles["row"] + queries, tiles["position"] + queries
        members["slot"] = tiles["slot"] + queries * tiles["slots"] + tiles["parts"]
        for done in range(0, len(members), WIDE):
            place, count = start + done * len(Member._fields), min(WIDE, len(members) - done)
            items += [
                Item(place, count, tiles["table"][0], group.length, 0, part, parts)
                for part in range(parts)
            ]
        every.append(members.tobytes())
        start += len(members) * len(Member._fields)
    return np.array(items, _ITEM), every
