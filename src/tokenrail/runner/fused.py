"""The fastest CPU runner: a Llama-style model, repacked for tokenrail's own kernels."""

from typing import Any

import numpy as np
import torch

from tokenrail.kernels.cpu import decoder
from tokenrail.kernels.cpu.matmul import PANEL, PackedMatrix, interleave
from tokenrail.kernels.cpu.simd import LANES
from tokenrail.kernels.cpu.threads import current_pool, runs_in_parallel
from tokenrail.runner.base import Work
from tokenrail.runner.paged import PagedRunner, wanted_rows
from tokenrail.runner.stock_model import is_causal

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_NO_WINDOW = 1 << 40


def fits_the_kernels(model: Any) -> bool:
    config = model.config
    if config.model_type not in _MODEL_TYPES or not runs_in_parallel():
        return False
    projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
    # These rotations depend on the length of the sequence.
    ropes = str(getattr(config, "rope_parameters", ""))
    return (
        type(model).__module__.startswith("transformers.")
        and is_causal(model)
        and not ("dynamic" in ropes or "longrope" in ropes)
        and not getattr(config, "quantization_config", None)
        and all(type(layer) is torch.nn.Linear for layer in (*projections, model.lm_head))
        and all(parameter.is_cpu for parameter in model.parameters())
        and not any("forward" in vars(module) for module in model.modules())
        and config.hidden_act == "silu"
        and "sliding_attention" not in (getattr(config, "layer_types", None) or ())
        and config.hidden_size % PANEL == model.model.layers[0].self_attn.head_dim % PANEL == 0
        and config.intermediate_size % LANES == 0
        and config.num_attention_heads <= LANES * config.num_key_value_heads
    )


def _pack(*linears: Any, join: Any = None) -> PackedMatrix:
    """Pack the layers side by side, and free their weights so that memory never holds both."""
    parts = [
        [linear.weight.detach() for linear in linears],
        [
            torch.zeros(len(each.weight)) if each.bias is None else each.bias.detach()
            for each in linears
        ],
    ]
    for linear in linears:
        linear.weight = None
    return PackedMatrix(
        *[join(*each) if join else torch.cat(each) if each[1:] else each[0] for each in parts]
    )


def _grown(cache: torch.Tensor, cells: int) -> torch.Tensor:
    """A layer's `[2, heads, cells, size]` keys and values, with room for `cells`."""
    larger = cache.new_empty((*cache.shape[:2], cells, cache.shape[3]))
    larger[:, :, : cache.shape[2]] = cache
    return larger


class FusedRunner(PagedRunner):
    """It takes `model` apart, so nobody else may be using it."""

    step_tokens = 512
    favours_drafts = True

    def __init__(self, model: Any) -> None:
        config, body = model.config, model.model
        head_size = body.layers[0].self_attn.head_dim
        self._heads = (config.num_attention_heads, config.num_key_value_heads, head_size)
        self._window = (config.model_type == "mistral" and config.sliding_window) or _NO_WINDOW
        self._epsilon, self._width = float(config.rms_norm_eps), len(model.lm_head.weight)
        self._widest = max(
            config.hidden_size, config.intermediate_size, 3 * self._heads[0] * head_size
        )
        self._frequencies = body.rotary_emb.inv_freq.float().numpy()
        self._turn_scale = np.float32(body.rotary_emb.attention_scaling)
        # The kernels know these only by address.
        self._held: list[Any] = []
        self._layers = np.array([self._layer_row(layer) for layer in body.layers], np.int64)
        # A copy, or it would keep the whole mapped checkpoint in memory.
        self._embeddings = body.embed_tokens.weight.detach().clone()
        head = _pack(model.lm_head)
        self._head = (self._address(body.norm), head.fields)
        self._held.append(head)
        self._caches = [
            torch.empty(2, self._heads[1], 0, head_size, dtype=torch.float32) for _ in body.layers
        ]
        self._work = self._logits = torch.empty(0, 0, dtype=torch.float32)
        super().__init__(torch.device("cpu"))
        self.share_memory(8 * len(body.layers) * self._heads[1] * head_size)

    def _address(self, norm: Any) -> int:
        if norm is None:
            return 0
        self._held.append(norm.weight.detach().float().clone())
        return self._held[-1].data_ptr()

    def _layer_row(self, layer: Any) -> list[int]:
        attention, mlp = layer.self_attn, layer.mlp
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        matrices = [
            _pack(attention.q_proj, attention.k_proj, attention.v_proj),
            _pack(attention.o_proj),
            _pack(mlp.gate_proj, mlp.up_proj, join=interleave),
            _pack(mlp.down_proj),
        ]
        self._held += matrices
        return [
            *map(self._address, norms),
            0,
            0,
            *(field for each in matrices for field in each.fields),
        ]

    def _make_room(self, tokens: int, rows: int) -> None:
        for index, layer in enumerate(
            self._layers if self._caches[-1].shape[2] < self.cells else ()
        ):
            cache = self._caches[index] = _grown(self._caches[index], self.cells)
            layer[decoder.KEYS], layer[decoder.VALUES] = cache[0].data_ptr(), cache[1].data_ptr()
        if self._work.shape[1] < tokens * self._widest:
            self._work = self._work.new_empty(2, 2 * tokens * self._widest)
        if len(self._logits) < max(rows, 1):
            self._logits = self._logits.new_empty(2 * rows + 1, self._head[1][3] * PANEL)

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        tokens = [token for slot, start, _ in queued for token in slot.tokens[start:]]
        wanted = np.fromiter(wanted_rows(queued), np.int64)
        self._make_room(len(tokens), len(wanted))
        positions = np.concatenate(
            [np.arange(start, len(slot.tokens)) for slot, start, _ in queued]
        )
        tables = np.concatenate([work.slot.state for work in queued])
        lengths = np.array(
            [(len(slot.tokens), len(slot.tokens) - start) for slot, start, _ in queued]
        )
        table_starts = np.repeat(lengths[:, 0].cumsum() - lengths[:, 0], lengths[:, 1])
        angles = positions.astype(np.float32)[:, None] * self._frequencies
        turns = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._turn_scale
        hidden = self._embeddings.index_select(0, torch.tensor(tokens)).float()
        decoder.forward(
            current_pool(),
            hidden.data_ptr(),
            self._layers,
            self._head,
            (self._heads, self._caches[0].shape[2], self._window, self._epsilon),
            (positions, tables[table_starts + positions], tables, table_starts, turns, wanted),
            (self._work[0].data_ptr(), self._work[1].data_ptr()),
            self._logits.data_ptr(),
        )
        return self._logits[: len(wanted), : self._width]
