"""Multiply by the matrices that take the same input in one product, which keeps a GPU busier.

The weights move into one tensor, of which each layer keeps a part. So this is only for a model
that no one else has.
"""

import functools
from typing import Any

import torch

from tokenrail.runner.stock.view import override

_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def join_projections(view: Any) -> None:
    for module in view.modules():
        for names in _GROUPS:
            layers = [module._modules.get(name) for name in names]
            if all(map(_is_plain, layers)) and len(set(map(_input_of, layers))) == 1:
                product = _Product(layers)
                for index, layer in enumerate(layers):
                    override(layer, "forward", functools.partial(product.part, index))


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) is torch.nn.Linear
        and type(layer.weight) is torch.nn.Parameter
        and "forward" not in vars(layer)
    )


def _input_of(layer: Any) -> tuple:
    return layer.in_features, layer.weight.dtype, layer.bias is None


def _moved_together(parameters: list[torch.nn.Parameter]) -> torch.Tensor:
    whole = torch.cat([parameter.data for parameter in parameters])
    parts = whole.split([len(parameter) for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.data = part
    return whole


class _Product:
    """One product for several linear layers. The first to be called computes all the results."""

    def __init__(self, layers: list[Any]) -> None:
        self._sizes = [layer.out_features for layer in layers]
        # The model's own layers must stay usable outside inference mode.
        with torch.inference_mode(False):
            self._weight = _moved_together([layer.weight for layer in layers])
            biases = [layer.bias for layer in layers]
            self._bias = None if biases[0] is None else _moved_together(biases)
        # By layer: an input and its result, until the layer asks for it.
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def part(self, index: int, _: Any, hidden: torch.Tensor) -> torch.Tensor:
        if index not in self._waiting or self._waiting[index][0] is not hidden:
            whole = torch.nn.functional.linear(hidden, self._weight, self._bias)
            parts = whole.split(self._sizes, -1)
            self._waiting = {each: (hidden, part) for each, part in enumerate(parts)}
        return self._waiting.pop(index)[1]
