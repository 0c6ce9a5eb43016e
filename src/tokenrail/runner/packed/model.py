"""A model's stock layers, made to take the tokens of many sequences in one row."""

import inspect
import sys
from typing import Any

import torch

from tokenrail.errors import Unsuited
from tokenrail.kernels.transfer import upload
from tokenrail.runner.images import ImageRows
from tokenrail.runner.packed import latent, recurrent
from tokenrail.runner.packed.forward_pass import ATTENTION, CURRENT, Pass
from tokenrail.runner.stock.model import base_of, longrope_threshold
from tokenrail.runner.stock.view import view_of


class PackedModel:
    """A view of a model, for sequences of up to `longest` tokens."""

    def __init__(self, model: Any, longest: int) -> None:
        if longest > (limit := longrope_threshold(model)):
            raise Unsuited(
                f"its RoPE changes past {limit} tokens (max_seq_len={limit} would avoid that)"
            )
        self.device, self.view = model.device, view_of(model, ATTENTION)
        self._can_trim = "logits_to_keep" in inspect.signature(base_of(model).forward).parameters
        self.dense_up_to = latent.adapt(self.view)
        self.is_sparse = self.dense_up_to < sys.maxsize
        self.mixers = recurrent.adapt(self.view, model.config)
        for module in self.view.modules():
            if vars(module).get("rope_type") in ("dynamic", "longrope"):
                # These wait for the device to learn the longest position, which changes nothing
                # within the context.
                module.rope_type = "default"
                module._buffers = module._buffers | {"inv_freq": module.original_inv_freq}

    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        rows: torch.Tensor,
        this: Pass,
        images: ImageRows | None = None,
    ) -> torch.Tensor:
        """Run one pass, and return the logits of `rows`."""
        inputs = {"input_ids": tokens[None]}
        if images:
            embedded = self.view.get_input_embeddings()(tokens)
            embedded[upload(images.rows, embedded.device)] = images.features.to(embedded)
            inputs = {"inputs_embeds": embedded[None]}
        previous = CURRENT.set(this)
        try:
            logits = self.view(
                **inputs,
                position_ids=positions[None],
                # Without a mask, transformers waits for the device to look for packed sequences.
                attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
                use_cache=False,
                **{"logits_to_keep": rows} if self._can_trim else {},
            ).logits[0]
        finally:
            CURRENT.reset(previous)
        return logits if self._can_trim else logits[rows]
