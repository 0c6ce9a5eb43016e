"""A decoder's packed weights, and its steps as the records of addresses that the kernels read."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenrail.kernels.cpu import attention_step
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.matmul import MATRIX
from tokenrail.kernels.cpu.steps import STEP
from tokenrail.weights.decoder import Decoder
from tokenrail.weights.packing import kinds_for, pack
from tokenrail.weights.program import Product, Program, Step
from tokenrail.weights.stored import Stored

# What `quantization` makes of a product in each role. The embedding and the head lose most by 4
# bits, and a router that is rounded chooses other experts.
_KINDS = {"int8": {"layer": "Q8_0", "head": "Q8_0"}, "int4": {"layer": "Q4_1", "head": "Q8_0"}}


def _products_in(steps: list[Step]) -> Iterator[Product]:
    for value in (value for step in steps for value in step.settings.values()):
        if isinstance(value, Product):
            yield value
        elif isinstance(value, list):
            yield from value


class PackedSteps:
    """Packs the weights of some steps, and some embeddings, for the CPU kernels.

    `steps` are valid for as long as this object lives. It holds nothing that can read the
    weights' source, which may be a whole model in memory.
    """

    def __init__(
        self, steps: list[Step], embeddings: list[Stored], quantization: str | None
    ) -> None:
        self._pack(steps, embeddings, _KINDS[quantization] if quantization else {})
        self.embeddings = [self._panels[each] for each in embeddings]
        self.is_quantised = any(each.is_integer for each in self._panels.values())
        self.weight_bytes = sum(each.data.nbytes for each in self._panels.values())
        self._held = [each.data for each in self._panels.values()]
        self.steps = np.array([self._encoded(step) for step in steps], STEP)
        del self._panels

    def _pack(self, steps: list[Step], embeddings: list[Stored], wanted: dict[str, str]) -> None:
        kinds: dict[Stored, str] = {}
        for product in _products_in(steps):
            weights = [each.weight for each in product.linears]
            kinds |= zip(weights, kinds_for(weights, wanted.get(product.role)), strict=True)
        for weight in [each for each in embeddings if each not in kinds]:
            (kinds[weight],) = kinds_for([weight], wanted.get("head"))
        self._panels = dict(zip(kinds, pack(list(kinds), list(kinds.values())), strict=True))

    def _address(self, array: np.ndarray) -> int:
        self._held.append(np.ascontiguousarray(array))
        return self._held[-1].ctypes.data

    def _encoded(self, step: Step) -> tuple[int, int, int]:
        settings = np.zeros(1, step.kernel.settings)
        for name, value in step.settings.items():
            settings[name] = self._field(value)
        return step.kernel.address, self._address(settings), step.is_for_wanted

    def _field(self, value: Any) -> Any:
        if isinstance(value, Product):
            return self._matrix(value)
        if isinstance(value, list):
            return self._address(np.array([self._matrix(each) for each in value], MATRIX))
        if isinstance(value, np.ndarray):
            return self._address(value.astype(np.float32))
        return value or 0

    def _matrix(self, product: Product) -> tuple[int, ...]:
        """Join linear layers into one matrix, side by side or with a panel of each in turn."""
        parts, axis = [self._panels[each.weight] for each in product.linears], product.alternates
        table = np.concatenate([each.table() for each in parts], int(axis))
        bias = 0
        if any(each.bias is not None for each in product.linears):
            biases = [np.zeros((len(each.data), PANEL), np.float32) for each in parts]
            for padded, linear in zip(biases, product.linears, strict=True):
                if linear.bias is not None:
                    padded.ravel()[: len(linear.bias)] = linear.bias
            bias = self._address(np.concatenate(biases, int(axis)))
        panels = sum(len(each.data) for each in parts)
        return self._address(table), bias, parts[0].inputs, panels, parts[0].is_integer


class KernelWeights(PackedSteps):
    """A whole decoder, packed, with what its `Program` says of a pass."""

    def __init__(self, decoder: Decoder, quantization: str | None) -> None:
        program, per_layer = Program(decoder), decoder.layer_embeddings
        embeddings = [decoder.embedding, *([per_layer.embedding] if per_layer else [])]
        super().__init__(program.steps, embeddings, quantization)
        self.embedding = self.embeddings[0]
        self.layer_embedding = self.embeddings[1] if per_layer else None
        self.layer_embedding_scale = program.layer_embedding_scale
        self.widths, self.state_size = program.widths, program.state_size
        self.thread_bytes, self.ropes = program.thread_bytes, program.ropes
        self.caches, self.layer_ends = list(program.caches.values()), program.layer_ends
        # Whether some layers attend only for the rows that need logits.
        self.attends_for_wanted = any(
            step.is_for_wanted and step.kernel is attention_step.attend for step in program.steps
        )
