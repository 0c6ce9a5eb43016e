"""One pass of stock layers over packed tokens, and the attention that transformers calls in it."""

import contextvars
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tokenrail.errors import Unsuited
from tokenrail.kernels.attention import AttentionShape, Scoring, Span

ATTENTION = "tokenrail"
# The tensors that a layer may hand to its attention, besides queries, keys, values and a mask.
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position", "indices", "logits_to_keep")


class CellCache:
    """The KV cache's storage: for each layer, a few tensors of `[cells, heads, size]`.

    Layers are numbered in the order in which a pass stores to them.
    """

    def __init__(self) -> None:
        self.cells = 0
        self.layers: list[list[torch.Tensor]] = []

    @property
    def cell_bytes(self) -> int:
        return sum(cache.stride(0) * cache.itemsize for layer in self.layers for cache in layer)

    def grow(self, cells: int) -> None:
        self.cells = cells
        for layer in self.layers:
            for index, old in enumerate(layer):
                layer[index] = old.new_empty(cells, *old.shape[1:])
                layer[index][: len(old)] = old

    def layer(self, index: int, entries: list[torch.Tensor]) -> list[torch.Tensor]:
        if index == len(self.layers):
            # Under autocast RoPE leaves the keys wider than the values.
            dtype = min((entry.dtype for entry in entries), key=lambda each: each.itemsize)
            self.layers.append(
                [entry.new_empty(self.cells, *entry.shape[1:], dtype=dtype) for entry in entries]
            )
        return self.layers[index]


class Pass:
    """What the layers of one forward pass share: the KV cache, and how to attend over it.

    `attention` is a `PlainAttention` or a `PagedAttention`. `cells` are the new tokens'.
    """

    def __init__(
        self, cache: CellCache, attention: Any, cells: torch.Tensor, spans: Iterable[Span]
    ) -> None:
        self._cache, self._attention, self._cells, self.spans = cache, attention, cells, spans
        self._layers = 0
        self._kept: dict[int, tuple[weakref.ref, list[torch.Tensor]]] = {}
        self.shapes: set[AttentionShape] = set()
        # Of sparse attention and of recurrent layers: see latent.py and recurrent.py.
        self.selection: list[tuple[slice, torch.Tensor]] = []
        self.rounds: list[Any] = []
        # With DeepStack: the index of the rows of images, and what the first layers add to those.
        self.deep_features: tuple[Any, list[torch.Tensor]] | None = None
        self.is_trial = False

    def keep(self, *entries: torch.Tensor) -> list[torch.Tensor]:
        """Write each `[1, heads, tokens, size]` to a cache of its own, and return the caches."""
        # Some layers attend to the keys and values of an earlier one.
        earlier = self._kept.get(id(entries[-1]))
        if earlier and earlier[0]() is entries[-1]:
            return earlier[1]
        by_token = [by_tokens(entry) for entry in entries]
        caches = self._cache.layer(self._layers, by_token)
        self._attention.store(caches, self._cells, by_token)
        self._layers += 1
        self._kept[id(entries[-1])] = weakref.ref(entries[-1]), caches
        return caches

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        if self.is_trial:
            self.shapes.add(AttentionShape.of(query, values, scoring))
        return self._attention.attend(query, keys, values, scoring)


CURRENT: contextvars.ContextVar[Pass] = contextvars.ContextVar("pass")


def by_tokens(heads: torch.Tensor) -> torch.Tensor:
    """View transformers' `[1, heads, tokens, size]` as `[tokens, heads, size]`."""
    return heads[0].transpose(0, 1)


def _mask(mask_function: Any, local_size: int | None = None, **options: Any) -> torch.Tensor:
    """Make a stand-in for an attention mask, whose width tells `_attention` the sliding window.

    It has no rows, so a layer that tries to use it fails. One of an unknown pattern has no heads
    either, which does no harm if no layer attends with it.
    """
    device = options["device"]
    is_checked = CURRENT.get().is_trial and torch.device(device).type != "meta"
    if is_checked and not _is_causal_window(mask_function, local_size, options):
        return torch.empty(1, 0, 0, 0, dtype=torch.bool, device=device)
    return torch.empty(1, 1, 0, local_size or 0, dtype=torch.bool, device=device)


def _is_causal_window(mask_function: Any, window: int | None, options: dict[str, Any]) -> bool:
    """Whether the mask is plainly causal, within `window` if there is one."""
    reach = window or 1 << 20

    def holds_at(*positions: int) -> bool:
        places = torch.tensor(positions, device=options["device"])
        distance, first = places[:, None] - places, places[0]
        seen = (distance >= 0) & (distance < (window or 3 * reach))
        return bool((mask_function(first, first, places[:, None], places) == seen).all())

    try:
        return holds_at(0, 1, 2, reach - 1, reach, reach + 1, 2 * reach)
    except IndexError:
        # It looks up whether a token is part of an image, so it knows only those of this pass.
        is_sliding = window in (None, getattr(options["config"], "sliding_window", None))
        return is_sliding and holds_at(*range(options["q_length"]))


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Store the new keys and values, and attend over the cache. transformers calls this."""
    this = CURRENT.get()
    if this.is_trial:
        _require_plain(module, attention_mask, options)
    window = options.get("sliding_window") if attention_mask is None else attention_mask.shape[3]
    scale = options.get("scaling") or query.shape[3] ** -0.5
    scoring = Scoring(scale, window or None, options.get("softcap"), options.get("s_aux"))
    if attend_latent := vars(module).get("attend_latent"):
        return attend_latent(by_tokens(query), key, scoring)[None], None
    keys, values = this.keep(key, value)
    return this.attend(by_tokens(query), keys, values, scoring)[None], None


def _require_plain(module: Any, mask: torch.Tensor | None, options: dict[str, Any]) -> None:
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise Unsuited("its attention is not causal")
    if mask is not None and (mask.ndim != 4 or mask.shape[2]):
        raise Unsuited("its attention makes a mask of its own")
    if mask is not None and not mask.shape[1]:
        raise Unsuited("its attention is neither causal nor a sliding window")
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and name not in _KNOWN_TENSORS:
            raise Unsuited(f"its attention takes {name}")


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
