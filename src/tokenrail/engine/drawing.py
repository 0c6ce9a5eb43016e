"""The draw after one pass: launching it, and giving each sample its tokens."""

from typing import NamedTuple

import torch

from tokenrail.engine.look_ups import ENDING, UNKNOWN
from tokenrail.engine.sample import Sample
from tokenrail.sampling.draws import DrawRow, Draws
from tokenrail.sampling.masks import MaskTable
from tokenrail.types.backend import BackendType


class Committed(NamedTuple):
    """The samples that need more than they got from `Drawing.commit`."""

    # For `Sample.advance`, before their next pass.
    slow: list[Sample]
    # For `Sample.catch_up`, which the next pass need not wait for.
    behind: list[Sample]
    # Those whose logits are NaN, and those whose logits no longer are, read without the cache.
    spoilt: list[Sample]
    cured: list[Sample]


class Drawing:
    """The rows of one pass's logits, with the samples that they are for."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples
        # They are noted now, as a sample that fails loses its draft.
        self._rows = [sample.draft.rows if sample.draft else [] for sample in samples]
        self.first_rows: dict[Sample, int] = {}
        self._draws: Draws | None = None

    def launch(
        self, logits: torch.Tensor, ready: set[Sample], masks: MaskTable, backend: BackendType
    ) -> None:
        """Start to draw, with the masks filled. A sample that is not ready gets another pass."""
        kept: list[DrawRow] = []
        for sample, rows in zip(self._samples, self._rows, strict=True):
            if sample in ready:
                self.first_rows[sample] = len(kept)
                kept += rows
        if not kept:
            return
        if len(kept) < len(logits):
            owners = [s for s, rows in zip(self._samples, self._rows, strict=True) for _ in rows]
            logits = logits[[index for index, sample in enumerate(owners) if sample in ready]]
        self._draws = Draws(logits, kept, masks, backend)

    def commit(self, ready: set[Sample]) -> Committed:
        """Wait for the device, and take each sample on to its next draft if a look-up can."""
        found = Committed([], [], [], [])
        if not self._draws:
            return found
        draws = self._draws.fetch()
        nan_rows, tokens, logits, masses = (
            draws.nan_rows(),
            draws.tokens,
            draws.logits,
            draws.masses,
        )
        for sample, first in self.first_rows.items():
            if sample not in ready or not (draft := sample.draft):
                continue
            if nan_rows and draft.rests_on(nan_rows, draws, first):
                found.spoilt.append(sample)
                continue
            if sample.shuns_cache:
                found.cured.append(sample)
            progress = UNKNOWN
            if look_ups := sample.look_ups:
                total, allowed = masses[2 * first], masses[2 * first + 1]
                progress = look_ups.take(tokens[first], logits[first], total, allowed)
            if progress is UNKNOWN:
                draft.read(draws, first)
                found.slow.append(sample)
            elif progress is ENDING or sample.submission.is_streamed:
                sample.is_ending, sample.has_news = progress is ENDING, True
                found.behind.append(sample)
        return found
