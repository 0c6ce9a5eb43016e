"""Join rows of transformers' own caches into a batch.

Joining copies whatever a layer updates in place. So a row, once computed, never changes, and
keeping one to go back to costs only its memory.
"""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from transformers import cache_utils

_STATES = ("conv_states", "recurrent_states")
_ATTENTION_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    # It holds nothing. Older releases of transformers leave such a layer out.
    getattr(cache_utils, "DummyLayer", cache_utils.DynamicLayer),
)
_RECURRENT_LAYERS = (
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
# Sparse attention keeps streams beside its keys, with an entry for each token or group of tokens.
_COMPRESSED_LAYERS = tuple(
    getattr(cache_utils, name)
    for name in ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
    if hasattr(cache_utils, name)
)
_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")


class LayerRow(NamedTuple):
    """One sequence in a layer of a cache. Its keys end `spare` places before the layer's do."""

    layer: Any
    row: int
    length: int = 0
    spare: int = 0


def name_of_cache(forward: Any) -> str | None:
    """Name the argument by which a model's `forward` takes its cache."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in _CACHE_NAMES if name in parameters), None)


def cache_in(output: Any, name: str) -> Any:
    found = (getattr(output, each, None) for each in (name, "past_key_values"))
    return next((cache for cache in found if cache is not None), None)


def is_attention_only(cache: Any) -> bool:
    return _has_only(cache, _ATTENTION_LAYERS)


def is_uncompressed(cache: Any) -> bool:
    return _has_only(cache, _ATTENTION_LAYERS + _RECURRENT_LAYERS)


def can_join(cache: Any) -> bool:
    return _has_only(cache, _ATTENTION_LAYERS + _RECURRENT_LAYERS + _COMPRESSED_LAYERS)


def keeps_every_token(cache: Any) -> bool:
    """Whether it has an entry for each token and nothing else, so that its end can be cut off."""
    return _has_only(cache, _ATTENTION_LAYERS + _COMPRESSED_LAYERS) and not any(
        getattr(layer, "is_sliding", False) or getattr(layer, "compression_tails", None)
        for layer in cache.layers
    )


def _has_only(cache: Any, kinds: tuple[type, ...]) -> bool:
    """Whether all layers have exactly one of these types. A subclass may keep something more."""
    return type(cache) is cache_utils.DynamicCache and all(
        type(layer) in kinds for layer in cache.layers
    )


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def states_of(layer: Any) -> list[torch.Tensor]:
    """List the recurrent states of a layer: the tensors that do not grow with the text."""
    found = (state for name in _STATES for state in getattr(layer, name, {}).values())
    return [state for state in found if state is not None]


def streams_by_token(layer: Any) -> dict[str, torch.Tensor]:
    """Pick the streams of a compressed layer that have one entry for each token.

    The others have one for each group, and a tail of tokens that wait for their group to fill.
    """
    streams = getattr(layer, "compressed_states", {})
    return {name: each for name, each in streams.items() if name not in layer.compression_tails}


def sizes_of(cache: Any) -> tuple[int, int]:
    """Count a cache's bytes that grow with the text, and those that do not."""
    layers = getattr(cache, "layers", None)
    if layers is None:
        # Nothing is known of its kind, so all of it may grow.
        return _bytes_in(getattr(cache, "__dict__", cache)), 0
    fixed = sum(_bytes_in(states_of(layer)) for layer in layers)
    return sum(_bytes_in(vars(layer)) for layer in layers) - fixed, fixed


def _bytes_in(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def joined(rows: list[LayerRow], filler: float = 0.0) -> Any:
    """Make a layer of these rows. Shorter ones get zero keys in front, and values of `filler`."""
    layer = copy.copy(rows[0].layer)
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            vars(layer)[name] = copy.copy(value)
        elif isinstance(value, torch.Tensor) and not value.ndim:
            vars(layer)[name] = value.clone()
    for name in getattr(layer, "compressed_states", ()):
        layer.compressed_states[name] = _left_aligned(rows, name)
    for name in (*_STATES, "compression_tails"):
        states = getattr(layer, name, {})
        for key in [key for key, state in states.items() if state is not None]:
            states[key] = torch.stack([getattr(each.layer, name)[key][each.row] for each in rows])
    longest = max(each.length for each in rows)
    if longest and hasattr(layer, "cumulative_length_linear"):
        # A model may ask any of its layers how long the text is.
        layer.cumulative_length_linear.fill_(longest)
    if has_keys(layer):
        layer.keys = _right_aligned(rows, "keys", 0.0)
        layer.values = _right_aligned(rows, "values", filler)
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = longest
    return layer


def _left_aligned(rows: list[LayerRow], name: str) -> torch.Tensor:
    """Batch the rows of one stream, padded behind. The model counts no padding in front of it."""
    parts = [each.layer.compressed_states[name][each.row] for each in rows]
    if name in streams_by_token(rows[0].layer):
        parts = [part[: each.length] for part, each in zip(parts, rows, strict=True)]
    return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)


def _right_aligned(rows: list[LayerRow], name: str, filler: float) -> torch.Tensor:
    """Batch the rows' keys or values, padded in front with `filler`."""
    parts = []
    for layer, row, length, spare in rows:
        end = getattr(layer, name).shape[2] - spare
        parts.append(getattr(layer, name)[row : row + 1, :, max(end - length, 0) : end])
    if len(parts) == 1:
        return parts[0]
    longest = max(part.shape[2] for part in parts)
    batch = parts[0].new_full((len(parts), parts[0].shape[1], longest, parts[0].shape[3]), filler)
    for row, part in enumerate(parts):
        batch[row, :, longest - part.shape[2] :] = part[0]
    return batch
