"""The `xgrammar` back end."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xgrammar

from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.tokenizer.base import Tokenizer


class _Source:
    """An xgrammar matcher as a `MaskSource`."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def fill(self, words: np.ndarray) -> None:
        self._matcher.fill_next_token_bitmask(torch.from_numpy(words)[None])

    def accept(self, token: int) -> bool:
        return self._matcher.accept_token(token)

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def fork(self) -> "_Source":
        return _Source(self._matcher.fork())


class XGrammarBackend:
    """Gets masks from xgrammar."""

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        stop_ids = list(tokenizer.stop_ids) or None
        info = xgrammar.TokenizerInfo(token_bytes, xgrammar.VocabType.RAW, stop_token_ids=stop_ids)
        # It reaches its first mask far sooner so. Releases before 0.2.9 lack the option.
        lazily = "enable_dynamic_compilation"
        options = (
            {lazily: True}
            if lazily in inspect.signature(xgrammar.GrammarCompiler).parameters
            else {}
        )
        self._compiler = xgrammar.GrammarCompiler(info, cache_enabled=False, **options)

    def compile(self, grammar: ExportedGrammar) -> Callable[[], _Source]:
        compiled = self._compiler.compile_grammar(grammar.gbnf())
        return lambda: _Source(xgrammar.GrammarMatcher(compiled))
