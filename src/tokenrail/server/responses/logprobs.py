"""The logprobs of a response's text, without those of its reasoning, markers and calls."""

import collections

from tokenrail.engine.request import Request
from tokenrail.types.results import Logprob


class TextLogprobs:
    """Matches the text of a reply's blocks, as it comes, with the tokens that spell it."""

    def __init__(self, request: Request) -> None:
        self._request, self._data = request, bytearray()
        # The entries that no text has taken, each with the end of its bytes.
        self._waiting: collections.deque[tuple[Logprob, int]] = collections.deque()
        self._position, self._is_in_text = 0, False

    def add(self, entries: list[Logprob]) -> None:
        for entry in entries:
            self._data += self._request.bytes_of(entry.token_id)
            self._waiting.append((entry, len(self._data)))

    def take(self, text: str) -> list[Logprob]:
        """The entries of the next words of a text block. Each is given once."""
        if not self._is_in_text:
            self._is_in_text = True
            self._position = self._request.reply.starts_in(self._data, 0).content or 0
        start, taken = self._find(text), []
        while self._waiting:
            entry, end = self._waiting[0]
            if end - len(self._request.bytes_of(entry.token_id)) >= self._position:
                break
            self._waiting.popleft()
            taken += [entry] if end > start else []
        return taken

    def _find(self, text: str) -> int:
        """Go past a text, and return where it starts."""
        wanted, start = text.encode(), self._position
        if (found := self._data.find(wanted, start)) >= 0:
            start, self._position = found, found + len(wanted)
        elif "\ufffd" in text:
            # Those bytes are no character, and so were never held back.
            self._position = len(self._data)
        return start
