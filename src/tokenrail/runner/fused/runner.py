"""The fastest CPU runner: a described decoder on tokenrail's own kernels."""

import contextlib
import math
import mmap
import sys

import numpy as np
import torch

from tokenrail.kernels.attention import Lookahead, Spans
from tokenrail.kernels.cpu import attention, dots, steps
from tokenrail.kernels.cpu.processor import HAS_FLOAT16
from tokenrail.kernels.cpu.recurrent import SEGMENT
from tokenrail.kernels.cpu.steps import HIDDEN, LOGITS, PER_LAYER
from tokenrail.kernels.cpu.threads import current_pool
from tokenrail.kernels.sharing import shared_prefixes
from tokenrail.runner.base import Slot, Work
from tokenrail.runner.images import ImageRows, take_images
from tokenrail.runner.paged import PagedRunner, PassArrays
from tokenrail.weights.decoder import Decoder
from tokenrail.weights.kernel_weights import KernelWeights

# Whoever quantises a model is short of memory. Its old prompts get a share of what its weights
# take, or at least so many bytes.
_PREFIX_SHARE, _LEAST_PREFIX_BYTES = 0.25, 200 << 20
# The cache gets addresses for so many times its cells, so that it seldom has to be copied.
_RESERVE = 4
_NO_SEGMENTS = np.empty(0, SEGMENT)


class FusedRunner(PagedRunner):
    """Runs a whole forward pass in one call of the CPU kernels.

    With LongRoPE, a slot's cells have the long frequencies exactly when it is that long.
    """

    step_tokens = 512
    lookup_batch_size = 2

    def __init__(self, decoder: Decoder, quantization: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self._weights = weights = KernelWeights(decoder, quantization)
        self._embedding_scale, self._logit_cap = decoder.embedding_scale, decoder.logit_cap
        self._vocab_size = decoder.head.weight.shape[0]
        self._short_up_to = min((each.short_up_to for each in weights.ropes), default=sys.maxsize)
        self._rope_width = max((2 * len(each.frequencies) for each in weights.ropes), default=0)
        # Beside integer products, rounding the keys and values costs next to no accuracy.
        dtype = torch.float16 if weights.is_quantised and HAS_FLOAT16 else torch.float32
        self._number_bytes = dtype.itemsize
        # The cells that the caches have addresses for, and those of them that a pass may have used.
        self._cache_cells = self._written_cells = 0
        self._caches = [
            torch.empty(2, each.key_heads, 0, each.size, dtype=dtype, device="cpu")
            for each in weights.caches
        ]
        self._cache_table = np.zeros((len(self._caches), 2), np.int64)
        self._room = _floats(0)
        self._buffers = [_floats(0, width) for width in weights.widths]
        self._buffer_table = np.zeros(len(self._buffers), np.int64)
        keys = sum(each.keys for each in weights.caches)
        self._cell_bytes = cell_bytes = max(2 * keys * dtype.itemsize, 1)
        self.share_memory(cell_bytes)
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

    def cached_length(self, prompt: np.ndarray) -> int:
        # With the long frequencies, all of it is read again.
        return super().cached_length(prompt) if self.shares_cells(len(prompt)) else 0

    def share_prefix(self, slot: Slot, length: int) -> None:
        if self.shares_cells(len(slot.tokens)):
            super().share_prefix(slot, length)

    def _make_room(self, tokens: int, wanted: int, threads: int) -> None:
        if self._cache_cells < self.cells:
            self._cache_cells = max(self.cells, min(_RESERVE * self.cells, self.capacity))
            for index, cache in enumerate(self._caches):
                written = cache[:, :, : self._written_cells]
                self._caches[index] = larger = _grown(written, self._cache_cells)
                self._cache_table[index] = larger[0].data_ptr(), larger[1].data_ptr()
        self._written_cells = self.cells
        for index, buffer in enumerate(self._buffers):
            if len(buffer) < (rows := wanted if index == LOGITS else tokens):
                self._buffers[index] = buffer = _floats(2 * rows, buffer.shape[1])
                self._buffer_table[index] = buffer.ctypes.data
        if self._room.nbytes < (needed := threads * self._weights.thread_bytes):
            self._room = _floats(needed // 4)

    def _rope_tables(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Each RoPE's cosines and sines for each token. `lengths` are the tokens' slots'.

        `positions` has a row for each token, with one number or one for each frequency.
        """
        ropes = self._weights.ropes
        tables = np.empty((len(ropes), len(positions), self._rope_width), np.float32)
        for rope, out in zip(ropes, tables, strict=True):
            frequencies, half = rope.frequencies, len(rope.frequencies)
            if rope.long_frequencies is not None:
                is_long = lengths[:, None] > rope.short_up_to
                frequencies = np.where(is_long, rope.long_frequencies, frequencies)
            angles = positions.astype(np.float32) * frequencies
            out[:, :half] = np.cos(angles) * rope.scale
            out[:, half : 2 * half] = np.sin(angles) * rope.scale
        return tables

    def _segment_records(self) -> np.ndarray:
        """This pass's `SEGMENT`s, for a model with recurrent layers."""
        return _NO_SEGMENTS

    def _embed(self, tokens: np.ndarray, images: ImageRows | None) -> None:
        weights, hidden = self._weights, self._buffers[HIDDEN][: len(tokens)]
        np.multiply(weights.embedding.rows(tokens), self._embedding_scale, out=hidden)
        if images:
            hidden[images.rows] = images.features[:, : hidden.shape[1]].numpy()
        if weights.layer_embedding:
            rows, out = weights.layer_embedding.rows(tokens), self._buffers[PER_LAYER]
            np.multiply(rows, weights.layer_embedding_scale, out=out[: len(tokens)])

    def _run_deep_layers(self, images: ImageRows, passes: np.ndarray) -> int:
        """Run the layers to which DeepStack adds features. Return how many steps those were."""
        hidden, done = self._buffers[HIDDEN], 0
        _, *deep = images.features.split(hidden.shape[1], 1)
        for features, end in zip(deep, self._weights.layer_ends, strict=False):
            steps.run(self._weights.steps[done:end], passes)
            hidden[images.rows] += features.numpy()
            done = end
        return done

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        spans, ids, positions, cells, wanted = PassArrays.of(queued)
        weights, (launcher, threads) = self._weights, current_pool()
        self._make_room(len(ids), len(wanted), threads)
        rope_positions, images = take_images(queued, ids, positions)
        self._embed(ids, images)
        described = _described_tokens(spans, positions, images.lookahead if images else None)
        by_frequency = rope_positions[:, None]
        if images and images.rope_positions is not None:
            by_frequency = images.rope_positions[images.traits.rope_axes].T
        rope_tables = self._rope_tables(by_frequency, spans.lengths.repeat(spans.news))
        # These locals keep the arrays alive, of which the kernels have only the addresses.
        attended = [(_grouped(described), rope_tables)]
        if weights.attends_for_wanted:
            attended.append((_grouped(described[wanted]), rope_tables.take(wanted, axis=1)))
        segments = self._segment_records()
        passes = np.zeros(2, steps.PASS)
        passes[:] = (
            *(launcher, threads, self._room.ctypes.data, weights.thread_bytes),
            *(self._buffer_table.ctypes.data, len(ids), wanted.ctypes.data),
            *(0, cells.ctypes.data, spans.cells.ctypes.data, 0, self._rope_width),
            *(self._cache_table.ctypes.data, self._cache_cells, self._number_bytes),
            *(segments.ctypes.data, len(segments)),
        )
        passes[1]["rows"] = len(wanted)
        for this, (tokens, tables) in zip(passes, attended, strict=False):
            this["tokens"], this["rope_tables"] = tokens.ctypes.data, tables.ctypes.data
        done = self._run_deep_layers(images, passes) if images else 0
        steps.run(weights.steps[done:], passes)
        logits = torch.from_numpy(self._buffers[LOGITS][: len(wanted), : self._vocab_size])
        if self._logit_cap:
            logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap)
        return logits


def _floats(*shape: int) -> np.ndarray:
    """Allocate an array that begins a cache line, as torch's do."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _described_tokens(
    spans: Spans, positions: np.ndarray, lookahead: Lookahead | None
) -> np.ndarray:
    """Describe a pass's tokens for the attention. Those that share a prefix are one group."""
    news = spans.news
    groups, shared = np.arange(len(news)), np.zeros(len(news), np.int64)
    cached = [cells[: len(cells) - new] for cells, new in spans]
    for length, members in shared_prefixes(cached, attention.BLOCK) if cached[1:] else ():
        groups[members], shared[members] = members[0], length
    tokens = np.zeros(len(positions), attention.TOKEN)
    tokens["position"], tokens["table"] = positions, spans.starts.repeat(news)
    tokens["group"], tokens["shared"] = groups.repeat(news), shared.repeat(news)
    if lookahead:
        tokens["ahead_in_window"] = lookahead.counts
        tokens["ahead"] = 0 if lookahead.needs_window else lookahead.counts
    return tokens


def _grouped(tokens: np.ndarray) -> np.ndarray:
    """Bring each group's tokens together, and note the row that each came from."""
    order = tokens["group"].argsort(kind="stable")
    grouped = tokens[order]
    grouped["row"] = order
    return grouped


def _grown(cache: torch.Tensor, cells: int) -> torch.Tensor:
    """Copy a layer's `[2, heads, cells, size]` keys and values into room for `cells`."""
    shape = (*cache.shape[:2], cells, cache.shape[3])
    # Unlike malloc's, these pages go back to the system when the cache grows again.
    pages = mmap.mmap(-1, math.prod(shape) * cache.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        # A huge page would give memory to the reserve too. A system without them refuses this.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    larger = torch.frombuffer(pages, dtype=cache.dtype).view(shape)
    larger[:, :, : cache.shape[2]] = cache
    return larger
