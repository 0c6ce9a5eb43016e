"""Build a model of transformers from a described decoder, for a device that has no fused kernels.

transformers' own reader of GGUF files drops their RoPE scaling.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tokenrail.weights.architectures import ARCHITECTURES, Architecture
from tokenrail.weights.decoder import (
    Attention,
    Convolution,
    Decoder,
    GatedDelta,
    Layer,
    Linear,
    Mixture,
    Mlp,
    ShortConvolution,
)
from tokenrail.weights.reader import Roles
from tokenrail.weights.tensor_names import Names
from tokenrail.weights.to_config import config_settings

# A tensor's name and values. With None, the module is to have no such tensor.
Named = Iterator[tuple[str, np.ndarray | None]]


def build_model(decoder: Decoder, model_type: str, device: torch.device, dtype: Any) -> Any:
    """Each tensor goes to the device as it is read, so the host never has all of them as floats."""
    import accelerate
    import transformers

    traits = ARCHITECTURES[model_type]
    config = transformers.AutoConfig.for_model(model_type, **config_settings(decoder, traits))
    with accelerate.init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    dtype = model.dtype
    for name, values in _Writer(traits).model(decoder):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        old = getattr(module, attribute, None)
        if values is None:
            setattr(module, attribute, None)
        elif old is None or isinstance(old, torch.nn.Parameter):
            setattr(module, attribute, torch.nn.Parameter(torch.tensor(values).to(device, dtype)))
        else:
            setattr(module, attribute, torch.tensor(values).to(device, old.dtype))
    for stock, layer in zip(model.model.layers, decoder.layers, strict=True):
        if isinstance(layer.mixer, Attention):
            stock.self_attn.scaling = decoder.attention_scale
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    return model.to(device).eval()


def _linear(name: str, *parts: Linear, order: Any = slice(None)) -> Named:
    """Join linear layers into one, whose outputs are then put in that order."""
    yield f"{name}.weight", np.concatenate([each.weight.floats() for each in parts])[order]
    biases = [each.bias for each in parts if each.bias is not None]
    yield f"{name}.bias", np.concatenate(biases)[order] if biases else None


def _convolution(name: str, found: Convolution, order: Any = slice(None)) -> Named:
    yield f"{name}.weight", found.taps[order, None]
    yield f"{name}.bias", None if found.bias is None else found.bias[order]


def _in_turn(count: int, size: int) -> np.ndarray:
    """The order in which two layers' `count` outputs each take turns, `size` at a time."""
    return np.arange(2 * count).reshape(2, -1, size).swapaxes(0, 1).ravel()


class _Writer:
    """Gives a decoder's tensors as transformers has them in memory."""

    def __init__(self, traits: Architecture) -> None:
        self._traits, self._names = traits, Names(traits, is_gguf=False)

    def model(self, decoder: Decoder) -> Named:
        roles = self._names.of_model()
        yield f"{roles['embedding']}.weight", decoder.embedding.floats()
        if embeddings := decoder.layer_embeddings:
            yield f"{roles['layer_embeddings']}.weight", embeddings.embedding.floats()
            yield from _linear(roles["layer_projection"], embeddings.projection)
            yield from self._norms(roles, layer_projection_norm=embeddings.norm)
        for index, layer in enumerate(decoder.layers):
            yield from self._layer(self._names.of_layer(index), layer)
        yield from self._norms(roles, final_norm=decoder.final_norm)
        if decoder.head.weight is not decoder.embedding:
            yield from _linear(roles["head"], decoder.head)

    def _norms(self, roles: Roles, **norms: np.ndarray | None) -> Named:
        for role, norm in norms.items():
            if norm is not None:
                yield f"{roles[role]}.weight", norm - self._traits.norm_offset

    def _layer(self, roles: Roles, layer: Layer) -> Named:
        norms = ("mixer_norm", "after_mixer_norm", "mlp_norm", "after_mlp_norm")
        yield from self._norms(roles, **{role: getattr(layer, role) for role in norms})
        if isinstance(mixer := layer.mixer, Attention):
            yield from self._attention(roles, mixer)
        elif isinstance(mixer, ShortConvolution):
            yield from _linear(roles["convolution_input"], mixer.projection)
            yield from _convolution(roles["convolution"], mixer.convolution)
            yield from _linear(roles["convolution_output"], mixer.output)
        else:
            yield from self._gated_delta(roles, mixer)
        if layer.mlp:
            yield from self._mlp(roles, layer.mlp)
        if layer.mixture:
            yield from self._mixture(roles, layer.mixture)
        if found := layer.layer_input:
            yield from _linear(roles["layer_input_gate"], found.gate)
            yield from _linear(roles["layer_input_output"], found.output)
            yield from self._norms(roles, layer_input_norm=found.norm)
        if self._traits.has_layer_extras:
            yield roles["output_scale"], np.array([layer.output_scale], np.float32)

    def _attention(self, roles: Roles, mixer: Attention) -> Named:
        heads, query, key, value = mixer.heads, mixer.query, mixer.key, mixer.value
        yield from _linear(roles["output"], mixer.output)
        yield from self._norms(roles, query_norm=mixer.query_norm, key_norm=mixer.key_norm)
        if mixer.sinks is not None:
            yield roles["sinks"], mixer.sinks
        if self._traits.joins_projections and key and value:
            yield from _linear(roles["query_key_value"], query, key, value)
            return
        if mixer.gate:
            order = _in_turn(heads.queries, heads.size)
            yield from _linear(roles["query"], query, mixer.gate, order=order)
        else:
            yield from _linear(roles["query"], query)
        if key:
            yield from _linear(roles["key"], key)
        if value and value is not key:
            yield from _linear(roles["value"], value)

    def _gated_delta(self, roles: Roles, mixer: GatedDelta) -> Named:
        sizes, heads = mixer.heads, np.arange(mixer.heads.value_heads)
        if mixer.cycles_keys:
            heads = heads.reshape(-1, sizes.key_heads).T.ravel()
        values = np.arange(sizes.values).reshape(-1, sizes.value_size)[heads].ravel()
        channels = np.concatenate([np.arange(2 * sizes.keys), 2 * sizes.keys + values])
        yield from _linear(roles["delta_input"], mixer.query_key_value, order=channels)
        yield from _convolution(roles["delta_convolution"], mixer.convolution, channels)
        yield from _linear(roles["delta_gate"], mixer.gate, order=values)
        yield from _linear(roles["beta"], mixer.beta, order=heads)
        yield from _linear(roles["alpha"], mixer.alpha, order=heads)
        yield roles["decay_rates"], np.log(-mixer.decay_rates[heads])
        yield roles["decay_bias"], mixer.decay_bias[heads]
        yield f"{roles['delta_norm']}.weight", mixer.norm
        yield f"{roles['delta_output']}.weight", mixer.output.weight.floats()[:, values]
        yield f"{roles['delta_output']}.bias", mixer.output.bias

    def _mlp(self, roles: Roles, mlp: Mlp, prefix: str = "") -> Named:
        if self._traits.joins_projections:
            yield from _linear(roles["gate_and_up"], mlp.gate, mlp.up)
        else:
            yield from _linear(roles[f"{prefix}gate"], mlp.gate)
            yield from _linear(roles[f"{prefix}up"], mlp.up)
        yield from _linear(roles[f"{prefix}down"], mlp.down)

    def _mixture(self, roles: Roles, mixture: Mixture) -> Named:
        yield from _linear(roles["router"], mixture.router)
        is_interleaved, experts = self._traits.interleaves_experts, mixture.experts
        order = _in_turn(experts[0].width, 1) if is_interleaved else slice(None)
        stacks = {
            "gate_up_proj": (
                dict(_linear("", each.gate, each.up, order=order)) for each in experts
            ),
            "down_proj": (dict(_linear("", each.down)) for each in experts),
        }
        for name, stack in stacks.items():
            linears: list[Any] = list(stack)
            weights = np.stack([each[".weight"] for each in linears])
            yield (
                f"{roles['experts']}.{name}",
                weights.swapaxes(1, 2) if is_interleaved else weights,
            )
            if is_interleaved:
                yield f"{roles['experts']}.{name}_bias", np.stack([e[".bias"] for e in linears])
        if mixture.uses_sigmoid:
            yield roles["expert_biases"], mixture.biases
        if mixture.shared:
            yield from _linear(roles["shared_router"], mixture.shared[0])
            yield from self._mlp(roles, mixture.shared[1], "shared_")
        if beside := mixture.beside:
            norms = beside._asdict()
            scale = norms.pop("router_norm")
            yield roles["router_scale"], scale * len(scale) ** 0.5
            yield roles["expert_factors"], mixture.factors
            yield from self._norms(roles, **norms)
