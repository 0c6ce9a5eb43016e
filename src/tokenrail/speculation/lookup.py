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
            self.data += (token < len(token_bytes) and token_bytes[token]) or b"\xff"
            self.ends.append(len(self.data))
            self.tokens.append(token)


class LookupDrafter(Drafter):
    def __init__(self, vocabulary: Vocabulary, sizes: range, *limits: int) -> None:
        super().__init__(*limits)
        self._vocabulary, self._sizes = vocabulary, sizes
        self._texts: dict[Hashable, _Text] = {}

    def guess(self, questions: list[Question]) -> list[int | None]:
        return [self._guess(question) for question in questions]

    def _guess(self, question: Question) -> int | None:
        if question.likely is not None:
            return question.likely
        text = self._texts.get(question.sequence) or self._texts.setdefault(
            question.sequence, _Text()
        )
        text.update(question.row.tokens[: question.row.length], self._vocabulary.token_bytes)
        words = question.row.mask
        return next((token for token in self._continuations(text) if allows(words, token)), None)

    def _continuations(self, text: _Text) -> Iterator[int]:
        data, ends = text.data, text.ends
        for size in reversed(range(self._sizes.start, min(self._sizes.stop, len(text.tokens)))):
            tail, before = data[ends[-size - 1] :], len(data) - 1
            for _ in range(_MOST_OCCURRENCES):
                start = data.rfind(tail, 0, before)
                if start < 0:
                    break
                end = start + len(tail)
                index = bisect.bisect(ends, end)
                rest = self._vocabulary.fewest_tokens(bytes(data[end : ends[index]]))
                yield from [text.tokens[index - 1]] if ends[index - 1] == end else (rest or [])[:1]
                before = end - 1

    def forget(self, sequence: Hashable) -> None:
        self._texts.pop(sequence, None)

    def reset(self) -> None:
        self._texts.clear()
