"""The text of a file, as `extract` reads it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

_PAGE_BREAK = "\n\n"


@dataclass(frozen=True)
class Document:
    """A text, and where its pages start if it has pages."""

    text: str
    # The offset in `text` of each page's start. The first is 0.
    page_starts: tuple[int, ...] = ()
    # What the file has that is missing from `text`, such as scanned pages, and what to do.
    warning: str | None = None
    # The pages of a PDF file that have pictures in place of text, counted from 1.
    scans: tuple[int, ...] = ()
    # What a model has yet to read with its eyes: an image, or the path of the file with `scans`.
    pictured: Any = None

    @classmethod
    def of_pages(cls, pages: Sequence[str], **others: Any) -> Self:
        starts = itertools.accumulate((len(page + _PAGE_BREAK) for page in pages[:-1]), initial=0)
        return cls(_PAGE_BREAK.join(pages), tuple(starts), **others)

    def pages(self) -> list[str]:
        """The texts that `of_pages` was given."""
        bounds = itertools.pairwise([*self.page_starts, len(self.text + _PAGE_BREAK)])
        return [self.text[start : end - len(_PAGE_BREAK)] for start, end in bounds]

    def page_at(self, offset: int) -> int | None:
        """The page that has this offset, counted from 1."""
        return bisect.bisect_right(self.page_starts, offset) or None
