"""The stock layers on any device, with all sequences' tokens packed into one row."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface

from tokenrail.runner.base import Work
from tokenrail.runner.graphs import Graphs
from tokenrail.runner.model_view import view_of
from tokenrail.runner.paged import PagedRunner, grown, wanted_rows

# Those whose layers mix tokens only in attention, and whose masks are causal with a window at most.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma", "gemma3_text")
_ATTENTION = "tokenrail"
# Sequences with up to this many new tokens attend together, padded to one size.
_FEW_TOKENS = 16


class _Group(NamedTuple):
    """Sequences that attend in one call: their queries' rows and positions, and their cells."""

    rows: torch.Tensor
    positions: torch.Tensor
    tables: torch.Tensor


class _Pass:
    """`order` gives each token's place among the groups' padded queries."""

    def __init__(
        self, runner: "PackedRunner", cells: torch.Tensor, groups: list[_Group], order: torch.Tensor
    ) -> None:
        self._runner, self._cells, self._groups, self._order = runner, cells, groups, order
        self._masks: dict[int | None, list[torch.Tensor]] = {}

    def _mask(self, group: _Group, window: int | None) -> torch.Tensor:
        keys = torch.arange(group.tables.shape[1], device=group.tables.device)
        distance = group.positions[:, None, :, None] - keys
        return distance >= 0 if window is None else (distance >= 0) & (distance < window)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        entries: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        cache = self._runner.cache_of(layer, entries)
        cache.index_copy_(2, self._cells, entries)
        if window not in self._masks:
            self._masks[window] = [self._mask(group, window) for group in self._groups]
        mixed = []
        for group, mask in zip(self._groups, self._masks[window], strict=True):
            keys, values = (
                cache.index_select(2, group.tables.flatten())
                .unflatten(2, group.tables.shape)
                .transpose(1, 2)
            )
            # The heads that share a key head become more queries of one head.
            sharing = len(query) // keys.shape[1]
            queries = (
                query[:, group.rows]
                .unflatten(0, (-1, sharing))
                .permute(2, 0, 1, 3, 4)
                .flatten(2, 3)
            )
            out = torch.nn.functional.scaled_dot_product_attention(
                queries.to(keys.dtype), keys, values, mask.repeat(1, 1, sharing, 1), scale=scale
            )
            mixed.append(
                out.unflatten(2, (sharing, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)
            )
        return torch.cat(mixed)[self._order][None]


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    *,
    tokenrail_pass: _Pass,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    entries = torch.cat([key.to(value.dtype), value])
    scale, window = options.get("scaling"), options.get("sliding_window")
    return tokenrail_pass.attend(module.layer_idx, query[0], entries, scale, window), None


AttentionInterface.register(_ATTENTION, _attention)


def _padded(rows: list[Any], count: int, width: int) -> np.ndarray:
    """Each row goes on with its last item; added rows are zero."""
    table = np.zeros((count, width), np.int64)
    for index, row in enumerate(rows):
        table[index, : len(row)], table[index, len(row) :] = row, row[-1]
    return table


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class PackedRunner(PagedRunner):
    """With `fixed_shapes`, small passes are padded to a few sizes, which CUDA replays as graphs."""

    def __init__(self, model: Any, fixed_shapes: bool) -> None:
        config = model.config
        key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        super().__init__(
            model.device, 2 * config.num_hidden_layers * key_heads * size * model.dtype.itemsize
        )
        self.step_tokens = 512 if self.device.type == "cpu" else 4096
        self._model = view_of(model, _ATTENTION)
        self._caches: dict[int, torch.Tensor] = {}
        self._graphs = Graphs(self._forward_fixed, self.device) if fixed_shapes else None
        self._storage: list[int] = []

    def cache_of(self, layer: int, entries: torch.Tensor) -> torch.Tensor:
        cache = self._caches.get(layer)
        if cache is None or cache.dtype != entries.dtype:
            cache = entries[:, :, :0]
        if cache.shape[2] < self.cells:
            cache = self._caches[layer] = grown(cache, self.cells)
        return cache

    def _call(
        self, tokens: torch.Tensor, positions: torch.Tensor, rows: Any, this: _Pass
    ) -> torch.Tensor:
        inputs = {"input_ids": tokens.view(1, -1), "position_ids": positions.view(1, -1)}
        return self._model(
            **inputs, use_cache=False, logits_to_keep=rows, tokenrail_pass=this
        ).logits[0]

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        sizes = [len(slot.tokens) - start for slot, start, _ in queued]
        if self._graphs and max(sizes) <= _FEW_TOKENS:
            return self._replay(self._graphs, queued, _bucket(max(sizes)))
        offsets = [0, *itertools.accumulate(sizes)]
        positions = np.concatenate(
            [np.arange(start, len(slot.tokens)) for slot, start, _ in queued]
        )
        few = [index for index, size in enumerate(sizes) if size <= _FEW_TOKENS]
        groups, order, padded_rows = [], np.empty(len(positions), np.int64), 0
        for members in filter(
            None, [few, *([i] for i, size in enumerate(sizes) if size > _FEW_TOKENS)]
        ):
            width, tables = max(sizes[i] for i in members), [queued[i].slot.state for i in members]
            rows = _padded(
                [range(offsets[i], offsets[i + 1]) for i in members], len(members), width
            )
            cells = _padded(tables, len(members), max(map(len, tables)))
            groups.append(_Group(*map(self._tensor, (rows, positions[rows], cells))))
            for index in members:
                order[offsets[index] : offsets[index + 1]] = padded_rows + np.arange(sizes[index])
                padded_rows += width
        tokens = [token for slot, start, _ in queued for token in slot.tokens[start:]]
        cells = np.concatenate([slot.state[start:] for slot, start, _ in queued])
        this = _Pass(self, self._tensor(cells), groups, self._tensor(order))
        return self._call(
            self._tensor(tokens),
            self._tensor(positions),
            self._tensor(list(wanted_rows(queued))),
            this,
        )

    def _replay(self, graphs: Graphs, queued: list[Work], width: int) -> torch.Tensor:
        # A graph holds addresses, so it dies with any tensor that moves.
        storage = [self.cells, *(parameter.data_ptr() for parameter in self._model.parameters())]
        if storage != self._storage:
            graphs.clear()
            self._storage = storage
        count = _bucket(len(queued))
        new = np.zeros((3, count, width), np.int64)
        for index, (slot, start, _) in enumerate(queued):
            size = len(slot.tokens) - start
            new[:, index, :size] = (
                slot.tokens[start:],
                range(start, start + size),
                slot.state[start:],
            )
        tables = [work.slot.state for work in queued]
        logits = graphs.run(new, _padded(tables, count, max(_bucket(max(map(len, tables))), 128)))
        return logits[self._tensor(list(wanted_rows(queued, width)))]

    def _forward_fixed(self, new: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
        tokens, positions, cells = new
        rows = torch.arange(tokens.numel(), device=self.device)
        group = _Group(rows.view_as(tokens), positions, tables)
        return self._call(tokens, positions, 0, _Pass(self, cells.flatten(), [group], rows))
