"""A model's vision tower, and what its own code says of an image's tokens."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tokenrail.kernels.openmp import release_workers
from tokenrail.runner.images import ImageTraits
from tokenrail.runner.stock.model import evaluating


class Tower:
    """Wraps the base model of a vision-language model of transformers, with or without layers."""

    def __init__(self, base: Any) -> None:
        self._base, config = base, base.config
        self.image_token: int = config.image_token_id
        self._has_mrope = hasattr(base, "get_rope_index")
        self.traits = ImageTraits(
            getattr(config.get_text_config(), "pad_token_id", None) or 0,
            _rope_axes(base.language_model.rotary_emb) if self._has_mrope else None,
            _bidirectional(config),
        )

    def encode(self, inputs: Mapping[str, Any]) -> Any:
        """Run it on what the processor has made of one image."""
        base = self._base
        taken = inspect.signature(base.get_image_features).parameters
        pixels = on_device({name: inputs[name] for name in inputs if name in taken}, base)
        with torch.inference_mode(), evaluating(base):
            output = base.get_image_features(**pixels, return_dict=True)
        release_workers()
        return output

    def rope_positions(self, prompt: list[int], grids: list[Any]) -> np.ndarray | None:
        """Each token's positions in multimodal RoPE. `grids` are the images' `image_grid_thw`."""
        if not self._has_mrope:
            return None
        ids = torch.tensor([prompt], device="cpu")
        positions, _ = self._base.get_rope_index(
            ids, mm_token_type_ids=(ids == self.image_token).int(), image_grid_thw=torch.cat(grids)
        )
        return positions[:, 0].numpy()


def on_device(inputs: Mapping[str, Any], model: Any) -> dict[str, Any]:
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }


def features_in(output: Any) -> torch.Tensor:
    """The tower's output, as a `PlacedImage` has it."""
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.cat(
        [torch.cat([each.reshape(-1, each.shape[-1]) for each in parts]) for parts in levels], 1
    )


def _rope_axes(rotary: Any) -> np.ndarray:
    """Find each frequency's axis, from the sines of one step along each."""
    steps = torch.eye(3, dtype=torch.long, device=rotary.inv_freq.device)[:, None]
    _, sines = rotary(steps.float(), steps)
    return sines[0, :, : len(rotary.inv_freq)].abs().argmax(0).cpu().numpy()


def _bidirectional(config: Any) -> Any:
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return "windowed"
    return "all" if config.model_type == "gemma3" else "none"
