"""N-gram lookup: guess that the output goes on as its last tokens did earlier in the text.

The search is over bytes, because a word that follows a space in the prompt and a quote in the
output is split into different tokens.

In JSON it also guesses where a copied string ends. If that is right, the same pass reads the next
key too, which saves a pass for each field.
"""

import bisect
import re
from collections.abc import Hashable, Iterator

from tokenrail.bitmask import allows
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.speculation.drafter import Drafter, Question

_MOST_OCCURRENCES = 4
# The end of some JSON, within a string that is a value and still short.
_SHORT_VALUE = re.compile(rb'(?:":|\[|",)\s*"([^"\\\n]{0,32})\Z')
_VALUE_BYTES = 64
_END_OF_CLAUSE = re.compile(rb"[,.;:!?](?:\s|\xff|\Z)|\n|\xff")
_NAME_OR_NUMBER = re.compile(rb"[A-Z0-9]\S*(?: [A-Z0-9]\S*)*")
_LOWER_CASE_WORD = re.compile(rb" [a-z]")


class _Text:
    """A sequence's bytes, and where each of its tokens ends."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.data = bytearray()
        self.ends = [0]

    def bytes_at(self, index: int) -> bytearray:
        return self.data[self.ends[index] : self.ends[index + 1]]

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


def _ends_value(value: bytes, following: bytearray) -> bool:
    """Whether a value that is being copied is likely to end before those bytes of its source."""
    if _END_OF_CLAUSE.match(following):
        return True
    return bool(_NAME_OR_NUMBER.fullmatch(value) and _LOWER_CASE_WORD.match(following))


class LookupDrafter(Drafter):
    """Guesses the tokens that followed the same n-gram earlier in the sequence."""

    def __init__(self, vocabulary: Vocabulary, sizes: range, *limits: int) -> None:
        super().__init__(*limits)
        self._vocabulary, self._sizes = vocabulary, sizes
        self._texts: dict[Hashable, _Text] = {}
        # The first blank token that followed each opening bracket, in the latest output.
        self._layouts: dict[int, int] = {}
        closers = (vocabulary.fewest_tokens(text) for text in (b'",', b'"'))
        self._closers = [tokens[0] for tokens in closers if tokens]

    def guess(self, questions: list[Question]) -> list[int | None]:
        return [self._guess(question) for question in questions]

    def _guess(self, question: Question) -> int | None:
        if question.likely is not None:
            return question.likely
        if (text := self._texts.get(question.sequence)) is None:
            text = self._texts[question.sequence] = _Text()
        text.update(question.row.tokens[: question.row.length], self._vocabulary.token_bytes)
        candidates = self._candidates(text, question.row.prompt_length)
        return next((token for token in candidates if allows(question.row.mask, token)), None)

    def _candidates(self, text: _Text, prompt_length: int) -> Iterator[int]:
        """Yield the guesses, with the likeliest first."""
        data, start = text.data, text.ends[prompt_length]
        opening = text.tokens[prompt_length : prompt_length + 2]
        is_json = data[start : start + 1] in (b"{", b"[")
        if is_json and len(opening) == 1 and opening[0] in self._layouts:
            yield self._layouts[opening[0]]
        elif is_json and len(opening) > 1 and text.bytes_at(prompt_length + 1).isspace():
            self._layouts[opening[0]] = opening[1]
        value = is_json and _SHORT_VALUE.search(data, max(start, len(data) - _VALUE_BYTES))
        if value and not value[1]:
            # What followed another opening quote is another field's value.
            return
        for token, source in self._continuations(text):
            if value and _ends_value(value[1], data[source : source + 2]):
                # A vocabulary may have several such tokens, of which a model keeps to one.
                places = reversed(range(prompt_length, len(text.tokens)))
                yield from (text.tokens[at] for at in places if text.bytes_at(at)[:2] == b'",')
                yield from self._closers
            yield token

    def _continuations(self, text: _Text) -> Iterator[tuple[int, int]]:
        """Yield each token that followed the text's end earlier, and where. Long n-grams lead."""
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
                    yield text.tokens[index - 1], end
                elif rest := self._vocabulary.fewest_tokens(bytes(data[end : ends[index]])):
                    yield rest[0], end
                before = end - 1

    def forget(self, sequence: Hashable) -> None:
        self._texts.pop(sequence, None)

    def reset(self) -> None:
        self._texts.clear()
