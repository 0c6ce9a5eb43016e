"""The fastest CPU runner: a described decoder on tokenrail's own kernels."""

import math
import mmap
import sys

import numpy as np
import torch

from tokenrail.kernels.attention import Spans
from tokenrail.kernels.cpu import attention, dots
from tokenrail.kernels.cpu import decoder as kernel
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.processor import HAS_FLOAT16
from tokenrail.kernels.cpu.threads import current_pool
from tokenrail.kernels.sharing import shared_prefixes
from tokenrail.runner.base import Slot, Work
from tokenrail.runner.paged import PagedRunner, PassArrays
from tokenrail.weights.decoder import Decoder
from tokenrail.weights.kernel_weights import KernelWeights

# Whoever quantises a model is short of memory. Its old prompts get a share of what its weights
# take, or at least so many bytes.
_PREFIX_SHARE, _LEAST_PREFIX_BYTES = 0.25, 200 << 20


class FusedRunner(PagedRunner):
    """Runs a whole forward pass in one call of the CPU kernels.

    With LongRoPE, a slot's cells have the long frequencies exactly when it is that long.
    """

    step_tokens = 512
    lookup_batch_size = 2

    def __init__(self, decoder: Decoder, quantization: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self._weights = weights = KernelWeights(decoder, quantization)
        self._sizes = sizes = decoder.sizes
        self._embedding_scale, self._logit_cap = decoder.embedding_scale, decoder.logit_cap
        self._vocab_size = decoder.head.weight.shape[0]
        self._widest = max(sizes.hidden, sizes.inner, sizes.queries + 2 * sizes.keys)
        self._short_up_to = min((each.short_up_to for each in weights.ropes), default=sys.maxsize)
        # Beside integer products, rounding the keys and values costs next to no accuracy.
        dtype = torch.float16 if weights.is_quantised and HAS_FLOAT16 else torch.float32
        weights.model["number_bytes"] = dtype.itemsize
        self._caches = [
            torch.empty(2, sizes.key_heads, 0, sizes.head, dtype=dtype, device="cpu")
            for _ in decoder.layers
        ]
        self._work = self._logits = torch.empty(0, 0, dtype=torch.float32, device="cpu")
        self.share_memory(cell_bytes := len(decoder.layers) * 2 * sizes.keys * dtype.itemsize)
        if weights.is_quantised:
            room = max(int(weights.weight_bytes * _PREFIX_SHARE), _LEAST_PREFIX_BYTES)
            self.cached_tokens = min(self.cached_tokens, room // cell_bytes)

    @property
    def arithmetic(self) -> str:
        if self._weights.is_quantised:
            return f"integer products ({dots.AVAILABLE[0].name})"
        return "float32 products"

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        if len(slot.tokens) <= self._short_up_to < len(slot.tokens) + len(tokens):
            tokens = slot.tokens + tokens
            self.rewind(slot, 0)
        super().queue(slot, tokens, wanted)

    def rewind(self, slot: Slot, length: int) -> None:
        super().rewind(slot, 0 if length <= self._short_up_to < len(slot.tokens) else length)

    def shares_cells(self, length: int) -> bool:
        return length <= self._short_up_to

    def share_prefix(self, slot: Slot, length: int) -> None:
        if self.shares_cells(len(slot.tokens)):
            super().share_prefix(slot, length)

    def _make_room(self, tokens: int, rows: int) -> None:
        if self._weights.model["cells"][0] < self.cells:
            for index, layer in enumerate(self._weights.layers):
                cache = self._caches[index] = _grown(self._caches[index], self.cells)
                layer["keys"], layer["values"] = cache[0].data_ptr(), cache[1].data_ptr()
            self._weights.model["cells"] = self.cells
        if self._work.shape[1] < tokens * self._widest:
            self._work = self._work.new_empty(4, 2 * tokens * self._widest)
        if len(self._logits) < max(rows, 1):
            self._logits = self._logits.new_empty(
                2 * rows + 1, -(-self._vocab_size // PANEL) * PANEL
            )

    def _rope_tables(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Each RoPE's cosines and sines for each token. `lengths` are the tokens' slots'."""
        ropes = self._weights.ropes
        tables = np.empty((len(ropes), len(positions), self._sizes.head), np.float32)
        for rope, out in zip(ropes, tables, strict=True):
            frequencies, half = rope.frequencies, len(rope.frequencies)
            if rope.long_frequencies is not None:
                is_long = lengths[:, None] > rope.short_up_to
                frequencies = np.where(is_long, rope.long_frequencies, frequencies)
            angles = positions.astype(np.float32)[:, None] * frequencies
            out[:, :half] = np.cos(angles) * rope.scale
            out[:, half : 2 * half] = np.sin(angles) * rope.scale
        return tables

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        spans, tokens, positions, cells, wanted = PassArrays.of(queued)
        self._make_room(len(tokens), len(wanted))
        cos_sin = self._rope_tables(positions, spans.lengths.repeat(spans.news))
        embedded = self._weights.embedding.rows(tokens).ravel()
        np.multiply(embedded, self._embedding_scale, out=self._work.numpy()[0, : len(embedded)])
        first, stride = self._work.data_ptr(), 4 * self._work.shape[1]
        grouped = _grouped_tokens(spans, positions)
        kernel.forward(
            current_pool(),
            self._weights.model,
            self._weights.layers,
            (grouped, cells, spans.cells, cos_sin, wanted),
            (first, first + stride, first + 2 * stride, first + 3 * stride),
            self._logits.data_ptr(),
        )
        logits = self._logits[: len(wanted), : self._vocab_size]
        if self._logit_cap:
            logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        return logits


def _grouped_tokens(spans: Spans, positions: np.ndarray) -> np.ndarray:
    """Describe a pass's tokens for the attention, with those that share a prefix together."""
    news = spans.news
    groups, shared = np.arange(len(news)), np.zeros(len(news), np.int64)
    cached = [cells[: len(cells) - new] for cells, new in spans]
    for length, members in shared_prefixes(cached, attention.BLOCK):
        groups[members], shared[members] = members[0], length
    tokens = np.empty(len(positions), attention.TOKEN)
    tokens["row"], tokens["position"] = np.arange(len(positions)), positions
    tokens["table"] = spans.starts.repeat(news)
    tokens["group"], tokens["shared"] = groups.repeat(news), shared.repeat(news)
    return tokens[tokens["group"].argsort(kind="stable")]


def _grown(cache: torch.Tensor, cells: int) -> torch.Tensor:
    """Copy a layer's `[2, heads, cells, size]` keys and values into room for `cells`."""
    shape = (*cache.shape[:2], cells, cache.shape[3])
    # Unlike malloc's, these pages go back to the system when the cache grows again.
    pages = mmap.mmap(-1, math.prod(shape) * cache.itemsize, access=mmap.ACCESS_COPY)
    larger = torch.frombuffer(pages, dtype=cache.dtype).view(shape)
    larger[:, :, : cache.shape[2]] = cache
    return larger
