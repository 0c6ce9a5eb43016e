"""The tokens that one sequence adds to a pass, and what becomes of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenrail.engine.sequence import Sequence
from tokenrail.sampling.draws import DrawRow, Draws
from tokenrail.sampling.masks import MaskRows, allows
from tokenrail.speculation.drafter import Question

# No guess is added to a draft of this length.
_LONGEST_DRAFT = 256


class _Place(NamedTuple):
    """The token at one position is `forced`, or else drawn. It has a `row` if it needs logits."""

    forced: int | None
    row: DrawRow | None


class Draft:
    """While it grows, the sequence's matcher runs ahead with it."""

    def __init__(self, sequence: Sequence, masks: MaskRows, free_words: np.ndarray) -> None:
        self.sequence, self._masks, self._free_words = sequence, masks, free_words
        self.tokens = list(sequence.tokens)
        self._places: list[_Place] = []
        self._ahead: list[int] = []
        self._likely: int | None = None
        self._is_last_mask_filled = True
        self.is_open = True
        self._add_places()

    @property
    def rows(self) -> list[DrawRow]:
        return [place.row for place in self._places if place.row]

    def _add_place(self, forced: int | None) -> None:
        self.fill_last_mask()
        needs_logits = forced is None or self.sequence.request.params.logprobs is not None
        row = self.sequence.row(self.tokens, self._masks.add()) if needs_logits else None
        self._places.append(_Place(forced, row))
        self._is_last_mask_filled = row is None

    def _add_places(self) -> None:
        """Add the forced positions, and the free one after them."""
        while (jump := self.sequence.jump(self._ahead)).certain:
            for token in jump.certain:
                self._add_place(token)
                if not self._step(token):
                    return
        self._add_place(None)
        self._likely = jump.likely[0] if jump.likely else None
        self.is_open = self.sequence.plan is None and len(self._ahead) < _LONGEST_DRAFT

    def _step(self, token: int) -> bool:
        sequence = self.sequence
        self.fill_last_mask()
        self.is_open = (
            len(self._ahead) + 1 < sequence.room
            and (token not in sequence.request.stop_ids or bool(sequence.request.script))
            and (sequence.guide is None or sequence.guide.matcher.accept(token))
        )
        if self.is_open:
            self._ahead.append(token)
            self.tokens.append(token)
        return self.is_open

    def fill_last_mask(self) -> None:
        if not self._is_last_mask_filled and (row := self._places[-1].row):
            if self.sequence.guide:
                self.sequence.fill(
                    self._masks.words[row.mask], self.sequence.length + len(self._ahead)
                )
            else:
                self._masks.words[row.mask] = self._free_words
        self._is_last_mask_filled = True

    def question(self) -> Question:
        self.fill_last_mask()
        row, likely = self._places[-1].row, self._likely
        assert row
        return Question(
            self.sequence,
            row,
            likely if likely is not None and allows(self._masks.words[row.mask], likely) else None,
        )

    def add_guess(self, token: int | None) -> None:
        self.is_open = token is not None
        if token is not None and self._step(token):
            self._add_places()

    def commit(self, draws: Draws | None, indices: Iterator[int]) -> None:
        """Write what the draws bear out. `indices` are those of `rows` among the draws."""
        sequence, plan = self.sequence, self.sequence.plan
        if sequence.guide:
            sequence.guide.matcher.rollback(len(self._ahead))
        for (forced, row), drafted in zip(self._places, [*self._ahead, None], strict=True):
            index = next(indices) if row else 0
            if forced is not None:
                went_on = sequence.take(forced, draws if row else None, index)
            else:
                assert row and draws
                went_on = sequence.take_drawn(draws, index, self._masks.words[row.mask])
            if (
                not went_on
                or sequence.finish_reason
                or sequence.tokens[-1] != drafted
                or sequence.plan is not plan
            ):
                return
            sequence.unchanged = len(sequence.tokens)
