"""Latent attention, as in DeepSeek's models and GLM-5, and the indexer that makes it sparse.

The cache holds one short latent for each token. The matrix that would expand it into every head's
keys and values is applied to the queries and to the result instead.
"""

import sys
from typing import Any

import torch

from tokenrail.errors import Unsuited
from tokenrail.kernels.attention import Scoring
from tokenrail.kernels.transfer import upload
from tokenrail.runner.packed.forward_pass import CURRENT
from tokenrail.runner.stock.view import override, replace_functions, stock_forward

# Each with its RoPE function. They go by name, because an indexer shows what it does only on a
# text that is too long to try out.
_INDEXERS = {
    "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave",
    "DeepseekV32Indexer": "apply_rotary_pos_emb",
    "AXK2Indexer": "apply_rotary_pos_emb",
}
# So many queries choose and fetch their keys at a time.
_QUERIES = 32


def adapt(view: Any) -> int:
    """Adapt the view's latent attention. Return the length up to which a query sees all keys."""
    modules, dense_up_to = list(view.modules()), sys.maxsize
    for indexer in filter(None, (module._modules.get("indexer") for module in modules)):
        if type(indexer).__name__ not in _INDEXERS:
            raise Unsuited(f"its attention is made sparse by a {type(indexer).__name__}")
        dense_up_to = indexer.index_topk
        override(indexer, "forward", _select)
    for module in modules:
        if hasattr(type(module), "expand_kv") and "kv_b_proj" in module._modules:
            module.dense_up_to = dense_up_to
            override(module, "expand_kv", _keep_latent)
            override(module, "attend_latent", _attend)
            if "build_attention_mask_from_topk" in stock_forward(module).__code__.co_names:
                replace_functions(module, build_attention_mask_from_topk=lambda *_, **__: None)
    return dense_up_to


def _keep_latent(
    module: Any, latent: torch.Tensor, rotated: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([latent, rotated.to(latent.dtype)], -1), latent


def _expansion(module: Any, like: torch.Tensor) -> torch.Tensor:
    """The matrix that expands a latent, with any adapter or quantisation applied.

    It is `[heads, key and value size, latent size]`.
    """
    layer, rank = module.kv_b_proj, module.kv_lora_rank
    if type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter:
        weight = layer.weight
    else:
        weight = layer(torch.eye(rank, dtype=like.dtype, device=like.device)).T
    return weight.unflatten(0, (like.shape[1], -1))


def _attend(module: Any, query: torch.Tensor, key: torch.Tensor, scoring: Scoring) -> torch.Tensor:
    this, size, rank = CURRENT.get(), module.qk_nope_head_dim, module.kv_lora_rank
    for_keys, for_values = _expansion(module, query).tensor_split([size], 1)
    absorbed = (query[..., :size].transpose(0, 1) @ for_keys).transpose(0, 1)
    query = torch.cat([absorbed, query[..., size:].to(absorbed.dtype)], -1)
    (cache,) = this.keep(key)
    if module.dense_up_to < sys.maxsize:
        # A query that this window cuts short has a selection, and is worked out again below.
        scoring = scoring._replace(window=module.dense_up_to)
    mixed = this.attend(query, cache, cache[..., :rank], scoring)
    for rows, cells in this.selection:
        seen = cache[:, 0][cells]
        scores = (query[rows].to(seen.dtype) @ seen.mT).float() * scoring.scale
        mixed[rows] = scores.softmax(-1).to(seen.dtype) @ seen[..., :rank]
    return (mixed.transpose(0, 1) @ for_values.mT).transpose(0, 1)


def _select(
    indexer: Any,
    hidden_states: torch.Tensor,
    q_resid: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    """Choose the cells that each late query sees. They hold until the next indexer runs."""
    this, most, size = CURRENT.get(), indexer.index_topk, indexer.qk_rope_head_dim
    rotate = stock_forward(indexer).__globals__[_INDEXERS[type(indexer).__name__]]

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        start = heads[..., :size]
        start = rotate(start, start[:, :, :0], *position_embeddings, unsqueeze_dim=2)[0]
        return torch.cat([start.to(heads.dtype), heads[..., size:]], -1)

    (cache,) = this.keep(
        rotated(indexer.k_norm(indexer.wk(hidden_states))[:, :, None]).transpose(1, 2)
    )
    this.selection, end = [], 0
    if any(len(span.cells) > most for span in this.spans):
        queries = rotated(indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, -1)))[0].float()
        weights = indexer.weights_proj(hidden_states[0].to(indexer.weights_proj.weight.dtype))
    for cells, new in this.spans:
        end += new
        if len(cells) <= most:
            continue
        table = upload(cells, cache.device)
        keys, places = cache[:, 0][table].float(), torch.arange(len(cells), device=cache.device)
        for first in range(max(len(cells) - new, most), len(cells), _QUERIES):
            positions, row = places[first : first + _QUERIES], end - len(cells) + first
            rows = slice(row, row + len(positions))
            # The stock scores also have two positive factors, which change no ranking.
            scores = (weights[rows, None].float() @ (queries[rows] @ keys.T).relu())[:, 0]
            scores = scores.masked_fill(places > positions[:, None], -torch.inf)
            this.selection.append((rows, table[scores.topk(most).indices]))
    # Layers only hand this on.
    return hidden_states.new_empty(0, dtype=torch.int32)
