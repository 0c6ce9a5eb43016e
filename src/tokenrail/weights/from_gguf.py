"""Describe the decoder of a GGUF file. What the file leaves unsaid is as in llama.cpp."""

from typing import Any

import numpy as np

from tokenrail.checkpoint.gguf_file import GgufFile, TensorPlace
from tokenrail.errors import ConfigError, Unsuited
from tokenrail.weights import from_transformers
from tokenrail.weights.architectures import ARCHITECTURES, Architecture, model_type_of
from tokenrail.weights.decoder import (
    Attention,
    Decoder,
    DeltaHeads,
    Heads,
    Layer,
    Linear,
    Mlp,
    Rope,
    Routing,
    plain_frequencies,
)
from tokenrail.weights.reader import AttentionSettings, Reader, Roles, Settings
from tokenrail.weights.stored import Stored, in_file
from tokenrail.weights.tensor_names import Names
from tokenrail.weights.tensors import Tensors

_GEMMA_27B_LAYERS = 62
_NUMBER = int | float
# The value of `expert_gating_func` for a sigmoid.
_SIGMOID = 2


def type_of_file(file: GgufFile) -> str | None:
    """The `model_type` of transformers that the file has, if the fused kernels serve it."""
    has_experts = bool(file.settings.get(f"{file.architecture}.expert_count"))
    return model_type_of(file.architecture, has_experts)


def read_gguf(file: GgufFile) -> Decoder:
    if (model_type := type_of_file(file)) is None:
        raise Unsuited(f"its architecture is {file.architecture}")
    return _Reader(file, ARCHITECTURES[model_type]).decoder()


def has_scaled_rope(file: GgufFile) -> bool:
    prefix = f"{file.architecture}.rope."
    factors = (file.settings.get(prefix + key) for key in ("scaling.factor", "scale_linear"))
    has_factor = any(factor not in (None, 0, 1) for factor in factors)
    return has_factor or any("rope_f" in name for name in file.tensors)


def _stored(name: str, place: TensorPlace) -> Stored:
    stored = in_file(*place)
    try:
        stored.floats(0, 1)
    except (NotImplementedError, ValueError, ZeroDivisionError):
        raise ConfigError(
            f"{place.path} has the tensor {name} as {place.kind}, which is not supported. Use a "
            "file of another type, such as Q4_K_M or Q8_0."
        ) from None
    return stored


class _Reader(Reader):
    def __init__(self, file: GgufFile, traits: Architecture) -> None:
        self._file = file
        tensors = Tensors({name: _stored(name, at) for name, at in file.tensors.items()})
        super().__init__(tensors, Names(traits, is_gguf=True), self._read_settings(traits))
        # Further blocks only guess the tokens after the next.
        count = self._settings.layer_count
        blocks = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
        guessing = range(count, self._size("block_count"))
        tensors.discard(*(f"blk.{n}." for n in blocks if n.isdecimal() and int(n) in guessing))
        self._head_size = self._read_head_size()
        self._rotary_dim = self._read_rotary_dim("rope.dimension_count", self._head_size)
        self._rope = self._local_rope = self._read_rope()
        self._local_head_size = self._size("attention.key_length_swa", self._head_size)
        if traits.has_local_rope:
            usual = self._local_head_size if traits.has_layer_extras else self._rotary_dim
            rotary_dim = self._read_rotary_dim("rope.dimension_count_swa", usual)
            base = self._number("rope.freq_base_swa", 10_000)
            self._local_rope = Rope(plain_frequencies(base, rotary_dim))

    def _get(self, key: str, kind: Any, *default: Any) -> Any:
        return self._file.get(f"{self._file.architecture}.{key}", kind, *default)

    def _size(self, key: str, *default: int) -> int:
        if (size := self._get(key, int, *default)) < 1:
            raise self._file.corrupt(f"its {key} is {size}")
        return size

    def _number(self, key: str, default: float) -> float:
        """Read a numeric setting, in which 0 stands for the default too."""
        return self._get(key, _NUMBER, 0) or default

    def _of_layer(self, key: str, index: int, default: int) -> int:
        """Read a setting that is one number for all layers, or a list."""
        value = self._get(key, int | list, default)
        if isinstance(value, list):
            if index >= len(value) or not isinstance(value[index], int):
                raise self._file.corrupt(f"its {key} has no number for layer {index}")
            return value[index]
        return value

    def _read_head_size(self) -> int:
        usual = self._size("embedding_length") // self._size("attention.head_count")
        return self._size("attention.key_length", usual)

    def _read_rotary_dim(self, key: str, head_size: int) -> int:
        if (rotary_dim := self._size(key, head_size)) % 2 or rotary_dim > head_size:
            raise self._file.corrupt(f"its {key} is {rotary_dim}")
        return rotary_dim

    def _read_settings(self, traits: Architecture) -> Settings:
        hidden, has_extras = self._size("embedding_length"), traits.has_layer_extras
        count = self._size("block_count") - self._get("nextn_predict_layers", int, 0)
        if count < 1:
            raise self._file.corrupt("it has no layers")
        if not self._get("attention.causal", bool, True):
            raise Unsuited("its attention is not causal")
        usual_scale = 1.0 if traits.normalises_values else self._read_head_size() ** -0.5
        if traits.has_gemma3_settings and count == _GEMMA_27B_LAYERS:
            usual_scale = (hidden // self._size("attention.head_count")) ** -0.5
        multipliers = delta_heads = None
        if traits.has_multipliers:
            keys = ("embedding_scale", "residual_scale", "logit_scale")
            embedding, residual, logits = (self._number(key, 1) for key in keys)
            multipliers = embedding, residual, logits
        if traits.recurrence == "gated delta":
            heads, size = self._size("ssm.time_step_rank"), self._size("ssm.state_size")
            delta_heads = DeltaHeads(
                self._size("ssm.group_count"), heads, size, self._size("ssm.inner_size") // heads
            )
        return Settings(
            name=self._file.path.name,
            vocab_size=None,
            hidden_size=hidden,
            layer_count=count,
            activation=traits.activation,
            epsilon=self._get("attention.layer_norm_rms_epsilon", _NUMBER),
            attention_scale=self._number("attention.scale", usual_scale),
            logit_cap=self._number("final_logit_softcapping", 0) or None,
            context=self._size("context_length"),
            multipliers=multipliers,
            delta_heads=delta_heads,
            sharing_layers=self._get("attention.shared_kv_layers", int, 0) if has_extras else 0,
            layer_input_size=self._get("embedding_length_per_layer_input", int, 0),
        )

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
        # Older files of gpt-oss do not say that it leaves the range unrounded.
        rope["truncate"] = self._get("rope.scaling.yarn_truncate", bool, not self._traits.has_sinks)
        context = int(original * factor)
        config = LlamaConfig(
            head_dim=self._rotary_dim, max_position_embeddings=context, rope_parameters=rope
        )
        return from_transformers.read_rope(config, self._rotary_dim)

    def _window(self, index: int) -> int | None:
        """The layer's sliding window, if it has one.

        Phi-3's files state one too, which llama.cpp ignores as many have a wrong one.
        """
        if (period := self._traits.gguf_window_period) is None:
            return None
        pattern = self._get("attention.sliding_window_pattern", int | list, period)
        if isinstance(pattern, list):
            is_local = index < len(pattern) and pattern[index]
        else:
            is_local = not pattern or (index + 1) % pattern
        if not is_local:
            return None
        return self._get("attention.sliding_window", int, 0) or None

    def _is_recurrent(self, index: int) -> bool:
        if self._traits.recurrence == "gated delta":
            usual = (index + 1) % self._size("full_attention_interval", 4)
            return bool(self._of_layer("attention.recurrent_layers", index, usual))
        has_keys = self._of_layer("attention.head_count_kv", index, 1)
        return bool(self._traits.recurrence) and not has_keys

    def _attention_settings(self, index: int) -> AttentionSettings | None:
        if self._is_recurrent(index):
            return None
        traits, window, count = (
            self._traits,
            self._window(index),
            self._size("attention.head_count"),
        )
        key_heads = self._of_layer("attention.head_count_kv", index, count)
        heads = Heads(count, key_heads, self._local_head_size if window else self._head_size)
        rope = self._local_rope if window else self._rope
        if 2 * len(rope.frequencies) > heads.size:
            raise self._file.corrupt("its RoPE is wider than its heads")
        has_rope = not traits.has_layers_without_rope or (index + 1) % 4 != 0
        if traits.has_multipliers:
            # Granite's files use this setting as a switch.
            has_rope = self._get("rope.scaling.finetuned", bool, True)
        roles = self._names.of_layer(index)
        has_values = any(
            f"{roles[r]}.weight" in self._tensors for r in ("value", "query_key_value")
        )
        values_are_keys = traits.has_layer_extras and not has_values
        return AttentionSettings(heads, rope if has_rope else None, window, values_are_keys)

    def _attention(
        self, roles: Roles, settings: AttentionSettings, earlier: list[Layer]
    ) -> Attention:
        found = super()._attention(roles, settings, earlier)
        if self._traits.gguf_interleaves_rope and found.key:
            found.query, found.key = self._in_halves(found.query), self._in_halves(found.key)
        return found

    def _in_halves(self, linear: Linear) -> Linear:
        """Reorder each head's outputs from interleaved RoPE pairs into two halves."""
        rotary_dim, size = self._rotary_dim, self._head_size
        order = np.r_[0:rotary_dim:2, 1:rotary_dim:2, rotary_dim:size]
        outputs = np.arange(linear.weight.shape[0]).reshape(-1, size)
        return linear.picked(outputs[:, order].ravel())

    def _routing(self, index: int) -> Routing | None:
        traits, count = self._traits, self._get("expert_count", int, 0)
        if count and not (traits.has_experts or traits.has_layer_extras):
            raise Unsuited("it is a mixture of experts of an unknown kind")
        first = self._get("leading_dense_block_count", int, 0) if traits.routes_by_sigmoid else 0
        if not (count or traits.has_experts) or index < first:
            return None
        if traits.routes_by_sigmoid and self._get("expert_gating_func", int) != _SIGMOID:
            raise Unsuited("its experts are not chosen by a sigmoid")
        factor = self._number("expert_weights_scale", 1)
        return Routing(count, self._size("expert_used_count"), factor=factor)

    def _experts(self, prefix: str, count: int) -> list[Mlp]:
        def stack(part: str, outputs: int, inputs: int | None) -> list[Linear]:
            name = f"{prefix}_{part}_exps"
            return self._tensors.stack(f"{name}.weight", f"{name}.bias", count, outputs, inputs)

        downs = stack("down", self._hidden, None)
        width = downs[0].weight.shape[1]
        if f"{prefix}_gate_up_exps.weight" in self._tensors:
            pairs = [each.split(width, width) for each in stack("gate_up", 2 * width, self._hidden)]
            return [Mlp(gate, up, down) for (gate, up), down in zip(pairs, downs, strict=True)]
        gates, ups = stack("gate", width, self._hidden), stack("up", width, self._hidden)
        return list(map(Mlp, gates, ups, downs))

    def _shared_router(self, name: str) -> Linear:
        """Converters write its one row as a matrix, or as a vector."""
        if (place := self._file.tensors.get(f"{name}.weight")) and len(place.shape) == 2:
            return super()._shared_router(name)
        row = self._tensors.vector(f"{name}.weight", self._hidden)[None]
        return Linear(Stored("F32", row.shape, lambda start, stop: row[start:stop].view(np.uint8)))

    def _taps(self, name: str, channels: int) -> np.ndarray:
        return self._tensors.take(name, channels, None).floats()
