"""A decoder of Llama's kind, as the loaders describe it and the CPU kernels compute it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tokenrail.errors import Unsuited
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.weights.stored import Stored

# The numbers of a head that the kernels take at a time.
_HEAD_MULTIPLE = 16


class Malformed(Unsuited):
    """The tensors are not those that the model's settings call for."""


class Linear(NamedTuple):
    weight: Stored
    bias: np.ndarray | None = None

    def split(self, *counts: int) -> list["Linear"]:
        """Split it into layers with so many outputs each."""
        firsts = np.cumsum([0, *counts]).tolist()
        return [
            Linear(
                self.weight.rows(at, count), None if self.bias is None else self.bias[at:][:count]
            )
            for at, count in zip(firsts, counts, strict=False)
        ]


@dataclass(eq=False)
class Rope:
    """A rotary position embedding.

    Number `i` of a head is rotated with number `i + len(frequencies)`. Any after those stay.
    """

    frequencies: np.ndarray
    scale: float = 1.0
    # With LongRoPE, a sequence of more tokens than this has other frequencies for all of them.
    short_up_to: int = sys.maxsize
    long_frequencies: np.ndarray | None = None


def plain_frequencies(base: float, rotary_dim: int) -> np.ndarray:
    return (base ** -(np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)


@dataclass(kw_only=True)
class Layer:
    """One decoder layer. A norm is the weights of an RMS norm, with any 1 already added."""

    attention_norm: np.ndarray
    query: Linear
    key: Linear
    value: Linear
    query_norm: np.ndarray | None
    key_norm: np.ndarray | None
    rope: Rope | None
    # How many tokens a token sees, itself included.
    window: int | None
    output: Linear
    after_attention_norm: np.ndarray | None
    mlp_norm: np.ndarray
    gate: Linear
    up: Linear
    down: Linear
    after_mlp_norm: np.ndarray | None


class Sizes(NamedTuple):
    hidden: int
    inner: int
    query_heads: int
    key_heads: int
    head: int

    @property
    def queries(self) -> int:
        return self.query_heads * self.head

    @property
    def keys(self) -> int:
        return self.key_heads * self.head

    def require_fit(self) -> None:
        widths = (self.hidden, self.inner, self.queries, self.keys)
        if self.head % _HEAD_MULTIPLE or any(width % PANEL for width in widths):
            raise Unsuited(
                f"its sizes are not multiples of {PANEL}, with heads of a multiple of "
                f"{_HEAD_MULTIPLE}"
            )
        if min(self) < 1 or self.query_heads % self.key_heads:
            raise Unsuited("its heads do not share its keys evenly")


@dataclass(kw_only=True)
class Decoder:
    # For the log.
    name: str
    sizes: Sizes
    embedding: Stored
    embedding_scale: float
    layers: list[Layer]
    final_norm: np.ndarray
    # Its weight is `embedding` itself if the two are tied.
    head: Linear
    activation: Literal["silu", "gelu_tanh"]
    epsilon: float
    attention_scale: float
    logit_cap: float | None
    context: int
    stop_ids: list[int]
    # What a draft's config may say of how many tokens it guesses.
    n_predict: int | None = None

    def fold_multipliers(self, embedding: float, residual: float, logits_divisor: float) -> None:
        """Take in Granite's factors, with no change to any matrix.

        A norm undoes any factor on its input. So in place of multiplying what each layer adds by
        `residual`, the embedding is divided by it, and epsilon by its square.
        """
        self.embedding_scale *= embedding / residual
        self.epsilon /= residual**2
        self.final_norm = self.final_norm / np.float32(logits_divisor)


class Tensors:
    """A checkpoint's tensors by name. The kernels read by address, so every shape is checked.

    A tensor that a loader leaves over stands for a step that the description lacks.
    """

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._left = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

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

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.vector(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Linear(self.take(f"{name}.weight", outputs, inputs), bias)

    def require_all_taken(self) -> None:
        for name in self._left:
            raise Malformed(f"the kernels have no use for its tensor {name}")
