"""Describe the decoder of a GGUF file. What the file leaves unsaid is as in llama.cpp."""

from typing import Any

import numpy as np

from tokenrail.checkpoint.gguf_file import GgufFile, TensorPlace
from tokenrail.errors import ConfigError, Unsuited
from tokenrail.weights import from_transformers
from tokenrail.weights.architectures import ARCHITECTURES, Architecture, model_type_of
from tokenrail.weights.decoder import (
    Decoder,
    Layer,
    Linear,
    Rope,
    Sizes,
    Tensors,
    plain_frequencies,
)
from tokenrail.weights.stored import Stored, in_file

_GEMMA_27B_LAYERS = 62
_NUMBER = int | float


def read_gguf(file: GgufFile) -> Decoder:
    if (model_type := model_type_of(file.architecture)) is None:
        raise Unsuited(f"its architecture is {file.architecture}")
    if file.settings.get(f"{file.architecture}.expert_count"):
        raise Unsuited("it is a mixture of experts")
    return _Reader(file, ARCHITECTURES[model_type]).decoder()


def has_scaled_rope(file: GgufFile) -> bool:
    prefix = f"{file.architecture}.rope."
    factors = (file.settings.get(prefix + key) for key in ("scaling.factor", "scale_linear"))
    has_factor = any(factor not in (None, 0, 1) for factor in factors)
    return has_factor or any("rope_f" in name for name in file.tensors)


def _stored(name: str, place: TensorPlace) -> Stored:
    stored = in_file(*place)
    try:
        stored.floats(0, min(place.shape[0], 1))
    except (NotImplementedError, ValueError, ZeroDivisionError):
        raise ConfigError(
            f"{place.path} has the tensor {name} as {place.kind}, which is not supported. Use a "
            "file of another type, such as Q4_K_M or Q8_0."
        ) from None
    return stored


class _Reader:
    def __init__(self, file: GgufFile, traits: Architecture) -> None:
        self._file, self._traits = file, traits
        self._tensors = Tensors({name: _stored(name, at) for name, at in file.tensors.items()})
        hidden, heads = self._size("embedding_length"), self._size("attention.head_count")
        self._sizes = Sizes(
            hidden,
            self._size("feed_forward_length"),
            heads,
            self._size("attention.head_count_kv", heads),
            self._size("attention.key_length", hidden // heads),
        )
        self._sizes.require_fit()
        self._rotary_dim = self._size("rope.dimension_count", self._sizes.head)
        if self._rotary_dim % 2 or self._rotary_dim > self._sizes.head:
            raise file.corrupt(f"its rope.dimension_count is {self._rotary_dim}")
        self._rope = self._read_rope()
        # Gemma's layers with a window have a RoPE of their own.
        local_base = self._number("rope.freq_base_swa", 10_000)
        self._local_rope = Rope(plain_frequencies(local_base, self._rotary_dim))

    def _get(self, key: str, kind: Any, *default: Any) -> Any:
        return self._file.get(f"{self._file.architecture}.{key}", kind, *default)

    def _size(self, key: str, *default: int) -> int:
        if (size := self._get(key, int, *default)) < 1:
            raise self._file.corrupt(f"its {key} is {size}")
        return size

    def _number(self, key: str, default: float) -> float:
        """Read a numeric setting, in which 0 stands for the default too."""
        return self._get(key, _NUMBER, 0) or default

    def decoder(self) -> Decoder:
        sizes, tensors, count = self._sizes, self._tensors, self._size("block_count")
        embedding = tensors.take("token_embd.weight", None, sizes.hidden)
        is_tied = "output.weight" not in tensors
        is_gemma = self._traits.has_gemma_settings
        is_27b = is_gemma and count == _GEMMA_27B_LAYERS
        usual_scale = (sizes.hidden // sizes.query_heads if is_27b else sizes.head) ** -0.5
        decoder = Decoder(
            name=self._file.path.name,
            sizes=sizes,
            embedding=embedding,
            embedding_scale=sizes.hidden**0.5 if self._traits.scales_embedding else 1.0,
            layers=[self._layer(index) for index in range(count)],
            final_norm=tensors.vector("output_norm.weight", sizes.hidden),
            head=Linear(embedding) if is_tied else tensors.linear("output", *embedding.shape),
            activation="gelu_tanh" if is_gemma else "silu",
            epsilon=self._get("attention.layer_norm_rms_epsilon", _NUMBER),
            attention_scale=self._number("attention.scale", usual_scale),
            logit_cap=self._number("final_logit_softcapping", 0) or None,
            context=self._size("context_length"),
            stop_ids=[],
        )
        if self._traits.has_multipliers:
            names = ("embedding_scale", "residual_scale", "logit_scale")
            decoder.fold_multipliers(*(self._number(name, 1) for name in names))
        tensors.require_all_taken()
        return decoder

    def _read_rope(self) -> Rope:
        base, half = self._number("rope.freq_base", 10_000), self._rotary_dim // 2
        kind = self._get("rope.scaling.type", str, "linear")
        factor = self._number("rope.scaling.factor", self._number("rope.scale_linear", 1))
        original = self._size("rope.scaling.original_context_length", self._size("context_length"))
        rope = Rope(plain_frequencies(base, self._rotary_dim))
        if kind == "yarn":
            rope = self._yarn(base, factor, original)
        elif kind == "linear":
            rope.frequencies /= factor
        elif kind not in ("none", "longrope"):
            raise Unsuited(f"its RoPE is of the type {kind}")
        rope.scale *= self._number("rope.scaling.attn_factor", 1)
        if "rope_factors_long.weight" in self._tensors:
            long_factors = self._tensors.vector("rope_factors_long.weight", half)
            rope.short_up_to = original
            rope.long_frequencies = rope.frequencies / long_factors
        for name in ("rope_freqs.weight", "rope_factors_short.weight"):
            if name in self._tensors:
                rope.frequencies /= self._tensors.vector(name, half)
        return rope

    def _yarn(self, base: float, factor: float, original: int) -> Rope:
        from transformers import LlamaConfig

        rope = {"rope_type": "yarn", "rope_theta": base, "factor": float(factor)}
        rope["original_max_position_embeddings"] = original
        rope["beta_fast"] = self._number("rope.scaling.yarn_beta_fast", 32.0)
        rope["beta_slow"] = self._number("rope.scaling.yarn_beta_slow", 1.0)
        context = int(original * factor)
        config = LlamaConfig(
            head_dim=self._rotary_dim, max_position_embeddings=context, rope_parameters=rope
        )
        return from_transformers.read_rope(config, self._rotary_dim)

    def _window(self, index: int) -> int | None:
        """The layer's sliding window, if it has one.

        Phi-3's files state one too, which llama.cpp ignores as many have a wrong one.
        """
        if not self._traits.has_local_rope:
            return None
        pattern = self._get("attention.sliding_window_pattern", int | list, 6)
        if isinstance(pattern, list):
            is_local = index < len(pattern) and pattern[index]
        else:
            is_local = not pattern or (index + 1) % pattern
        if not is_local:
            return None
        return self._get("attention.sliding_window", int, 0) or None

    def _in_halves(self, linear: Linear) -> Linear:
        """Reorder each head's outputs from interleaved RoPE pairs into two halves."""
        rotary_dim, size = self._rotary_dim, self._sizes.head
        order = np.r_[0:rotary_dim:2, 1:rotary_dim:2, rotary_dim:size]
        bias = None if linear.bias is None else linear.bias.reshape(-1, size)[:, order].ravel()
        return Linear(linear.weight.reordered(order), bias)

    def _layer(self, index: int) -> Layer:
        sizes, tensors, traits, prefix = self._sizes, self._tensors, self._traits, f"blk.{index}."

        def linear(name: str, outputs: int, inputs: int = sizes.hidden) -> Linear:
            return tensors.linear(prefix + name, outputs, inputs)

        def norm(name: str, size: int = sizes.hidden) -> np.ndarray:
            return tensors.vector(f"{prefix}{name}.weight", size)

        widths = (sizes.queries, sizes.keys, sizes.keys)
        if f"{prefix}attn_qkv.weight" in tensors:
            query, key, value = linear("attn_qkv", sum(widths)).split(*widths)
        else:
            query, key, value = map(linear, ("attn_q", "attn_k", "attn_v"), widths)
        if traits.gguf_interleaves_rope:
            query, key = self._in_halves(query), self._in_halves(key)
        if traits.joins_projections:
            gate, up = linear("ffn_up", 2 * sizes.inner).split(sizes.inner, sizes.inner)
        else:
            gate, up = linear("ffn_gate", sizes.inner), linear("ffn_up", sizes.inner)
        has_head_norms, window = traits.has_head_norms, self._window(index)
        has_rope = not traits.has_layers_without_rope or (index + 1) % 4 != 0
        if traits.has_multipliers:
            # Granite's files use this setting as a switch.
            has_rope = self._get("rope.scaling.finetuned", bool, True)
        return Layer(
            attention_norm=norm("attn_norm"),
            query=query,
            key=key,
            value=value,
            query_norm=norm("attn_q_norm", sizes.head) if has_head_norms else None,
            key_norm=norm("attn_k_norm", sizes.head) if has_head_norms else None,
            rope=(self._local_rope if window else self._rope) if has_rope else None,
            window=window,
            output=linear("attn_output", sizes.hidden, sizes.queries),
            after_attention_norm=norm("post_attention_norm") if traits.has_post_norms else None,
            mlp_norm=norm("ffn_norm"),
            gate=gate,
            up=up,
            down=linear("ffn_down", sizes.hidden, sizes.inner),
            after_mlp_norm=norm("post_ffw_norm") if traits.has_post_norms else None,
        )
