"""How an image's features join a pass, in place of its tokens' embeddings."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    from tokenrail.runner.base import Work


class PlacedImage(NamedTuple):
    """An image in a prompt."""

    # A slot has this negative id at `positions`, which no other image has. All images have the
    # same placeholder, by which the prefix cache could not tell them apart.
    key: int
    positions: np.ndarray
    # `[positions, hidden size]`
    features: torch.Tensor
    # What must stay alive for the same image to be known again while this one is in use.
    owner: object = None


class ImageRows(NamedTuple):
    """The rows of a pass that belong to images, and their embeddings."""

    rows: np.ndarray
    features: torch.Tensor


def take_image_rows(queued: "list[Work]", ids: np.ndarray) -> ImageRows | None:
    """Find a pass's rows of images, and give those the id 0 in `ids`."""
    rows, features, first = [], [], 0
    for slot, start, _ in queued:
        for image in slot.images:
            low, high = image.positions.searchsorted([start, len(slot.tokens)])
            if low < high:
                rows.append(image.positions[low:high] + first - start)
                features.append(image.features[low:high])
        first += len(slot.tokens) - start
    if not rows:
        return None
    found = ImageRows(np.concatenate(rows), torch.cat(features))
    ids[found.rows] = 0
    return found
