"""A tokenizer's tokens, arranged for computing masks."""

import bisect
from collections.abc import Iterable, Sequence

import numpy as np

from tokenrail.grammar.masks import walk
from tokenrail.pacing import cached_property


class Trie:
    """Entry `i` is what remains of token `tokens[i]`, from `starts[i]` in the vocabulary's
    bytes."""

    __slots__ = ("nodes", "starts", "tokens")

    def __init__(self, nodes: np.ndarray, tokens: np.ndarray, starts: np.ndarray) -> None:
        self.nodes, self.tokens, self.starts = nodes, tokens, starts


class Vocabulary:
    def __init__(self, token_bytes: Sequence[bytes | None], stop_ids: Iterable[int]) -> None:
        self.stop_ids = tuple(stop_ids)
        self.size = max(len(token_bytes), max(self.stop_ids, default=0) + 1)
        self.words = (self.size + 31) // 32
        self.token_bytes = [spelled or b"" for spelled in token_bytes]
        self.token_bytes += [b""] * (self.size - len(token_bytes))
        for token in self.stop_ids:
            self.token_bytes[token] = b""
        self._spelled = b"".join(self.token_bytes)
        self._spelled_array = np.frombuffer(self._spelled, np.uint8)
        lengths = np.fromiter(map(len, self.token_bytes), np.int32, self.size)
        self.longest = int(lengths.max())
        self._ends = lengths.cumsum(dtype=np.int32)
        order = sorted(np.flatnonzero(lengths).tolist(), key=self.token_bytes.__getitem__)
        self._sorted = [self.token_bytes[token] for token in order]
        tokens = np.array(order, np.int32)
        self.trie = self._trie(tokens, self._ends[tokens] - lengths[tokens])
        # The mask of every token that stands for text.
        self.ordinary = np.zeros(self.words, np.int32)
        walk.set_bits(self.ordinary, tokens)
        self._stop_array = np.array(self.stop_ids, np.int32)

    def allow_stop(self, words: np.ndarray) -> None:
        walk.set_bits(words, self._stop_array)

    def _trie(self, tokens: np.ndarray, starts: np.ndarray) -> Trie:
        nodes = walk.build_trie(self._spelled_array, starts, self._ends[tokens])
        return Trie(nodes, tokens, starts)

    def remainders(self, trie: Trie, nodes: np.ndarray) -> Trie:
        """The trie of what the entries under `nodes` hold from those nodes on."""
        rows = trie.nodes[nodes]
        firsts = rows[:, walk.FIRST]
        counts = trie.nodes[rows[:, walk.SKIP], walk.FIRST] - firsts
        entries = np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        tokens = trie.tokens[entries]
        starts = trie.starts[entries] + np.repeat(rows[:, walk.DEPTH], counts)
        spans = zip(starts.tolist(), self._ends[tokens].tolist(), strict=True)
        texts = [self._spelled[start:end] for start, end in spans]
        order = sorted(range(len(texts)), key=texts.__getitem__)
        return self._trie(tokens[order], starts[order])

    def begins_token(self, prefix: bytes) -> bool:
        place = bisect.bisect_left(self._sorted, prefix)
        return place < len(self._sorted) and self._sorted[place].startswith(prefix)

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """Of tokens with equal bytes the last wins, as byte-fallback tokens come first."""
        return {spelled: token for token, spelled in enumerate(self.token_bytes) if spelled}

    def fewest_tokens(self, text: bytes) -> list[int] | None:
        """The shortest spelling of `text`, or None if the tokens cannot spell it."""
        best: list[tuple[int, int] | None] = [None] * len(text) + [(0, 0)]
        for start in reversed(range(len(text))):
            place = 0
            for end in range(start + 1, len(text) + 1):
                piece = text[start:end]
                place = bisect.bisect_left(self._sorted, piece, place)
                if place == len(self._sorted) or not self._sorted[place].startswith(piece):
                    break
                rest, known = best[end], best[start]
                if rest and self._sorted[place] == piece and (not known or rest[0] < known[0]):
                    best[start] = (rest[0] + 1, end)
        tokens, start = [], 0
        while start < len(text):
            if (choice := best[start]) is None:
                return None
            tokens.append(self.ids[text[start : choice[1]]])
            start = choice[1]
        return tokens
