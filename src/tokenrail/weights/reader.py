"""Build a decoder's description from its tensors and its row of traits, for either format."""

import abc
from typing import NamedTuple

import numpy as np

from tokenrail.errors import Unsuited
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.simd import LANES
from tokenrail.weights.decoder import (
    Activation,
    Attention,
    Beside,
    Convolution,
    Decoder,
    DeltaHeads,
    GatedDelta,
    Heads,
    Layer,
    LayerEmbeddings,
    LayerInput,
    Linear,
    Malformed,
    Mixture,
    Mlp,
    Rope,
    Routing,
    ShortConvolution,
)
from tokenrail.weights.tensor_names import Names
from tokenrail.weights.tensors import Tensors

# One layer's tensor names, by their roles.
Roles = dict[str, str]


class Settings(NamedTuple):
    """What a config or a GGUF file's header says of the whole model."""

    name: str
    vocab_size: int | None
    hidden_size: int
    layer_count: int
    activation: Activation
    epsilon: float
    attention_scale: float
    logit_cap: float | None
    context: int
    # Granite's factors on the embedding and the residuals, and its divisor of the logits.
    multipliers: tuple[float, float, float] | None
    delta_heads: DeltaHeads | None
    # So many of the last layers have no KV cache of their own.
    sharing_layers: int
    layer_input_size: int


class AttentionSettings(NamedTuple):
    heads: Heads
    rope: Rope | None
    window: int | None
    # Whether the values may come from the keys' matrix.
    values_are_keys: bool


def _require_fit(*widths: int, head_sizes: tuple[int, ...] = ()) -> None:
    if any(width % PANEL for width in widths) or any(size % LANES for size in head_sizes):
        raise Unsuited(
            f"its sizes are not multiples of {PANEL}, with heads of a multiple of {LANES}"
        )


def _require_even_shares(heads: int, key_heads: int) -> None:
    if min(heads, key_heads) < 1 or heads % key_heads:
        raise Unsuited("its heads do not share its keys evenly")


class Reader(abc.ABC):
    """Takes the tensors out by their roles. A subclass knows one format's settings and layouts."""

    def __init__(self, tensors: Tensors, names: Names, settings: Settings) -> None:
        self._tensors, self._names, self._settings = tensors, names, settings
        self._traits, self._hidden = names.traits, settings.hidden_size
        self._norm_offset = 0 if names.is_gguf else names.traits.norm_offset

    @abc.abstractmethod
    def _attention_settings(self, index: int) -> AttentionSettings | None:
        """None for a layer that has no attention."""

    @abc.abstractmethod
    def _routing(self, index: int) -> Routing | None:
        """None for a layer that has no experts."""

    @abc.abstractmethod
    def _experts(self, prefix: str, count: int) -> list[Mlp]:
        """Take a layer's experts, whose tensors' names begin with `prefix`."""

    @abc.abstractmethod
    def _taps(self, name: str, channels: int) -> np.ndarray:
        """Take a convolution's weights, as `[channels, length]`."""

    def _shared_router(self, name: str) -> Linear:
        return self._tensors.linear(name, 1, self._hidden)

    def _decay_rates(self, name: str, heads: int) -> np.ndarray:
        return self._tensors.vector(name, heads)

    def decoder(self) -> Decoder:
        settings, tensors, roles = self._settings, self._tensors, self._names.of_model()
        _require_fit(self._hidden, settings.layer_input_size)
        embedding = tensors.take(f"{roles['embedding']}.weight", settings.vocab_size, self._hidden)
        is_tied = self._names.is_gguf and f"{roles['head']}.weight" not in tensors
        layers: list[Layer] = []
        for index in range(settings.layer_count):
            layers.append(self._layer(index, layers))
        decoder = Decoder(
            name=settings.name,
            hidden_size=self._hidden,
            embedding=embedding,
            embedding_scale=self._hidden**0.5 if self._traits.scales_embedding else 1.0,
            layer_embeddings=self._layer_embeddings(roles, embedding.shape[0]),
            layers=layers,
            final_norm=self._norm(roles["final_norm"]),
            head=Linear(embedding) if is_tied else tensors.linear(roles["head"], *embedding.shape),
            activation=settings.activation,
            epsilon=settings.epsilon,
            attention_scale=settings.attention_scale,
            logit_cap=settings.logit_cap,
            context=settings.context,
            stop_ids=[],
        )
        if settings.multipliers:
            decoder.fold_multipliers(*settings.multipliers)
        tensors.require_all_taken()
        return decoder

    def _norm(self, name: str, size: int = 0) -> np.ndarray:
        return self._tensors.vector(f"{name}.weight", size or self._hidden) + self._norm_offset

    def _linears(self, roles: Roles, joined: str, **widths: int) -> list[Linear]:
        """Take linear layers of the hidden state, which may be one matrix of the role `joined`."""
        tensors = self._tensors
        if f"{roles[joined]}.weight" in tensors:
            whole = tensors.linear(roles[joined], sum(widths.values()), self._hidden)
            return whole.split(*widths.values())
        return [tensors.linear(roles[role], width, self._hidden) for role, width in widths.items()]

    def _layer_embeddings(self, roles: Roles, vocab_size: int) -> LayerEmbeddings | None:
        if not (size := self._settings.layer_input_size):
            return None
        width = size * self._settings.layer_count
        return LayerEmbeddings(
            self._tensors.take(f"{roles['layer_embeddings']}.weight", vocab_size, width),
            self._tensors.linear(roles["layer_projection"], width, self._hidden),
            self._norm(roles["layer_projection_norm"], size),
        )

    def _layer(self, index: int, earlier: list[Layer]) -> Layer:
        roles, traits, tensors = self._names.of_layer(index), self._traits, self._tensors
        mixer: Attention | ShortConvolution | GatedDelta
        if attention := self._attention_settings(index):
            mixer = self._attention(roles, attention, earlier)
        elif self._settings.delta_heads:
            mixer = self._gated_delta(roles, self._settings.delta_heads)
        else:
            mixer = self._short_convolution(roles)
        routing = self._routing(index)
        mixture = self._mixture(roles, routing) if routing else None
        has_post_norms, output_scale, layer_input = traits.has_post_norms, 1.0, None
        if traits.has_layer_extras and roles["output_scale"] in tensors:
            output_scale = float(tensors.vector(roles["output_scale"], 1)[0])
        if size := self._settings.layer_input_size:
            layer_input = LayerInput(
                tensors.linear(roles["layer_input_gate"], size, self._hidden),
                tensors.linear(roles["layer_input_output"], self._hidden, size),
                self._norm(roles["layer_input_norm"]),
            )
        return Layer(
            mixer_norm=self._norm(roles["mixer_norm"]),
            mixer=mixer,
            after_mixer_norm=self._norm(roles["after_mixer_norm"]) if has_post_norms else None,
            mlp_norm=self._norm(roles["mlp_norm"]),
            mlp=self._mlp(roles) if not mixture or mixture.beside else None,
            mixture=mixture,
            after_mlp_norm=self._norm(roles["after_mlp_norm"]) if has_post_norms else None,
            layer_input=layer_input,
            output_scale=output_scale,
        )

    def _attention(
        self, roles: Roles, settings: AttentionSettings, earlier: list[Layer]
    ) -> Attention:
        traits, tensors, heads = self._traits, self._tensors, settings.heads
        _require_fit(heads.queries, heads.keys, head_sizes=(heads.size,))
        _require_even_shares(heads.query_heads, heads.key_heads)
        widths = {"query": heads.queries * (2 if traits.gates_attention else 1)}
        cache_of = self._cache_of(settings, earlier)
        if has_cache := cache_of == len(earlier):
            widths["key"] = heads.keys
            if not settings.values_are_keys:
                widths["value"] = heads.keys
        else:
            # Some checkpoints have them all the same.
            tensors.discard(*(f"{roles[role]}." for role in ("key", "value", "key_norm")))
        query, *cached = self._linears(roles, "query_key_value", **widths)
        gate = None
        if traits.gates_attention:
            outputs = np.arange(2 * heads.queries).reshape(-1, 2, heads.size)
            query, gate = query.picked(outputs[:, 0].ravel()), query.picked(outputs[:, 1].ravel())
        has_norms = traits.has_head_norms
        return Attention(
            heads=heads,
            query=query,
            key=cached[0] if has_cache else None,
            value=cached[-1] if has_cache else None,
            cache_of=cache_of,
            query_norm=self._norm(roles["query_norm"], heads.size) if has_norms else None,
            key_norm=self._norm(roles["key_norm"], heads.size) if has_norms and has_cache else None,
            value_norm=np.ones(heads.size, np.float32) if traits.normalises_values else None,
            rope=settings.rope,
            window=settings.window,
            sinks=tensors.vector(roles["sinks"], heads.query_heads) if traits.has_sinks else None,
            gate=gate,
            output=tensors.linear(roles["output"], self._hidden, heads.queries),
        )

    def _cache_of(self, settings: AttentionSettings, earlier: list[Layer]) -> int:
        """The layer whose KV cache the next one uses: itself, or the last like it that has one."""
        if len(earlier) < self._settings.layer_count - self._settings.sharing_layers:
            return len(earlier)
        for mixer in reversed([layer.mixer for layer in earlier]):
            if isinstance(mixer, Attention) and mixer.window == settings.window:
                if mixer.heads == settings.heads:
                    return mixer.cache_of
                break
        raise Malformed(f"no layer has the keys that its layer {len(earlier)} shares")

    def _convolution(self, name: str, channels: int) -> Convolution:
        has_bias = f"{name}.bias" in self._tensors
        bias = self._tensors.vector(f"{name}.bias", channels) if has_bias else None
        return Convolution(self._taps(f"{name}.weight", channels), bias)

    def _short_convolution(self, roles: Roles) -> ShortConvolution:
        tensors, hidden = self._tensors, self._hidden
        return ShortConvolution(
            projection=tensors.linear(roles["convolution_input"], 3 * hidden, hidden),
            convolution=self._convolution(roles["convolution"], hidden),
            output=tensors.linear(roles["convolution_output"], hidden, hidden),
        )

    def _gated_delta(self, roles: Roles, heads: DeltaHeads) -> GatedDelta:
        _require_fit(2 * heads.keys, heads.values, head_sizes=(heads.key_size, heads.value_size))
        _require_even_shares(heads.value_heads, heads.key_heads)
        channels, count = 2 * heads.keys + heads.values, heads.value_heads
        inputs, gate = self._linears(
            roles, "delta_input_and_gate", delta_input=channels, delta_gate=heads.values
        )
        beta, alpha = self._linears(roles, "beta_and_alpha", beta=count, alpha=count)
        return GatedDelta(
            heads=heads,
            cycles_keys=self._names.is_gguf,
            query_key_value=inputs,
            convolution=self._convolution(roles["delta_convolution"], channels),
            beta=beta,
            alpha=alpha,
            decay_rates=self._decay_rates(roles["decay_rates"], count),
            decay_bias=self._tensors.vector(roles["decay_bias"], count),
            # Unlike the model's other norms, it has no offset.
            norm=self._tensors.vector(f"{roles['delta_norm']}.weight", heads.value_size),
            gate=gate,
            output=self._tensors.linear(roles["delta_output"], self._hidden, heads.values),
        )

    def _mlp(self, roles: Roles) -> Mlp:
        if not self._traits.joins_projections:
            return self._named_mlp(roles["gate"], roles["up"], roles["down"])
        down = self._tensors.linear(roles["down"], self._hidden, None)
        _require_fit(width := down.weight.shape[1])
        gate, up = self._linears(roles, "gate_and_up", gate=width, up=width)
        return Mlp(gate, up, down)

    def _named_mlp(self, gate: str, up: str, down: str) -> Mlp:
        linear, hidden = self._tensors.linear, self._hidden
        last = linear(down, hidden, None)
        _require_fit(width := last.weight.shape[1])
        return Mlp(linear(gate, width, hidden), linear(up, width, hidden), last)

    def _mixture(self, roles: Roles, routing: Routing) -> Mixture:
        traits, tensors, count = self._traits, self._tensors, routing.experts
        if not 1 <= routing.active <= count:
            raise Malformed(f"it uses {routing.active} of its {count} experts")
        router = tensors.linear(roles["router"], count, self._hidden)
        experts = self._experts(roles["experts"], count)
        _require_fit(*(each.width for each in experts))
        biases, factors = np.zeros(count, np.float32), np.ones(count, np.float32)
        shared = beside = None
        if traits.routes_by_sigmoid and roles["expert_biases"] in tensors:
            biases = tensors.vector(roles["expert_biases"], count)
        if traits.has_shared_expert:
            mlp = self._named_mlp(roles["shared_gate"], roles["shared_up"], roles["shared_down"])
            shared = self._shared_router(roles["shared_router"]), mlp
        if traits.has_layer_extras:
            factors = tensors.vector(roles["expert_factors"], count)
            scale = tensors.vector(roles["router_scale"], self._hidden) * self._hidden**-0.5
            beside = Beside(scale, *(self._norm(roles[role]) for role in Beside._fields[1:]))
        return Mixture(
            routing=routing,
            router=router,
            uses_sigmoid=traits.routes_by_sigmoid,
            experts=experts,
            biases=biases,
            factors=factors,
            shared=shared,
            beside=beside,
        )
