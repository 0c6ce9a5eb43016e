"""Turn images into a prompt's tokens and features, with the model's own processor and tower."""

import collections
import contextlib
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tokenrail.chat.images import require_few
from tokenrail.documents.images import pages_of
from tokenrail.errors import RequestError, Unsuited, describe
from tokenrail.runner.images import PlacedImage, PromptImages
from tokenrail.runner.vision.parts import VisionParts
from tokenrail.runner.vision.tower import features_in
from tokenrail.tokenizer.base import Tokenizer

# The features of so many images stay after their requests have ended.
_CACHED_IMAGES = 32
_keys = itertools.count(-1, -1)


class Picture:
    """One image: the tokens that stand for it, and what the tower takes until it has run."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.key, self.inputs = next(_keys), inputs
        self.tokens: list[int] = inputs["input_ids"][0].tolist()
        self.grid = inputs.get("image_grid_thw")
        self.features: torch.Tensor | None = None


class Vision:
    """A model's way to see. Nothing is loaded before the first image.

    Its work is done on the thread that prepares a request, so the engine goes on meanwhile.
    """

    def __init__(
        self, parts: VisionParts, tokenizer: Tokenizer, is_shared: bool, has_own_template: bool
    ) -> None:
        """With `has_own_template` the user has chosen the tokenizer or its chat template."""
        self._parts, self._tokenizer, self._has_own_template = parts, tokenizer, has_own_template
        self.has_tower = parts.has_tower
        self._pictures: weakref.WeakValueDictionary[bytes, Picture] = weakref.WeakValueDictionary()
        # Whoever shares the model may train its tower between two calls.
        self._most_cached = 0 if is_shared else _CACHED_IMAGES
        self._latest: collections.OrderedDict[int, Picture] = collections.OrderedDict()
        # Why the model takes no images, once its first has shown that.
        self._refusal: str | None = None
        self._is_checked = False
        self._lock, self._tower_lock = threading.Lock(), threading.Lock()

    def require_sight(self) -> None:
        """Raise `RequestError` with the reason, unless the model takes images."""
        if self._refusal:
            raise RequestError(self._refusal)
        with self._refusing():
            self._parts.require_tower()

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Unsuited as error:
            self._refusal = (
                f"{self._parts.name} takes no images here, as {error}. Send only text, or use a "
                "vision-language model such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
            raise RequestError(self._refusal) from error

    @functools.cached_property
    def _processor(self) -> Any:
        with self._lock, self._refusing():
            return self._parts.processor

    def template_options(self, given: Any) -> Any:
        """Add the processor's chat template, as the tokenizer's may show no image."""
        template = self._processor.chat_template
        is_other = isinstance(template, str) and template != self._tokenizer.chat_template
        # What is no mapping is refused later.
        if self._has_own_template or not (is_other and isinstance(given, Mapping | None)):
            return given
        return {"chat_template": template, **(given or {})}

    def expanded(self, prompt: list[int], sources: list[Any]) -> tuple[list[int], list[Picture]]:
        """Put each image's tokens in the place of the one marker that the template writes."""
        processor = self._processor
        marker = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        if (count := prompt.count(marker)) != len(sources):
            raise RequestError(
                f"The chat template shows {count} images, and the messages have {len(sources)}. "
                "Put images in the user's messages, and no image's marker in the system's."
            )
        pictures: list[Picture] = []
        marks = [index for index, token in enumerate(prompt) if token == marker]
        whole = prompt[: marks[0]]
        for source, mark, end in zip(sources, marks, [*marks[1:], len(prompt)], strict=True):
            for page in pages_of(source):
                require_few(len(pictures) + 1)
                pictures.append(self._picture_of(page))
                self._extend(whole, pictures[-1].tokens)
            self._extend(whole, prompt[mark + 1 : end])
        return whole, pictures

    def _extend(self, tokens: list[int], more: list[int]) -> None:
        """Add tokens, joining the two that meet as the tokenizer would: Gemma 3's line breaks."""
        seam = [*tokens[-1:], *more[:1]]
        texts = list(map(self._tokenizer.bytes_of, seam))
        markers = self._tokenizer.added_tokens.values()
        if len(seam) == 2 and all(
            text.isspace() or (text and text.isascii() and token not in markers)
            for token, text in zip(seam, texts, strict=True)
        ):
            tokens[-1:] = self._tokenizer.encode_plain(b"".join(texts).decode())
            more = more[1:]
        tokens += more

    def _picture_of(self, image: Any) -> Picture:
        """Prepare an RGB image of Pillow's, unless one with the same pixels is known."""
        digest = hashlib.blake2b(repr(image.size).encode() + image.tobytes()).digest()
        processor = self._processor
        with self._lock:
            picture = self._pictures.get(digest) or _prepared(processor, image)
            self._pictures[digest] = picture
            return picture

    def placed(self, prompt: list[int], pictures: list[Picture]) -> PromptImages:
        """The pictures in a prompt that `expanded` has made. The tower runs once for each."""
        for picture in pictures:
            if picture.features is None:
                with self._tower_lock, self._refusing():
                    self.require_sight()
                    if picture.features is None:
                        self._encode(picture)
            with self._lock:
                self._latest[picture.key] = self._latest.pop(picture.key, picture)
                while len(self._latest) > self._most_cached:
                    self._latest.popitem(last=False)
        return self._images_in(prompt, [(each, each.features) for each in pictures])

    def _encode(self, picture: Picture) -> None:
        tower = self._parts.tower
        try:
            encoded = tower.encode(picture.inputs)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise RequestError(
                f"The model's tower failed on an image: {describe(error)}"
            ) from error
        features = features_in(encoded)
        if not self._is_checked:
            self._parts.check(
                picture.inputs, encoded, lambda ids: self._images_in(ids, [(picture, features)])
            )
            self._is_checked = True
        picture.features, picture.inputs = features, {}

    def _images_in(self, prompt: list[int], pictures: list[tuple[Picture, Any]]) -> PromptImages:
        tower = self._parts.tower
        positions = np.flatnonzero(np.array(prompt) == tower.image_token)
        counts = [len(features) for _, features in pictures]
        if len(positions) != sum(counts):
            raise RequestError(
                f"The prompt has {len(positions)} tokens for images, and the model gives them "
                f"{sum(counts)}. Use the checkpoint's own processor files, and put no image's "
                "marker in the system's message."
            )
        own = np.split(positions, np.cumsum(counts[:-1], dtype=int))
        placed = (
            PlacedImage(picture.key, places, features, picture)
            for (picture, features), places in zip(pictures, own, strict=True)
        )
        grids = [picture.grid for picture, _ in pictures]
        return PromptImages(tuple(placed), tower.traits, tower.rope_positions(prompt, grids))

    def forget(self) -> None:
        with self._lock:
            self._latest.clear()


def _prepared(processor: Any, image: Any) -> Picture:
    try:
        inputs = processor(
            text=processor.image_token,
            images=[image],
            add_special_tokens=False,
            return_tensors="pt",
        )
    except (ValueError, ZeroDivisionError) as error:
        raise RequestError(
            f"The model cannot take an image of {image.width} by {image.height} pixels: {error}"
        ) from None
    return Picture(dict(inputs))
