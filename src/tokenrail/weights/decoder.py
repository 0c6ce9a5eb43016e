"""A decoder, as the loaders describe it and the CPU kernels compute it."""

import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tokenrail.errors import Unsuited
from tokenrail.weights.stored import Stored

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]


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

    def picked(self, outputs: np.ndarray) -> "Linear":
        """The layer with only those outputs, in that order."""
        bias = None if self.bias is None else self.bias[outputs]
        return Linear(self.weight.picked(outputs), bias)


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


class Heads(NamedTuple):
    """The heads of an attention layer."""

    query_heads: int
    key_heads: int
    size: int

    @property
    def queries(self) -> int:
        return self.query_heads * self.size

    @property
    def keys(self) -> int:
        return self.key_heads * self.size


@dataclass(kw_only=True)
class Attention:
    heads: Heads
    query: Linear
    # Both are None in a layer that attends to the cache of the layer `cache_of`.
    key: Linear | None
    value: Linear | None
    cache_of: int
    query_norm: np.ndarray | None
    key_norm: np.ndarray | None
    value_norm: np.ndarray | None
    rope: Rope | None
    # How many tokens a token sees, itself included.
    window: int | None
    # For each head, a score that takes weight but has no value.
    sinks: np.ndarray | None
    # Its sigmoid multiplies what goes into `output`.
    gate: Linear | None
    output: Linear


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself."""

    # `[channels, length]`, with the weight of the latest token last.
    taps: np.ndarray
    bias: np.ndarray | None


@dataclass(kw_only=True)
class ShortConvolution:
    """LFM2's mixer. `projection` gives an input gate, an output gate and the inputs."""

    projection: Linear
    convolution: Convolution
    output: Linear


class DeltaHeads(NamedTuple):
    """The heads of a gated delta layer. Queries have the heads of the keys."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size


@dataclass(kw_only=True)
class GatedDelta:
    """Qwen3.5's mixer: linear attention, with a matrix for each head as its state."""

    heads: DeltaHeads
    # Whether value heads take the key heads in turn, as in GGUF, or neighbours share one.
    cycles_keys: bool
    query_key_value: Linear
    convolution: Convolution
    beta: Linear
    # A state decays by `exp(decay_rates * softplus(alpha + decay_bias))` at each token.
    alpha: Linear
    decay_rates: np.ndarray
    decay_bias: np.ndarray
    norm: np.ndarray
    gate: Linear
    output: Linear


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear

    @property
    def width(self) -> int:
        return self.gate.weight.shape[0]


class Routing(NamedTuple):
    """How a mixture chooses among its experts."""

    experts: int
    active: int
    # Whether the weights of the chosen experts are made to add up to 1.
    normalises: bool = True
    factor: float = 1.0


class Beside(NamedTuple):
    """The norms of a mixture that stands beside an MLP, as Gemma 4's does."""

    router_norm: np.ndarray
    experts_norm: np.ndarray
    after_dense_norm: np.ndarray
    after_experts_norm: np.ndarray


@dataclass(kw_only=True)
class Mixture:
    routing: Routing
    router: Linear
    uses_sigmoid: bool
    experts: list[Mlp]
    # For each expert: what is added to its score in the choice, and what multiplies its weight.
    biases: np.ndarray
    factors: np.ndarray
    # An expert for all tokens, after the one output whose sigmoid is its weight.
    shared: tuple[Linear, Mlp] | None
    beside: Beside | None


class LayerInput(NamedTuple):
    """How a layer takes in its own part of the `LayerEmbeddings`."""

    gate: Linear
    output: Linear
    norm: np.ndarray


class LayerEmbeddings(NamedTuple):
    """Gemma 4's small embedding for each layer, which is mixed with a projection of the first."""

    embedding: Stored
    projection: Linear
    norm: np.ndarray


@dataclass(kw_only=True)
class Layer:
    """One decoder layer. A norm is the weights of an RMS norm, with any 1 already added."""

    mixer_norm: np.ndarray
    # What lets the tokens see each other.
    mixer: Attention | ShortConvolution | GatedDelta
    after_mixer_norm: np.ndarray | None
    mlp_norm: np.ndarray
    mlp: Mlp | None
    mixture: Mixture | None
    after_mlp_norm: np.ndarray | None
    layer_input: LayerInput | None
    output_scale: float


@dataclass(kw_only=True)
class Decoder:
    # For the log.
    name: str
    hidden_size: int
    embedding: Stored
    embedding_scale: float
    layer_embeddings: LayerEmbeddings | None
    layers: list[Layer]
    final_norm: np.ndarray
    # Its weight is `embedding` itself if the two are tied.
    head: Linear
    activation: Activation
    epsilon: float
    attention_scale: float
    logit_cap: float | None
    context: int
    stop_ids: list[int]
    # What a draft's config may say of how many tokens it guesses.
    n_predict: int | None = None

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def fold_multipliers(self, embedding: float, residual: float, logits_divisor: float) -> None:
        """Take in Granite's factors, with no change to any matrix.

        A norm undoes any factor on its input. So in place of multiplying what each layer adds by
        `residual`, the embedding is divided by it, and epsilon by its square.
        """
        self.embedding_scale *= embedding / residual
        self.epsilon /= residual**2
        self.final_norm = self.final_norm / np.float32(logits_divisor)
