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
from tokenrail.runner.stock.view import override, view_of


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
            if hasattr(module, "_deepstack_process"):
                override(module, "forward", _with_deep_features)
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
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        if images:
            inputs |= self._embedded(inputs.pop("input_ids"), images, this)
        previous = CURRENT.set(this)
        try:
            logits = self.view(
                **inputs,
                # Without a mask, transformers waits for the device to look for packed sequences.
                attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
                use_cache=False,
                **{"logits_to_keep": rows} if self._can_trim else {},
            ).logits[0]
        finally:
            CURRENT.reset(previous)
        return logits if self._can_trim else logits[rows]

    def _embedded(self, ids: torch.Tensor, images: ImageRows, this: Pass) -> dict[str, Any]:
        """The model's inputs for a pass that has rows of images."""
        embedded, rows = self.view.get_input_embeddings()(ids), upload(images.rows, ids.device)
        embedded[0, rows], *deep = images.features.to(embedded).split(embedded.shape[2], 1)
        this.deep_features = ((0, rows), deep) if deep else None
        inputs = {"inputs_embeds": embedded}
        if images.rope_positions is not None:
            inputs["position_ids"] = upload(images.rope_positions, ids.device)[:, None]
        text_side = base_of(self.view).get_decoder()
        if getattr(text_side, "hidden_size_per_layer_input", None):
            inputs["per_layer_inputs"] = text_side.get_per_layer_inputs(ids, None)
        return inputs


def _with_deep_features(text_side: Any, *arguments: Any, **options: Any) -> Any:
    """Run a text side with DeepStack. Its model hands it such features only from pixels."""
    if found := CURRENT.get().deep_features:
        rows, options["deepstack_visual_embeds"] = found
        hidden = options["inputs_embeds"]
        options["visual_pos_masks"] = hidden.new_zeros(hidden.shape[:2], dtype=torch.bool)
        options["visual_pos_masks"][rows] = True
    return type(text_side).forward(text_side, *arguments, **options)
