"""N-gram lookup: guess that the output goes on as its last tokens did earlier in the text.

The search is over bytes, because a word that follows a space in the prompt and a quote in the
output is split into different tokens.
"""

import bisect
from collections.abc import Hashable, Iterator

from tokenrail.bitmask import allows
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.speculation.drafter import Drafter, Question

_MOST_OCCURRENCES = 4


class _Text:
    """A sequence's bytes, and where each of its tokens ends."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.data = bytearray()
        self.ends = [0]

    def update(self, tokens: list[int], token_bytes: list[bytes]) -> None:
        kept = min(len(tokens), len(self.tokens))
        while self.tokens[:kept] != tokens[:kept]:
            kept -= 1
        del self.data[self.ends[kept] :], self.ends[kept + 1 :], self.tokens[kept:]
        for token in tokens[kept:]:
            data = token_bytes[token] if token < len(token_bytes) else b""
            # No text has this byte, so it stands for a token without any.
            self.data += data or b"\xff"
            self.ends.append(len(self.data))
            self.tokens.append(token)


class LookupDrafter(Drafter):
    """Guesses the tokens that followed the same n-gram earlier in the sequence."""

    def __init__(self, vocabulary: Vocabulary, sizes: range, *limits: int) -> None:
        super().__init__(*limits)
        self._vocabulary, self._sizes = vocabulary, sizes
        self._texts: dict[Hashable, _Text] = {}

    def guess(self, questions: list[Question]) -> list[int | None]:
        return [self._guess(question) for question in questions]

    def _guess(self, question: Question) -> int | None:
        if question.likely is not None:
            return question.likely
        if (text := self._texts.get(question.sequence)) is None:
            text = self._texts[question.sequence] = _Text()
        text.update(question.row.tokens[: question.row.length], self._vocabulary.token_bytes)
        words = question.row.mask
        return next((token for token in self._continuations(text) if allows(words, token)), None)

    def _continuations(self, text: _Text) -> Iterator[int]:
        """Yield the tokens that followed the text's end earlier, for the longest n-gram first."""
        data, ends = text.data, text.ends
        for size in reversed(range(self._sizes.start, min(self._sizes.stop, len(text.tokens)))):
            tail, before = data[ends[-size - 1] :], len(data) - 1
            for _ in range(_MOST_OCCURRENCES):
                start = data.rfind(tail, 0, before)
                if start < 0:
                    break
                end = start + len(tail)
                index = bisect.bisect(ends, end)
                if ends[index - 1] == end:
                    yield text.tokens[index - 1]
                elif rest := self._vocabulary.fewest_tokens(bytes(data[end : ends[index]])):
                    yield rest[0]
                before = end - 1

    def forget(self, sequence: Hashable) -> None:
        self._texts.pop(sequence, None)

    def reset(self) -> None:
        self._texts.clear()
