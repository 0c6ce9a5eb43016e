"""The layers of a packed model that carry a state from token to token, such as Mamba's.

Such a mixer runs as transformers wrote it, on batches of segments that are equally long.
"""

import collections
import copy
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from tokenrail.kernels.transfer import upload
from tokenrail.runner.packed.forward_pass import CURRENT
from tokenrail.runner.recurrent import Segment, State
from tokenrail.runner.stock import caches as stock_caches
from tokenrail.runner.stock.caches import LayerRow
from tokenrail.runner.stock.view import override


class Round(NamedTuple):
    segments: list[Segment]
    # `[segments, tokens]`
    rows: torch.Tensor


def rounds_of(segments: list[Segment], device: torch.device) -> list[Round]:
    """Group the segments into rounds, in each of which a mixer takes them as one batch.

    A segment must be listed after the one that it continues, and comes in a later round.
    """
    depths: dict[State, int] = {}
    alike = collections.defaultdict(list)
    for segment in segments:
        before, after, _ = segment
        depths[after] = depths.get(before, 0) + 1
        alike[depths[after], after.length - before.length, before.length > 0].append(segment)
    return [
        Round(group, upload(np.array([[each.row] for each in group]) + np.arange(size), device))
        for (_, size, _), group in sorted(alike.items())
    ]


class Mixer:
    def __init__(self, twin: Any, cache_name: str, cache: Any) -> None:
        self._forward = vars(twin).get("forward")
        self._cache_name, self._cache, self._index = cache_name, cache, twin.layer_idx
        self._empty = cache.layers[self._index]
        # Whether it takes several tokens on top of a state. Some then drop the state, in silence.
        self.continues: bool | None = None

    def __call__(self, twin: Any, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if self.continues is None:
            self.continues = self._reads_its_state(twin, hidden_states[:, :2])
        out = None
        for segments, rows in CURRENT.get().rounds:
            hidden, is_live = hidden_states[0][rows], segments[0].before.length > 0
            if is_live:
                layer = stock_caches.joined([each.before.layers[self._index] for each in segments])
            else:
                layer = copy.deepcopy(self._empty)
            pieces = hidden.split(1, 1) if is_live and not self.continues else [hidden]
            mixed = torch.cat([self._run(twin, piece, layer) for piece in pieces], 1)
            if out is None:
                out = mixed.new_empty(1, hidden_states.shape[1], mixed.shape[2])
            out[0][rows] = mixed
            for row, segment in enumerate(segments):
                segment.after.layers[self._index] = LayerRow(layer, row)
        assert out is not None
        return out

    def _run(self, twin: Any, hidden: torch.Tensor, layer: Any) -> torch.Tensor:
        self._cache.layers[self._index] = layer
        try:
            if self._forward:
                return self._forward(hidden, **{self._cache_name: self._cache})
            return type(twin).forward(twin, hidden, **{self._cache_name: self._cache})
        finally:
            self._cache.layers[self._index] = self._empty

    def _reads_its_state(self, twin: Any, hidden: torch.Tensor) -> bool:
        """Whether the mixer goes on from its state, so that a NaN there reaches its output."""
        self._run(twin, hidden, layer := copy.deepcopy(self._empty))
        for index in range(len(stock_caches.states_of(layer))):
            spoilt = stock_caches.joined([LayerRow(layer, 0)])
            stock_caches.states_of(spoilt)[index].fill_(torch.nan)
            if not self._run(twin, hidden, spoilt).isnan().any():
                return False
        return True


def adapt(view: Any, config: Any) -> dict[int, Mixer]:
    """Adapt the view's mixers, and return them by their layers.

    They are known by the short convolution that every mixer of transformers has.
    """
    mixers, cache = {}, None
    for module in view.modules():
        convolves = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        name = convolves and stock_caches.name_of_cache(type(module).forward)
        if name and hasattr(module, "layer_idx"):
            cache = transformers.DynamicCache(config=config) if cache is None else cache
            mixers[module.layer_idx] = Mixer(module, name, cache)
            override(module, "forward", mixers[module.layer_idx])
    return mixers
