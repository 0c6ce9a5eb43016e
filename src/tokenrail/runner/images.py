"""How images join a pass: as embeddings, with their own positions and attention."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import torch

from tokenrail.kernels.attention import Lookahead

if TYPE_CHECKING:
    from tokenrail.runner.base import Work


class ImageTraits(NamedTuple):
    """How a model's text side treats the tokens of images."""

    # The id that they have for any embedding that the features do not replace.
    pad_id: int = 0
    # With multimodal RoPE, the axis of the positions that each frequency takes.
    rope_axes: np.ndarray | None = None
    # The layers in which a token of an image also attends to the image's later ones.
    bidirectional: Literal["none", "windowed", "all"] = "none"


class PlacedImage(NamedTuple):
    """An image in a prompt."""

    # A slot has this negative id at `positions`, which no other image has. All images have the
    # same placeholder, by which the prefix cache could not tell them apart.
    key: int
    positions: np.ndarray
    # `[positions, hidden size]`. DeepStack puts one more such block beside it for each of the
    # first layers, to whose output that is added.
    features: torch.Tensor
    # What must stay alive for the same image to be known again while this one is in use.
    owner: object = None


@dataclass(frozen=True, eq=False)
class PromptImages:
    """A prompt's images, in order."""

    placed: tuple[PlacedImage, ...]
    traits: ImageTraits
    # With multimodal RoPE, `[3, prompt length]`: each token's time, height and width.
    rope_positions: np.ndarray | None = None

    @property
    def end(self) -> int:
        """The prompt's length up to the end of its last image."""
        return int(self.placed[-1].positions[-1]) + 1

    def keyed(self, prompt: list[int]) -> np.ndarray:
        """The prompt as a runner knows it, with each image's key in place of its placeholders."""
        array = np.array(prompt, np.int32)
        for image in self.placed:
            array[image.positions] = image.key
        return array

    @functools.cached_property
    def _ahead(self) -> np.ndarray:
        """How many later tokens each token attends to. The last entry stands for all the rest."""
        ahead = np.zeros(self.end + 1, np.int64)
        for image in self.placed if self.traits.bidirectional != "none" else ():
            for run in np.split(image.positions, np.flatnonzero(np.diff(image.positions) > 1) + 1):
                ahead[run] = run[-1] - run
        return ahead

    def ahead_of(self, indices: np.ndarray) -> np.ndarray:
        return self._ahead.take(indices, mode="clip")

    def cut_at(self, length: int) -> int:
        """The first length from `length` on at which a pass may end."""
        return length + int(self._ahead[min(length - 1, self.end)])

    def positions_of(self, indices: np.ndarray) -> np.ndarray:
        """RoPE's positions of the tokens at those indices, which may be past the prompt."""
        if self.rope_positions is None:
            return indices
        last = self.rope_positions.shape[1] - 1
        following = self.rope_positions.max() + indices - last
        return np.where(
            indices > last, following, self.rope_positions.take(indices, 1, mode="clip")
        )


class ImageRows(NamedTuple):
    """The rows of a pass that belong to images, and what they change for all its rows."""

    rows: np.ndarray
    features: torch.Tensor
    traits: ImageTraits
    # `[3, tokens]`, with multimodal RoPE.
    rope_positions: np.ndarray | None
    lookahead: Lookahead | None


def take_images(
    queued: "list[Work]", ids: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, ImageRows | None]:
    """Find a pass's rows of images, and give those the padding's id in `ids`.

    `indices` are the tokens' places in their sequences. Return RoPE's positions of text too, which
    fall behind those after an image that has multimodal RoPE.
    """
    if not (known := next((work.slot.images for work in queued if work.slot.images), None)):
        return indices, None
    traits, rows, features, end = known.traits, [], [], 0
    positions, ahead = np.tile(indices, (3, 1)), np.zeros_like(indices)
    for slot, start, _ in queued:
        first, end = end, end + len(slot.tokens) - start
        if not slot.images:
            continue
        positions[:, first:end] = slot.images.positions_of(indices[first:end])
        ahead[first:end] = slot.images.ahead_of(indices[first:end])
        for image in slot.images.placed:
            low, high = image.positions.searchsorted([start, len(slot.tokens)])
            if low < high:
                rows.append(image.positions[low:high] + first - start)
                features.append(image.features[low:high])
        # The kernels would read cells that the slot does not have.
        assert first == end or not ahead[end - 1]
    if not rows:
        return positions[0], None
    ids[joined := np.concatenate(rows)] = traits.pad_id
    lookahead = Lookahead(ahead, traits.bidirectional == "windowed") if ahead.any() else None
    on_axes = None if known.rope_positions is None else positions
    return positions[0], ImageRows(joined, torch.cat(features), traits, on_axes, lookahead)
