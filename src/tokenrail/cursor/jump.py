"""Jump-forward: the tokens for text that the constraint leaves no choice about."""

import codecs
import functools
from collections.abc import Callable
from typing import NamedTuple

from tokenrail.grammar.masks.vocabulary import Vocabulary


class Jump(NamedTuple):
    """Forced tokens. A longer token may replace the `likely` ones, but not the `certain` ones."""

    # What the tokenizer writes whatever follows, and the rest, which a longer token may replace.
    certain: tuple[int, ...] = ()
    likely: tuple[int, ...] = ()


NO_JUMP = Jump()


class Jumper:
    """Tokenises forced text as the model's tokenizer would."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary, self._encode = vocabulary, encode
        self.jump = functools.lru_cache(maxsize=8192)(self.jump_once)

    def jump_once(self, previous: bytes, forced: bytes, next_bytes: int) -> Jump:
        """The tokens for `forced`. `next_bytes` has a bit for each byte that may follow it."""
        tokens = self.tokens_after(previous, forced)
        room = self._first_unsettled_byte(forced, next_bytes)
        for count, token in enumerate(tokens):
            room -= len(self._vocabulary.token_bytes[token])
            if room < 0:
                return Jump(tokens[:count], tokens[count:])
        return Jump(tokens)

    def tokens_after(self, previous: bytes, data: bytes) -> tuple[int, ...]:
        """Tokenise the whole characters of `data`. Empty if no tokens spell exactly those."""
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(data)
        except UnicodeDecodeError:
            return ()
        wanted = text.encode()
        # The first anchor that does not merge into the text keeps a dummy space away from it.
        for anchor in (previous.decode(errors="ignore"), "\n", "0"):
            tokens, spelled = self._encode(anchor + text), b""
            start = len(tokens)
            while start and len(spelled) < len(wanted):
                start -= 1
                spelled = (self._vocabulary.token_bytes[tokens[start]] or b"\xff") + spelled
            if spelled == wanted:
                return tuple(tokens[start:])
        return ()

    def _first_unsettled_byte(self, forced: bytes, next_bytes: int) -> int:
        """The first place at which a token could begin that runs on past the forced text."""
        following = [bytes([byte]) for byte in range(256) if next_bytes >> byte & 1]
        begins_token = self._vocabulary.begins_token
        for start in range(max(len(forced) - self._vocabulary.longest, 0), len(forced)):
            tail = forced[start:]
            if begins_token(tail) and any(begins_token(tail + byte) for byte in following):
                return start
        return len(forced)
