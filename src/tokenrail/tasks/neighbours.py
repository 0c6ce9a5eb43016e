"""Find the examples that are most like a text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenrail.models.embedding import Embedder

# How much their meaning counts in the likeness of two texts. The rest is for their spelling.
_MEANING = 0.7
# Of a long text, so many characters are compared.
_MOST_CHARACTERS = 6000


class Neighbours:
    """An index of texts by their runs of letters, and with an `embedder` by their meaning too."""

    def __init__(self, texts: Sequence[str], embedder: Embedder | None = None) -> None:
        # It takes a second to import.
        from sklearn.feature_extraction.text import TfidfVectorizer

        # Runs of letters serve any language, with or without spaces.
        self._vectorizer = TfidfVectorizer(
            analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, dtype=np.float32
        )
        self._spellings = self._vectorizer.fit_transform(map(_compared, texts))
        self._embedder = embedder
        self._meanings = embedder.embed(texts) if embedder else np.empty(0)

    def likeness_to(self, text: str) -> np.ndarray:
        """How like the text each of the index's is, up to 1."""
        spelling = self._spellings @ self._vectorizer.transform([_compared(text)]).T
        meaning = self._meanings @ self._embedder.embed([text]).T if self._embedder else None
        return _mixed(spelling, meaning)[:, 0]

    def likeness_between(self, rows: Any, columns: Any) -> np.ndarray:
        """The same for pairs of the index's own texts, by their indices or a slice."""
        meaning = self._meanings[rows] @ self._meanings[columns].T if self._embedder else None
        return _mixed(self._spellings[rows] @ self._spellings[columns].T, meaning)


def _compared(text: str) -> str:
    # The vectorizer refuses texts that are all empty.
    return text[:_MOST_CHARACTERS].strip() or "-"


def _mixed(spelling: Any, meaning: np.ndarray | None) -> np.ndarray:
    if meaning is None:
        return spelling.toarray()
    return _MEANING * meaning + (1 - _MEANING) * spelling.toarray()


def likest_first(likeness: np.ndarray) -> np.ndarray:
    return np.argsort(-likeness, kind="stable")
