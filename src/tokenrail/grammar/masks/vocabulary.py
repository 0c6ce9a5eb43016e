"""A tokenizer's tokens, arranged for computing masks."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tokenrail.bitmask import word_count
from tokenrail.grammar.core.tokens import MARK, MARKED
from tokenrail.grammar.masks import walk
from tokenrail.pacing import cached_property, checkpoint

# A walk of a trie with more entries takes whole branches in one go.
_LARGE_TRIE = 4000
_NONE = np.empty(0, np.int32)


class Trie:
    """A trie of tokens, or of their remainders.

    Entry `i` is what remains of token `tokens[i]`, from `starts[i]` in the vocabulary's bytes.
    """

    __slots__ = ("first", "kinds", "nodes", "scans", "shortcuts", "starts", "string_ends", "tokens")

    def __init__(self, nodes: np.ndarray, tokens: np.ndarray, starts: np.ndarray) -> None:
        self.nodes, self.tokens, self.starts = nodes, tokens, starts
        # One bit for each byte that an entry begins with.
        roots = nodes[:-1, walk.BYTE][nodes[:-1, walk.DEPTH] == 0]
        self.first = sum(1 << byte for byte in roots.tolist())
        is_large = len(tokens) > _LARGE_TRIE
        self.kinds = walk.kinds_under(nodes, walk.KIND_BITS) if is_large else _NONE
        # Only the whole vocabulary's trie has them.
        self.shortcuts = _NONE
        # The scanner's results for this trie, by lexeme.
        self.scans: dict[Any, Any] = {}
        # Worked out when needed: the tokens that would close a JSON string, by what they add to it.
        self.string_ends: dict[str, list[int]] | None = None


class Vocabulary:
    """The bytes of each token, and their trie. Stop tokens have no bytes."""

    def __init__(self, token_bytes: Sequence[bytes | None], stop_ids: Iterable[int]) -> None:
        self.stop_ids = tuple(stop_ids)
        self.size = max(len(token_bytes), max(self.stop_ids, default=0) + 1)
        self.words = word_count(self.size)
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
        self.trie.shortcuts = walk.shortcuts_of(self.trie.nodes)
        self._roots = self.trie.shortcuts[-256:]
        self._stop_array = np.array(self.stop_ids, np.int32)

    @cached_property
    def not_starting_with_quote(self) -> np.ndarray:
        words = np.zeros(self.words, np.int32)
        if (root := self._roots[ord('"')]) >= 0:
            walk.set_bits(words, self.remainders(self.trie, np.array([root]), None)[0])
        return ~words

    @cached_property
    def without_quote(self) -> np.ndarray:
        """The bitmask of the tokens that have no quote."""
        words = np.zeros(self.words, np.int32)
        walk.set_bits(words, np.flatnonzero(self._has_quote).astype(np.int32))
        return ~words

    @cached_property
    def quotes_before(self) -> np.ndarray:
        """How many of the trie's entries before each have a quote."""
        return walk.count_unset(self.without_quote, self.trie.tokens)

    def allow_stop(self, words: np.ndarray) -> None:
        walk.set_bits(words, self._stop_array)

    def _trie(self, tokens: np.ndarray, starts: np.ndarray) -> Trie:
        nodes = walk.build_trie(self._spelled_array, starts, self._ends[tokens])
        return Trie(nodes, tokens, starts)

    def remainders(self, trie: Trie, nodes: np.ndarray, read: np.ndarray | None) -> np.ndarray:
        """What the entries under `nodes` hold from those nodes on: a row of tokens, and of starts.

        The tokens of the bitmask `read` are left out.
        """
        return walk.entries_under(
            trie.nodes, trie.tokens, trie.starts, nodes, _NONE if read is None else read
        )

    def trie_of(self, entries: np.ndarray) -> Trie:
        tokens, starts = np.ascontiguousarray(entries)
        order = walk.sort_entries(self._spelled_array, starts, self._ends[tokens])
        return self._trie(tokens[order], starts[order])

    def begins_token(self, prefix: bytes) -> bool:
        place = bisect.bisect_left(self._sorted, prefix)
        return place < len(self._sorted) and self._sorted[place].startswith(prefix)

    def tokens_that_begin(self, text: bytes) -> Iterator[int]:
        """The tokens whose bytes are a start of `text`."""
        for size in range(1, min(len(text), self.longest) + 1):
            first = bisect.bisect_left(self._sorted, text[:size])
            yield from self.trie.tokens[first : bisect.bisect(self._sorted, text[:size])].tolist()

    def first_open_token(self, text: bytes, next_bytes: int) -> int:
        """The first place at which a token could begin that runs on past `text`, or else its end.

        `next_bytes` has a bit for each byte that may follow the text.
        """
        wanted = next_bytes.to_bytes(32, "little")
        return walk.first_open_token(self.trie.nodes, self.trie.shortcuts, text, wanted)

    def entries_with_quote(self, trie: Trie) -> Iterator[tuple[int, bytes]]:
        """Each token of `trie` that has a quote, and what remains of it there."""
        kept = self._has_quote[trie.tokens]
        tokens = trie.tokens[kept]
        spans = zip(trie.starts[kept].tolist(), self._ends[tokens].tolist(), strict=True)
        return zip(tokens.tolist(), (self._spelled[a:b] for a, b in spans), strict=True)

    @cached_property
    def _has_quote(self) -> np.ndarray:
        found = np.zeros(self.size, bool)
        found[self._ends.searchsorted(np.flatnonzero(self._spelled_array == ord('"')), "right")] = (
            True
        )
        return found

    def fewest_tokens(self, text: bytes) -> list[int] | None:
        """The shortest spelling of `text`, or None if the tokens cannot spell it.

        Of tokens with equal bytes the last wins, as byte-fallback tokens come first.
        """
        if MARK not in text:
            return self._spelling(text)
        spelling: list[int] = []
        for at, part in enumerate(MARKED.split(text)):
            if (tokens := [int(part)] if at % 2 else self._spelling(part)) is None:
                return None
            spelling += tokens
        return spelling

    def _spelling(self, text: bytes) -> list[int] | None:
        checkpoint(len(text) // 256)
        data = np.frombuffer(bytes(text), np.uint8)
        tokens = walk.fewest_tokens(self.trie.nodes, self.trie.tokens, self._roots, data).tolist()
        return None if tokens == [-1] else tokens
