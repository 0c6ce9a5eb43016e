"""The text of a file, as `extract` reads it."""

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class Document:
    """A text, and where its pages start if it has pages."""

    text: str
    # The offset in `text` of each page's start. The first is 0.
    page_starts: tuple[int, ...] = ()
    # What the file has that is missing from `text`, such as scanned pages, and what to do.
    warning: str | None = None

    def page_at(self, offset: int) -> int | None:
        """The page that has this offset, counted from 1."""
        return bisect.bisect_right(self.page_starts, offset) or None
