"""Turn a described decoder into the steps of a forward pass on the CPU kernels."""

from typing import Any, Literal, NamedTuple

import numpy as np

from tokenrail.kernels.cpu import attention, attention_step, experts, matmul, recurrent, row_steps
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.matmul import ADD, STORE
from tokenrail.kernels.cpu.steps import (
    BUFFERS,
    EXPERT_OUTPUTS,
    HIDDEN,
    LOGITS,
    NORMED,
    PER_LAYER,
    PROJECTED,
    ROUNDED,
    SPARE,
    Kernel,
)
from tokenrail.weights.decoder import (
    Attention,
    Convolution,
    Decoder,
    GatedDelta,
    Heads,
    Layer,
    LayerEmbeddings,
    LayerInput,
    Linear,
    Mixture,
    Mlp,
    ShortConvolution,
)

_GATINGS = {
    "silu": matmul.SILU_GATED,
    "gelu_tanh": matmul.GELU_GATED,
    "clamped_swiglu": matmul.CLAMPED_GATED,
}
# A layer's own embedding and the projection of the first one are added with this weight each.
_EMBEDDING_SHARE = 0.5**0.5


class Product(NamedTuple):
    """Linear layers of the same inputs, as one matrix in which each begins a new panel."""

    linears: list[Linear]
    # What `quantization` does to it depends on this.
    role: Literal["layer", "head", "router"] = "layer"
    # Whether the layers take turns panel by panel, as a gate and `up` do.
    alternates: bool = False

    @property
    def columns(self) -> list[int]:
        """Where each layer's outputs begin, and where the last one's end."""
        panels = [-(-each.weight.shape[0] // PANEL) for each in self.linears]
        return (np.cumsum([0, *panels]) * PANEL).tolist()


class Step(NamedTuple):
    kernel: Kernel
    # Numbers, arrays of floats, products and lists of products. What is None or left out is 0.
    settings: dict[str, Any]
    # Whether it runs only on the rows that need logits.
    is_for_wanted: bool


def _products_of(mlp: Mlp) -> list[Product]:
    return [Product([mlp.gate, mlp.up], alternates=True), Product([mlp.down])]


class Program:
    """The steps of a decoder's forward pass, and the memory that they need.

    A pass starts with the tokens' embeddings in `HIDDEN`, and those of the layers in `PER_LAYER`.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.steps: list[Step] = []
        # How many steps lead to the output of each layer that runs on all rows.
        self.layer_ends: list[int] = []
        # The floats of a row of each buffer, and of one sequence's recurrent state.
        self.widths = [0 for _ in BUFFERS]
        self.state_size = 0
        self.thread_bytes = matmul.TILE_BYTES
        # The heads of each KV cache, by the layer that fills it.
        self.caches: dict[int, Heads] = {}
        self.ropes = list(dict.fromkeys(each.rope for each in decoder.attentions if each.rope))
        self.layer_embedding_scale = 0.0
        self._decoder, self._hidden = decoder, decoder.hidden_size
        self._gating, self._is_for_wanted = _GATINGS[decoder.activation], False
        self._reserve(HIDDEN, self._hidden)
        if decoder.layer_embeddings:
            self._layer_embeddings(decoder.layer_embeddings)
        last = max(index for index, layer in enumerate(decoder.layers) if _remembers(layer))
        for index, layer in enumerate(decoder.layers):
            self._layer(index, layer, is_last_to_remember=index == last)
            if index < last:
                self.layer_ends.append(len(self.steps))
        self._norm(HIDDEN, decoder.final_norm, NORMED)
        self._multiply(NORMED, Product([decoder.head], "head"), LOGITS)

    def _add(self, kernel: Kernel, **settings: Any) -> None:
        self.steps.append(Step(kernel, settings, self._is_for_wanted))

    def _reserve(self, buffer: int, width: int) -> None:
        self.widths[buffer] = max(self.widths[buffer], width)

    def _norm(
        self, source: int, weight: np.ndarray, out: int, mode: int = STORE, **settings: Any
    ) -> None:
        usual = {"size": len(weight), "vectors": 1, "epsilon": self._decoder.epsilon}
        self._reserve(out, len(weight))
        self._add(
            row_steps.normalise,
            source=source,
            weight=weight,
            out=out,
            mode=mode,
            **usual | settings,
        )

    def _multiply(self, source: int, product: Product, out: int, mode: int = STORE) -> None:
        for buffer in (source, ROUNDED):
            self._reserve(buffer, product.linears[0].weight.shape[1])
        self._reserve(out, product.columns[-1])
        self._add(row_steps.multiply, source=source, matrix=product, out=out, mode=mode)

    def _add_to_hidden(self, source: int, linear: Linear, norm: np.ndarray | None) -> None:
        """Add a product to the residual stream, after a norm if there is one."""
        if norm is None:
            self._multiply(source, Product([linear]), HIDDEN, ADD)
        else:
            self._multiply(source, Product([linear]), SPARE)
            self._norm(SPARE, norm, HIDDEN, ADD)

    def _layer_embeddings(self, embeddings: LayerEmbeddings) -> None:
        self.layer_embedding_scale = len(embeddings.norm) ** 0.5 * _EMBEDDING_SHARE
        self._reserve(PER_LAYER, embeddings.embedding.shape[1])
        self._multiply(HIDDEN, Product([embeddings.projection], "head"), PROJECTED)
        # To divide the projection by the root of the hidden size changes only the norm's epsilon.
        epsilon, count = self._decoder.epsilon * self._hidden, len(self._decoder.layers)
        weight = embeddings.norm * _EMBEDDING_SHARE
        self._norm(PROJECTED, weight, PER_LAYER, ADD, vectors=count, epsilon=epsilon)

    def _layer(self, index: int, layer: Layer, is_last_to_remember: bool) -> None:
        self._norm(HIDDEN, layer.mixer_norm, NORMED)
        if isinstance(mixer := layer.mixer, Attention):
            self._attention(mixer)
        elif isinstance(mixer, ShortConvolution):
            self._multiply(NORMED, projection := Product([mixer.projection]), PROJECTED)
            self._convolution(mixer.convolution, projection, NORMED, is_gated=True)
        else:
            self._gated_delta(mixer)
        if is_last_to_remember:
            # The other tokens have left all that is needed of them in the caches.
            self._is_for_wanted = True
            self._add(row_steps.keep_wanted, buffer=HIDDEN, size=self._hidden)
            self._add(row_steps.keep_wanted, buffer=NORMED, size=mixer.output.weight.shape[1])
            if self.widths[PER_LAYER]:
                self._add(row_steps.keep_wanted, buffer=PER_LAYER, size=self.widths[PER_LAYER])
        self._add_to_hidden(NORMED, mixer.output, layer.after_mixer_norm)
        self._feed_forward(layer)
        if layer.layer_input:
            self._layer_input(index, layer.layer_input)
        if layer.output_scale != 1:
            self._add(row_steps.scale, buffer=HIDDEN, size=self._hidden, factor=layer.output_scale)

    def _attention(self, mixer: Attention) -> None:
        heads, parts = mixer.heads, (mixer.query, mixer.key, mixer.value, mixer.gate)
        self._multiply(NORMED, product := Product([each for each in parts if each]), PROJECTED)
        self.caches.setdefault(mixer.cache_of, heads)
        self.thread_bytes = max(self.thread_bytes, attention.scratch_bytes(heads.size))
        self._add(
            attention_step.attend,
            query_heads=heads.query_heads,
            key_heads=heads.key_heads,
            head_size=heads.size,
            query_norm=mixer.query_norm,
            key_norm=mixer.key_norm,
            value_norm=mixer.value_norm,
            window=min(mixer.window or attention.NO_WINDOW, attention.NO_WINDOW),
            sinks=mixer.sinks,
            width=product.columns[-1],
            cache=list(self.caches).index(mixer.cache_of),
            fills_cache=mixer.key is not None,
            gate_column=product.columns[-2] if mixer.gate else 0,
            rope=self.ropes.index(mixer.rope) if mixer.rope else 0,
            rotary_dim=2 * len(mixer.rope.frequencies) if mixer.rope else 0,
            epsilon=self._decoder.epsilon,
            scale=self._decoder.attention_scale,
        )

    def _new_state(self, size: int) -> int:
        """Add so many floats to a sequence's state, and return where they begin."""
        self.state_size += size
        return self.state_size - size

    def _convolution(self, found: Convolution, source: Product, out: int, is_gated: bool) -> None:
        channels, length = found.taps.shape
        self._reserve(out, channels)
        self._add(
            recurrent.convolve,
            channels=channels,
            length=length,
            taps=found.taps.T,
            bias=np.zeros(channels) if found.bias is None else found.bias,
            is_gated=is_gated,
            out=out,
            state=self._new_state(max(length - 1, 1) * channels),
            width=source.columns[-1],
        )

    def _gated_delta(self, mixer: GatedDelta) -> None:
        heads = mixer.heads
        product = Product([mixer.query_key_value, mixer.gate, mixer.beta, mixer.alpha])
        self._multiply(NORMED, product, PROJECTED)
        self._convolution(mixer.convolution, product, SPARE, is_gated=False)
        needed = recurrent.scratch_bytes(heads.key_size, heads.value_size)
        self.thread_bytes = max(self.thread_bytes, needed)
        _, gate, beta, alpha, width = product.columns
        self._add(
            recurrent.gated_delta,
            **heads._asdict(),
            cycles_keys=mixer.cycles_keys,
            decay_rates=mixer.decay_rates,
            decay_bias=mixer.decay_bias,
            norm=mixer.norm,
            state=self._new_state(heads.key_size * heads.values),
            width=width,
            gate_column=gate,
            beta_column=beta,
            alpha_column=alpha,
            epsilon=self._decoder.epsilon,
        )

    def _feed_forward(self, layer: Layer) -> None:
        self._norm(HIDDEN, layer.mlp_norm, NORMED)
        mlp, mixture = layer.mlp, layer.mixture
        if mlp:
            self._multiply(NORMED, _products_of(mlp)[0], PROJECTED, self._gating)
        if mlp and mixture and (beside := mixture.beside):
            assert layer.after_mlp_norm is not None
            self._multiply(PROJECTED, Product([mlp.down]), SPARE)
            self._norm(SPARE, beside.after_dense_norm, SPARE)
            self._norm(HIDDEN, beside.router_norm, NORMED)
            router = self._route(mixture)
            self._norm(HIDDEN, beside.experts_norm, NORMED)
            self._experts(mixture, router, NORMED, STORE)
            self._norm(NORMED, beside.after_experts_norm, SPARE, ADD)
            self._norm(SPARE, layer.after_mlp_norm, HIDDEN, ADD)
        elif mixture:
            self._experts(mixture, self._route(mixture), HIDDEN, ADD)
        elif mlp:
            self._add_to_hidden(PROJECTED, mlp.down, layer.after_mlp_norm)

    def _route(self, mixture: Mixture) -> Product:
        shared = [mixture.shared[0]] if mixture.shared else []
        self._multiply(NORMED, router := Product([mixture.router, *shared], "router"), PROJECTED)
        return router

    def _experts(self, mixture: Mixture, router: Product, out: int, mode: int) -> None:
        routing, shared = mixture.routing, [mixture.shared[1]] if mixture.shared else []
        mlps = mixture.experts + shared
        widest = max(self._hidden, *(each.width for each in mlps))
        self._reserve(EXPERT_OUTPUTS, (routing.active + len(shared)) * self._hidden)
        self.thread_bytes = max(self.thread_bytes, experts.scratch_bytes(widest))
        self._add(
            experts.run_experts,
            count=routing.experts,
            active=routing.active,
            matrices=[product for each in mlps for product in _products_of(each)],
            hidden=self._hidden,
            widest=widest,
            gating=self._gating,
            out=out,
            mode=mode,
            width=router.columns[-1],
            shared_column=router.columns[1] if shared else 0,
            uses_sigmoid=mixture.uses_sigmoid,
            normalises=routing.normalises,
            biases=mixture.biases,
            factors=mixture.factors * routing.factor,
        )

    def _layer_input(self, index: int, found: LayerInput) -> None:
        size, width = found.gate.weight.shape[0], self.widths[PER_LAYER]
        self._multiply(HIDDEN, Product([found.gate]), PROJECTED)
        settings = {"size": size, "column": index * size, "width": width, "gating": self._gating}
        self._add(row_steps.gate_layer_input, buffer=PROJECTED, **settings)
        self._add_to_hidden(PROJECTED, found.output, found.norm)


def _remembers(layer: Layer) -> bool:
    """Whether the layer keeps anything of a token for later ones."""
    return not isinstance(layer.mixer, Attention) or layer.mixer.key is not None
