"""Put a vision tower's products and attention on the CPU kernels. The rest stays transformers'."""

import functools
import inspect
from typing import Any

import numpy as np
import torch

from tokenrail.kernels.cpu import attention, attention_step, row_steps, steps
from tokenrail.kernels.cpu.formats import BLOCK
from tokenrail.kernels.cpu.matmul import GELU, STORE, TILE_BYTES
from tokenrail.kernels.cpu.simd import LANES
from tokenrail.kernels.cpu.steps import NORMED, PROJECTED, ROUNDED
from tokenrail.kernels.cpu.threads import current_pool
from tokenrail.pacing import checkpoint
from tokenrail.runner.stock.view import override
from tokenrail.weights.decoder import Linear
from tokenrail.weights.kernel_weights import PackedSteps
from tokenrail.weights.program import Product, Step
from tokenrail.weights.stored import in_memory

_ATTENTION = "tokenrail_tower"


def fuse_tower(base: Any, quantization: str | None) -> None:
    """Change a base model that is on the CPU in float32, and whose text side never runs."""
    import transformers

    transformers.AttentionInterface.register(_ATTENTION, _attend)
    masks = transformers.AttentionMaskInterface
    masks.register(_ATTENTION, masks()["sdpa"])
    if base.config.vision_config._attn_implementation == "sdpa":
        base.config.vision_config._attn_implementation = _ATTENTION
    for module in list(base.modules()):
        if type(getattr(module, "activation_fn", None)).__name__ == "GELUTanh" and hasattr(
            module, "fc1"
        ):
            module.fc1 = PanelLinear(module.fc1, quantization, GELU)
            module.activation_fn = torch.nn.Identity()
        for name, child in module.named_children():
            if type(child) is torch.nn.Linear:
                setattr(module, name, PanelLinear(child, quantization, STORE))
            elif (
                name == "encoder" and "inputs_embeds" in inspect.signature(child.forward).parameters
            ):
                override(child, "forward", _tile_by_tile)


def _run(
    step: PackedSteps, buffers: dict[int, torch.Tensor], room_bytes: int, **fields: int
) -> None:
    """Run one step on some buffers. `fields` are what else it needs of its `PASS`."""
    table = np.zeros(len(steps.BUFFERS), np.int64)
    table[list(buffers)] = [each.data_ptr() for each in buffers.values()]
    launcher, threads = current_pool()
    room = torch.empty(threads * room_bytes, dtype=torch.uint8, device="cpu")
    fields |= {"launcher": launcher, "threads": threads, "rows": len(buffers[NORMED])}
    fields |= {"room": room.data_ptr(), "thread_bytes": room_bytes, "buffers": table.ctypes.data}
    this = np.array([tuple(fields.get(name, 0) for name in steps.PASS.names or ())], steps.PASS)
    steps.run(step.steps, this)


class PanelLinear(torch.nn.Module):
    """A linear layer on the kernels' panels. `mode` is what becomes of its product."""

    def __init__(self, layer: torch.nn.Linear, quantization: str | None, mode: int) -> None:
        super().__init__()
        bias = None if layer.bias is None else layer.bias.detach().numpy()
        self._padding, self._outputs = -layer.in_features % BLOCK, layer.out_features
        weight = torch.nn.functional.pad(layer.weight, (0, self._padding))
        # In the role of a head it keeps 8 bits, as a tower loses much by 4.
        product = Product([Linear(in_memory(weight), bias)], "head")
        settings = {"source": NORMED, "matrix": product, "out": PROJECTED, "mode": mode}
        self._step = PackedSteps([Step(row_steps.multiply, settings, False)], [], quantization)
        self._width = product.columns[-1]
        # Some towers ask it for their dtype.
        self.weight = layer.weight.new_empty(0)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        source = inputs.reshape(inputs.shape[:-1].numel(), -1).float().contiguous()
        if self._padding:
            source = torch.nn.functional.pad(source, (0, self._padding))
        out = source.new_empty(len(source), self._width)
        _run(
            self._step,
            {NORMED: source, PROJECTED: out, ROUNDED: torch.empty_like(source)},
            TILE_BYTES,
        )
        return out[:, : self._outputs].reshape(*inputs.shape[:-1], -1)


def _tile_by_tile(encoder: Any, inputs_embeds: torch.Tensor, *others: Any, **options: Any) -> Any:
    """Run an encoder on one of an image's tiles at a time, which then stays in the CPU's cache."""
    count, outputs = len(inputs_embeds), []

    def part(value: Any, index: int) -> Any:
        is_batched = isinstance(value, torch.Tensor) and len(value) == count
        return value[index : index + 1].contiguous() if is_batched else value

    for index in range(count):
        # Whoever asked may have gone.
        checkpoint()
        given = [part(each, index) for each in (inputs_embeds, *others)]
        named = {name: part(each, index) for name, each in options.items()}
        outputs.append(type(encoder).forward(encoder, *given, **named))
    outputs[0].last_hidden_state = torch.cat([each.last_hidden_state for each in outputs])
    return outputs[0]


@functools.cache
def _attention_step(query_heads: int, key_heads: int, size: int, scale: float) -> PackedSteps:
    settings = {"query_heads": query_heads, "key_heads": key_heads, "head_size": size}
    others = {"width": (query_heads + 2 * key_heads) * size, "scale": scale, "fills_cache": True}
    step = Step(attention_step.attend, settings | others | {"window": attention.NO_WINDOW}, False)
    return PackedSteps([step], [], None)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Let all of a tile's patches attend to each other. transformers calls this."""
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    if attention_mask is not None or is_causal or len(query) > 1:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    (_, heads, count, given_size), key_heads = query.shape, key.shape[1]
    projected = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], 1).float()
    if padding := -given_size % LANES:
        projected = torch.nn.functional.pad(projected, (0, padding))
    size, scale = given_size + padding, options.get("scaling") or given_size**-0.5
    out, cache = (
        projected.new_empty(count, heads, size),
        projected.new_empty(2, key_heads, count, size),
    )
    tokens, cells = np.zeros(count, attention.TOKEN), np.arange(count, dtype=np.int32)
    tokens["row"], tokens["position"], tokens["ahead"] = cells, cells, cells[::-1]
    caches = np.array([each.data_ptr() for each in cache], np.int64)
    _run(
        _attention_step(heads, key_heads, size, scale),
        {PROJECTED: projected.contiguous(), NORMED: out},
        attention.scratch_bytes(size),
        tokens=tokens.ctypes.data,
        cells=cells.ctypes.data,
        tables=cells.ctypes.data,
        caches=caches.ctypes.data,
        cache_cells=count,
        number_bytes=cache.itemsize,
    )
    return out[None, :, :, :given_size], None
