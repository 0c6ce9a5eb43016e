"""The `llguidance` back end."""

from collections.abc import Callable
from typing import Any

import llguidance
import numpy as np

from tokenrail.errors import ConstraintError
from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.tokenizer.base import Tokenizer

# Left to itself, llguidance allows only its own tokenisation of forced text.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class _Source:
    """An llguidance matcher as a `MaskSource`."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def fill(self, words: np.ndarray) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(words)]
        if not self._matcher.is_error():
            words[: len(mask)] = mask

    def accept(self, token: int) -> bool:
        return not self._matcher.is_error() and self._matcher.try_consume_tokens([token]) == 1

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def fork(self) -> "_Source":
        return _Source(self._matcher.deep_copy())


class _Tokens:
    """A tokenizer as llguidance reads one. It gets an end token of its own, after the last."""

    bos_token_id = None

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        self.tokens = [
            spelled or b"<%d>" % token for token, spelled in enumerate([*token_bytes, b""])
        ]
        self.special_token_ids = [
            token for token, spelled in enumerate([*token_bytes, b""]) if not spelled
        ]
        self.eos_token_id = len(token_bytes)
        self._tokenizer = tokenizer

    def __call__(self, text: str | bytes) -> list[int]:
        return self._tokenizer.encode_plain(
            text if isinstance(text, str) else text.decode(errors="ignore")
        )


class LLGuidanceBackend:
    """Gets masks from llguidance."""

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Tokens(token_bytes, tokenizer))
        )

    def compile(self, grammar: ExportedGrammar) -> Callable[[], _Source]:
        start = llguidance.LLMatcher(self._tokenizer, _OPTIONS + grammar.lark(), log_level=0)
        if start.is_error():
            raise ConstraintError(start.get_error())
        return _Source(start).fork
