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
        room = self._vocabulary.first_open_token(forced, next_bytes)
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
