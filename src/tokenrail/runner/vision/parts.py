"""Find a model's image processor and tower, wherever its text side came from."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.checkpoint.gguf_file import projector_of
from tokenrail.errors import RequestError, Unsuited, describe
from tokenrail.runner.base import Runner
from tokenrail.runner.images import PromptImages
from tokenrail.runner.stock.model import base_of
from tokenrail.runner.vision.fused import fuse_tower
from tokenrail.runner.vision.loading import load_processor, load_tower
from tokenrail.runner.vision.mmproj import Projector
from tokenrail.runner.vision.tower import Tower
from tokenrail.weights.architectures import WITH_IMAGES
from tokenrail.weights.from_safetensors import adapts_tower


class VisionParts:
    """Loads each part when it is first asked for. What cannot be served raises `Unsuited`.

    `name` is a `Checkpoint`, or what a loaded model calls itself. `model` is that of transformers,
    or None on the fused kernels.
    """

    def __init__(
        self, name: str | os.PathLike[str], model: Any, runner: Runner, quantization: str | None
    ) -> None:
        checkpoint = Checkpoint.configured(name, {})
        # Not the checkpoint itself, which may hold all of a GGUF file's header.
        self._name, self._access = checkpoint.name, checkpoint.access
        self.name = self._name or "The model"
        self._model, self._quantization = model, quantization
        self._runner_takes_images = runner.takes_images
        inner = getattr(base_of(model), "model", None)
        self._own_tower = inner if hasattr(inner, "get_image_features") else None
        self._is_shared = not isinstance(name, Checkpoint)
        self.has_tower = self._own_tower is not None if self._is_shared else checkpoint.has_tower()

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._name, self._access)

    @functools.cached_property
    def _config(self) -> Mapping[str, Any]:
        if self._own_tower is not None or self._is_shared:
            return self._model.config.to_dict()
        return (self._checkpoint.base() or self._checkpoint).read_json("config.json")

    @functools.cached_property
    def _projector(self) -> Projector | None:
        if self._is_shared or not (text := self._checkpoint.gguf):
            return None
        if not (file := projector_of(text, self._name, self._access)):
            raise Unsuited("no mmproj file of its hidden size lies beside its GGUF file")
        return Projector(file, text)

    def require_tower(self) -> None:
        """Raise `Unsuited` for all that is known without loading anything."""
        if not self._projector:
            kind = self._config.get("model_type")
            if not self._config.get("vision_config"):
                raise Unsuited(f"its type is {kind}, with no vision tower")
            # Without the whole model there is nothing to compare an unknown type with.
            if self._own_tower is None and kind not in WITH_IMAGES:
                raise Unsuited(f"the tower of its type, {kind}, is not supported")
            if self._own_tower is None and adapts_tower(self._checkpoint):
                raise Unsuited("its adapter changes the tower, which needs backend='pytorch'")
        if not self._runner_takes_images:
            raise Unsuited("it runs in padded batches, for the reason in the log")

    @functools.cached_property
    def processor(self) -> Any:
        if self._projector:
            return self._projector.processor()
        checkpoint = self._checkpoint.base() or self._checkpoint
        try:
            return load_processor(checkpoint, self._config["model_type"])
        except (OSError, ValueError, ImportError) as error:
            cause = " ".join(describe(error).split())[:400]
            if "torchvision" in cause.lower():
                cause = "It needs the torchvision extra: pip install '.[torchvision]'"
            raise RequestError(
                f"Cannot load the image processor of {self.name}. {cause}"
            ) from error

    @functools.cached_property
    def tower(self) -> Tower:
        if self._own_tower is not None:
            return Tower(self._own_tower)
        dtype = torch.float32 if self._model is None else self._model.dtype
        quantization = self._quantization
        if self._projector:
            base = self._projector.tower(self.processor).to(dtype)
            quantization = quantization or ("int8" if self._projector.is_quantised else None)
        else:
            base = load_tower(self._checkpoint.base() or self._checkpoint, dtype)
        if self._model is not None:
            return Tower(base.to(self._model.device))
        fuse_tower(base, quantization)
        return Tower(base)

    def check(
        self, inputs: Mapping[str, Any], encoded: Any, place: Callable[[list[int]], PromptImages]
    ) -> None:
        """Compare with the model's own forward pass on one image, if the whole model is at hand.

        `place` finds that image in a prompt.
        """
        if self._own_tower is None:
            return
        # This imports the models of transformers, which takes seconds.
        from tokenrail.runner.vision import trial

        images = place(inputs["input_ids"][0].tolist() + trial.TEXT)
        try:
            trial.require_agreement(self._model, inputs, encoded, images)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise Unsuited(f"a trial with an image raised {describe(error)[:300]}") from error
