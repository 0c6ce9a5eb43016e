"""Turn images into a prompt's tokens and features, with the model's own processor and tower."""

import collections
import functools
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tokenrail.chat.images import require_few
from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.documents.images import pages_of
from tokenrail.errors import RequestError, describe
from tokenrail.kernels.openmp import release_workers
from tokenrail.runner.base import Runner
from tokenrail.runner.images import PlacedImage
from tokenrail.runner.stock.model import base_of, evaluating
from tokenrail.weights.architectures import WITH_PLAIN_IMAGES

# The features of so many images stay after their requests have ended.
_CACHED_IMAGES = 32
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_keys = itertools.count(-1, -1)


class Picture:
    """One image: the tokens that stand for it, and what the tower takes until it has run."""

    def __init__(self, tokens: list[int], inputs: dict[str, Any]) -> None:
        self.key, self.tokens, self.inputs = next(_keys), tokens, inputs
        self.features: torch.Tensor | None = None


class Vision:
    """A model's way to see. Nothing is loaded before the first image.

    Its work is done on the thread that prepares a request, so the engine goes on meanwhile.
    `model` is that of transformers, or None on the fused kernels.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        model: Any,
        runner: Runner,
        quantization: str | None,
        is_shared: bool,
    ) -> None:
        # Not the checkpoint itself, which may hold all of a GGUF file's header.
        self._name, self._access = os.fspath(name), Checkpoint.configured(name, {}).access
        self._model, self._quantization = model, quantization
        self._runner_takes_images = runner.takes_images
        self._pictures: weakref.WeakValueDictionary[bytes, Picture] = weakref.WeakValueDictionary()
        # Whoever shares the model may train its tower between two calls.
        self._latest: collections.deque[Picture] = collections.deque(
            maxlen=0 if is_shared else _CACHED_IMAGES
        )
        self._processor_lock, self._tower_lock = threading.Lock(), threading.Lock()

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._name, self._access)

    @functools.cached_property
    def _config(self) -> Mapping[str, Any]:
        if self._model is not None:
            return self._model.config.to_dict()
        return (self._checkpoint.base() or self._checkpoint).read_json("config.json")

    def require_sight(self) -> None:
        """Raise `RequestError` with the reason, unless the model takes images."""
        name, kind = self._checkpoint.name or "The model", self._config.get("model_type")
        if self._model is None and self._checkpoint.gguf:
            raise RequestError(f"{name} is a GGUF file, which takes no images. Give a checkpoint.")
        if kind not in WITH_PLAIN_IMAGES:
            raise RequestError(
                f"{name} takes no images here, as its type is {kind}. Send only text, or use a "
                f"model of one of these types: {', '.join(WITH_PLAIN_IMAGES)}."
            )
        if self._model is None and self._checkpoint.base():
            raise RequestError(f"{name} is an adapter, which takes images with backend='pytorch'.")
        if not self._runner_takes_images:
            raise RequestError(f"{name} runs in padded batches, which take no images. See the log.")

    @property
    def _image_token(self) -> int:
        """The id that the chat template writes for an image, and that features then replace."""
        return self._config.get("image_token_id") or self._config["image_token_index"]

    @functools.cached_property
    def _processor(self) -> Any:
        import transformers

        try:
            checkpoint = self._checkpoint.base() or self._checkpoint
            options = checkpoint.access.options()
            return transformers.AutoProcessor.from_pretrained(checkpoint.name, **options)
        except (OSError, ValueError, ImportError) as error:
            raise RequestError(
                f"Cannot load the image processor of {self._checkpoint.name!r}: "
                f"{describe(error)[:400]}"
            ) from error

    @functools.cached_property
    def _tower(self) -> Any:
        if self._model is not None:
            return base_of(self._model).model
        from tokenrail.runner.vision.loading import load_tower

        return load_tower(self._checkpoint, self._quantization)

    def expanded(
        self, prompt: list[int], sources: list[Any]
    ) -> tuple[list[int], list[tuple[int, Picture]]]:
        """Put each image's tokens in the place of its one. Also return where each then begins."""
        token, left = self._image_token, iter(sources)
        if (count := prompt.count(token)) != len(sources):
            raise RequestError(
                f"The chat template shows {count} images, and the messages have {len(sources)}. "
                "Put images in the user's messages, and no image's marker in the system's."
            )
        whole: list[int] = []
        pictures: list[tuple[int, Picture]] = []
        for each in prompt:
            if each != token:
                whole.append(each)
                continue
            for page in pages_of(next(left)):
                require_few(len(pictures) + 1)
                pictures.append((len(whole), picture := self._picture_of(page)))
                whole += picture.tokens
        return whole, pictures

    def _picture_of(self, image: Any) -> Picture:
        """Prepare an RGB image of Pillow's, unless one with the same pixels is known."""
        digest = hashlib.blake2b(repr(image.size).encode() + image.tobytes()).digest()
        with self._processor_lock:
            picture = self._pictures[digest] = self._pictures.get(digest) or self._prepared(image)
            return picture

    def _prepared(self, image: Any) -> Picture:
        processor = self._processor
        try:
            inputs = processor(
                text=processor.image_token,
                images=[image],
                add_special_tokens=False,
                input_data_format="channels_last",
                return_tensors="pt",
            )
        except (ValueError, ZeroDivisionError) as error:
            raise RequestError(
                f"The model cannot take an image of {image.width} by {image.height} pixels: {error}"
            ) from None
        pixels = {name: value for name, value in inputs.items() if name not in _OF_TEXT}
        return Picture(inputs["input_ids"][0].tolist(), pixels)

    def placed(self, picture: Picture, start: int) -> PlacedImage:
        """The picture whose tokens begin at `start` of a prompt. The tower runs once for it."""
        if picture.features is None:
            with self._tower_lock:
                if picture.features is None:
                    picture.features, picture.inputs = self._features_of(picture), {}
                    self._latest.append(picture)
        positions = start + np.flatnonzero(np.array(picture.tokens) == self._image_token)
        if len(positions) != len(picture.features):
            raise RequestError(
                f"The processor gives an image {len(positions)} tokens, and the model "
                f"{len(picture.features)}. Use the checkpoint's own processor files."
            )
        return PlacedImage(picture.key, positions, picture.features, picture)

    def _features_of(self, picture: Picture) -> torch.Tensor:
        tower = self._tower
        inputs = {
            name: value.to(tower.device, tower.dtype if value.is_floating_point() else None)
            for name, value in picture.inputs.items()
        }
        with torch.inference_mode(), evaluating(tower):
            parts = tower.get_image_features(**inputs, return_dict=True).pooler_output
            features = torch.cat([each.reshape(-1, each.shape[-1]) for each in parts])
        release_workers()
        return features

    def forget(self) -> None:
        self._latest.clear()
