"""Turn texts into vectors that are near where the texts mean the same, with a small model."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenrail.errors import describe
from tokenrail.pacing import checkpoint

logger = logging.getLogger("tokenrail")

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# It was trained on no longer texts.
_MOST_TOKENS = 256
_MOST_CHARACTERS = 16 * _MOST_TOKENS
_BATCH = 16


class Embedder:
    def __init__(self) -> None:
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self._model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """A row of length 1 for each text."""
        vectors = np.empty((len(texts), self._model.config.hidden_size), np.float32)
        # Texts of like lengths need little padding.
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for start in range(0, len(order), _BATCH):
            checkpoint()
            rows = order[start : start + _BATCH]
            vectors[rows] = self._of_batch([texts[index] for index in rows])
        return vectors

    def _of_batch(self, texts: list[str]) -> Any:
        import torch

        texts = [text[:_MOST_CHARACTERS].encode(errors="replace").decode() for text in texts]
        encoded = self._tokenizer(texts)["input_ids"]
        # The tokenizer's own padding would change its state, and threads share it.
        ids = [torch.tensor([*each[:-1][: _MOST_TOKENS - 1], each[-1]]) for each in encoded]
        padded = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
        is_token = padded != self._tokenizer.pad_token_id
        with torch.inference_mode():
            states = self._model(padded, attention_mask=is_token).last_hidden_state
            return torch.nn.functional.normalize((states * is_token[..., None]).sum(1)).numpy()


@functools.cache
def embedder() -> Embedder | None:
    """The model, which is fetched on first use. None, with a warning, if it cannot be had."""
    try:
        return Embedder()
    except OSError as error:
        logger.warning(
            f"{MODEL} cannot be loaded, so examples are compared by their spelling alone, and "
            f"labels will be right less often. {describe(error):.200}"
        )
        return None
