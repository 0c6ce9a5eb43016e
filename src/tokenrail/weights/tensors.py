"""A checkpoint's tensors, which a loader takes out one by one."""

from collections.abc import Mapping

import numpy as np

from tokenrail.weights.decoder import Linear, Malformed
from tokenrail.weights.stored import Stored


class Tensors:
    """A checkpoint's tensors by name. The kernels read by address, so every shape is checked.

    A tensor that a loader leaves over stands for a step that the description lacks.
    """

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._left = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def kind_of(self, name: str) -> str | None:
        return self._left[name].kind if name in self._left else None

    def take(self, name: str, *shape: int | None) -> Stored:
        """Remove a tensor and return it, if it has that shape. A size of None may be any."""
        if name not in self._left:
            raise Malformed(f"it has no tensor {name}")
        found = self._left.pop(name)
        sizes = zip(found.shape, shape, strict=False)
        if len(found.shape) != len(shape) or any(not a or b not in (a, None) for a, b in sizes):
            raise Malformed(f"its tensor {name} has the shape {found.shape}, and not {shape}")
        return found

    def vector(self, name: str, size: int) -> np.ndarray:
        return self.take(name, size).floats()

    def linear(self, name: str, outputs: int, inputs: int | None) -> Linear:
        bias = self.vector(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Linear(self.take(f"{name}.weight", outputs, inputs), bias)

    def stack(self, weight: str, bias: str, count: int, *shape: int | None) -> list[Linear]:
        """Take the linear layers of `count` experts out of one tensor, and any of their biases."""
        weights = self.take(weight, count, *shape)
        if bias not in self:
            return list(map(Linear, weights.matrices()))
        biases = self.take(bias, count, weights.shape[1]).floats()
        return list(map(Linear, weights.matrices(), biases))

    def discard(self, *prefixes: str) -> None:
        """Leave out tensors that take no part in the model's logits."""
        for name in [name for name in self._left if name.startswith(prefixes)]:
            del self._left[name]

    def require_all_taken(self) -> None:
        for name in self._left:
            raise Malformed(f"the kernels have no use for its tensor {name}")
