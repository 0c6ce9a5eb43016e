"""Causal attention over a paged cache in stock operations: the reference for the Triton kernel.

Queries are `[tokens, heads, size]`, one sequence after another. A layer's cache is keys and values
of `[cells, key heads, size]`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.kernels.transfer import upload

# Sequences with up to this many new tokens attend together, padded to one size.
_FEW_TOKENS = 16
# One call makes no more scores than this for each head.
_MOST_SCORES = 1 << 22


class Span(NamedTuple):
    """A sequence in a pass: the cell of each of its tokens, of which the last `new` are queries."""

    cells: np.ndarray
    new: int


@dataclass(frozen=True)
class Spans:
    """All the sequences of a pass, as arrays: their cells end to end, and each one's counts."""

    cells: np.ndarray
    lengths: np.ndarray
    news: np.ndarray

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Spans":
        tables, news = zip(*spans, strict=True)
        lengths = np.array(list(map(len, tables)))
        return cls(np.concatenate(tables, dtype=np.int32), lengths, np.array(news, np.int64))

    @property
    def starts(self) -> np.ndarray:
        """Where each sequence begins in `cells`."""
        return self.lengths.cumsum() - self.lengths

    def plus(self, span: Span) -> "Spans":
        lengths, news = np.append(self.lengths, len(span.cells)), np.append(self.news, span.new)
        return Spans(np.append(self.cells, span.cells), lengths, news)

    def __iter__(self) -> Iterator[Span]:
        start = 0
        for length, new in zip(self.lengths.tolist(), self.news.tolist(), strict=True):
            yield Span(self.cells[start : start + length], new)
            start += length


class Lookahead(NamedTuple):
    """Which later tokens the queries of a pass attend to, as those of Gemma's images do."""

    # For each query, how many. They are all in the pass.
    counts: np.ndarray
    # Whether the layers that have no sliding window stay causal.
    needs_window: bool


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into attention scores."""

    scale: float
    # The sliding window: a query sees this many keys at most, its own included.
    window: int | None = None
    # The soft cap: tanh squeezes the scores into plus or minus this.
    cap: float | None = None
    # Attention sinks: for each head, the score of a key that has no value.
    sinks: torch.Tensor | None = None


class AttentionShape(NamedTuple):
    """All that a layer's Triton kernel is built for."""

    dtype: torch.dtype
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    is_windowed: bool = False
    is_capped: bool = False
    has_sinks: bool = False

    @classmethod
    def of(cls, query: torch.Tensor, values: torch.Tensor, scoring: Scoring) -> "AttentionShape":
        (_, heads, key_size), (_, key_heads, value_size) = query.shape, values.shape
        extras = (each is not None for each in (scoring.window, scoring.cap, scoring.sinks))
        return cls(values.dtype, heads, key_heads, key_size, value_size, *extras)


class _Group(NamedTuple):
    """Sequences that attend in one call: their queries, and their cells."""

    rows: torch.Tensor
    positions: torch.Tensor
    # How many later tokens each query may see.
    ahead: torch.Tensor
    tables: torch.Tensor


def by_similar_length(lengths: dict[int, int], slack: int = 256) -> Iterator[list[int]]:
    """Group the keys of `lengths`, so that padding within a group at most doubles a length."""
    group: list[int] = []
    for key in sorted(lengths, key=lengths.__getitem__):
        if group and lengths[key] > 2 * lengths[group[0]] + slack:
            yield group
            group = []
        group.append(key)
    if group:
        yield group


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Stack the rows, padding each with its own last item."""
    table = np.empty((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        table[index, : len(row)], table[index, len(row) :] = row, row[-1]
    return table


def _in_pieces(whole: Iterable[Span], ahead: np.ndarray) -> Iterator[Span]:
    """Cut each long prefill into several spans, so that no mask or matrix of scores is huge."""
    row = 0
    for cells, new in whole:
        step, start = max(_MOST_SCORES // len(cells), _FEW_TOKENS), len(cells) - new
        while start < len(cells):
            count = min(step, len(cells) - start)
            count += int(ahead[row + count - 1])
            start, row = start + count, row + count
            yield Span(cells[:start], count)


class PlainAttention:
    """One pass's attention, for any device. It copies the keys and values that it reads."""

    def __init__(
        self, whole: Iterable[Span], device: torch.device, lookahead: Lookahead | None = None
    ) -> None:
        whole = list(whole)
        ahead, self._needs_window = lookahead or (
            np.zeros(sum(new for _, new in whole), int),
            False,
        )
        spans = list(_in_pieces(whole, ahead))
        positions = np.concatenate(
            [np.arange(len(cells) - new, len(cells)) for cells, new in spans]
        )
        ends = np.cumsum([span.new for span in spans])
        query_rows = [np.arange(end - span.new, end) for end, span in zip(ends, spans, strict=True)]
        few = {i: len(span.cells) for i, span in enumerate(spans) if span.new <= _FEW_TOKENS}
        alone = [[index] for index in range(len(spans)) if index not in few]
        self._groups: list[_Group] = []
        # Each token's place among the groups' padded queries.
        order, padded_rows = np.empty(len(positions), np.int64), 0
        for members in [*by_similar_length(few), *alone]:
            rows = _padded([query_rows[index] for index in members])
            tables = _padded([spans[index].cells for index in members])
            group = (upload(each, device) for each in (rows, positions[rows], ahead[rows], tables))
            self._groups.append(_Group(*group))
            for index in members:
                order[query_rows[index]] = padded_rows + np.arange(spans[index].new)
                padded_rows += rows.shape[1]
        self._order = upload(order, device)
        self._masks: dict[int | None, list[torch.Tensor]] = {}

    def store(
        self, caches: list[torch.Tensor], cells: torch.Tensor, entries: list[torch.Tensor]
    ) -> None:
        for cache, entry in zip(caches, entries, strict=True):
            cache.index_copy_(0, cells, entry.to(cache.dtype))

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        if scoring.window not in self._masks:
            is_causal = self._needs_window and scoring.window is None
            self._masks[scoring.window] = [
                _mask(group, scoring.window, is_causal) for group in self._groups
            ]
        # The heads that share a key head become more queries of one head.
        sharing, mixed = query.shape[1] // keys.shape[1], []
        query = query.to(keys.dtype).unflatten(1, (-1, sharing))
        for group, mask in zip(self._groups, self._masks[scoring.window], strict=True):
            queries = query[group.rows].permute(0, 2, 3, 1, 4).flatten(2, 3)
            seen = _gathered(keys, group.tables), _gathered(values, group.tables)
            out = _mix(queries, *seen, mask.repeat(1, 1, sharing, 1), scoring)
            mixed.append(out.unflatten(2, (sharing, -1)).permute(0, 3, 1, 2, 4).flatten(0, 1))
        return torch.cat(mixed)[self._order].flatten(1, 2)


def _gathered(cache: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
    return cache.index_select(0, tables.flatten()).unflatten(0, tables.shape).transpose(1, 2)


def _mask(group: _Group, window: int | None, is_causal: bool) -> torch.Tensor:
    keys = torch.arange(group.tables.shape[1], device=group.tables.device)
    distance = group.positions[:, None, :, None] - keys
    seen = distance >= (0 if is_causal else -group.ahead[:, None, :, None])
    return seen if window is None else seen & (distance < window)


def _mix(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    # On a GPU torch may choose cuDNN, which takes long to plan for each new shape.
    if scoring.cap is None and scoring.sinks is None and not queries.is_cuda:
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scoring.scale
        )
    scores = (queries @ keys.mT).float() * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    scores = scores.masked_fill(~mask, -torch.inf)
    weights = scores.softmax(-1)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(keys.shape[1], -1)
        sinks = sinks.repeat_interleave(scores.shape[2] // sinks.shape[1], 1)
        weights *= (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
    return weights.to(values.dtype) @ values
