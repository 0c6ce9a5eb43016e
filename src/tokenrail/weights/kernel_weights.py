"""A decoder's packed weights, and the structs of addresses that `kernels.cpu.decoder` reads."""

from typing import Any

import numpy as np

from tokenrail.kernels.cpu import decoder as kernel
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.matmul import GELU_GATED, SILU_GATED
from tokenrail.weights.decoder import Decoder, Layer, Linear
from tokenrail.weights.packing import kinds_for, pack
from tokenrail.weights.stored import Stored

# What `quantization` makes of the layers. The embedding and the head lose most by 4 bits.
_LAYER_KINDS = {None: None, "int8": "Q8_0", "int4": "Q4_1"}
_NO_WINDOW = 1 << 40
_NORMS = [name for name in kernel.LAYER.names or () if name.endswith("_norm")]


def _products(layer: Layer) -> dict[str, list[Linear]]:
    return {
        "query_key_value": [layer.query, layer.key, layer.value],
        "output": [layer.output],
        "gate_and_up": [layer.gate, layer.up],
        "down": [layer.down],
    }


class KernelWeights:
    """Packs a decoder for the CPU kernels.

    `model` and `layers` are valid for as long as this object lives. The KV cache is not in them.
    """

    def __init__(self, decoder: Decoder, quantization: str | None) -> None:
        self._held: list[np.ndarray] = []
        self._pack(decoder, quantization)
        self.embedding = self._panels[decoder.embedding]
        self.is_quantised = any(each.is_integer for each in self._panels.values())
        self.weight_bytes = sum(each.data.nbytes for each in self._panels.values())
        self.ropes = list(dict.fromkeys(each.rope for each in decoder.layers if each.rope))
        self.layers = np.zeros(len(decoder.layers), kernel.LAYER)
        for record, layer in zip(self.layers, decoder.layers, strict=True):
            self._fill_layer(record, layer)
        self.model = model = np.zeros(1, kernel.MODEL)
        sizes = decoder.sizes
        model["query_heads"], model["key_heads"] = sizes.query_heads, sizes.key_heads
        model["head_size"], model["final_norm"] = sizes.head, self._address(decoder.final_norm)
        model["gating"] = SILU_GATED if decoder.activation == "silu" else GELU_GATED
        model["epsilon"], model["attention_scale"] = decoder.epsilon, decoder.attention_scale
        model["head"] = self._matrix([decoder.head])
        # The keys can read the weights' source, which may be a whole model in memory.
        self._held += [each.data for each in self._panels.values()]
        del self._panels

    def _pack(self, decoder: Decoder, quantization: str | None) -> None:
        kinds: dict[Stored, str] = {}
        for layer in decoder.layers:
            for linears in _products(layer).values():
                weights = [each.weight for each in linears]
                kinds |= zip(weights, kinds_for(weights, _LAYER_KINDS[quantization]), strict=True)
        for weight in {decoder.head.weight, decoder.embedding}:
            (kinds[weight],) = kinds_for([weight], "Q8_0" if quantization else None)
        self._panels = dict(zip(kinds, pack(list(kinds), list(kinds.values())), strict=True))

    def _address(self, array: np.ndarray | None) -> int:
        if array is None:
            return 0
        self._held.append(np.ascontiguousarray(array))
        return self._held[-1].ctypes.data

    def _fill_layer(self, record: Any, layer: Layer) -> None:
        for name in _NORMS:
            record[name] = self._address(getattr(layer, name))
        for name, linears in _products(layer).items():
            record[name] = self._matrix(linears, alternates=name == "gate_and_up")
        record["window"] = min(layer.window or _NO_WINDOW, _NO_WINDOW)
        if layer.rope:
            record["rotation"] = self.ropes.index(layer.rope)
            record["turned"] = 2 * len(layer.rope.frequencies)

    def _matrix(self, linears: list[Linear], alternates: bool = False) -> tuple[int, ...]:
        """Join linear layers into one matrix, side by side or with a panel of each in turn."""
        parts = [self._panels[each.weight] for each in linears]
        biases = [np.zeros((len(each.data), PANEL), np.float32) for each in parts]
        for bias, linear in zip(biases, linears, strict=True):
            if linear.bias is not None:
                bias.ravel()[: len(linear.bias)] = linear.bias
        tables, axis = [each.table() for each in parts], 1 if alternates else 0
        addresses = (self._address(np.concatenate(each, axis)) for each in (tables, biases))
        return (*addresses, parts[0].inputs, sum(map(len, tables)), parts[0].is_integer)
