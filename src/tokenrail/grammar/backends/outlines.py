"""The `outlines` back end, for constraints that a regex can describe."""

import importlib.metadata
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import outlines_core

from tokenrail.errors import ConfigError
from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.tokenizer.base import Tokenizer

# outlines-core visits every token in every state before the first mask.
_MOST_STATES = 2000
# Without an end of its own, an option that matches would hide the longer ones after it.
_END = "\U0010fffe\U0010ffff"


class _Source:
    """A place in an outlines-core index as a `MaskSource`."""

    def __init__(self, index: Any, states: list[int]) -> None:
        self._index, self._states = index, states

    def fill(self, words: np.ndarray) -> None:
        allowed = np.zeros(32 * len(words) + 3, bool)
        allowed[self._index.get_allowed_tokens(self._states[-1]) or []] = True
        words[:] = np.packbits(allowed[:-3], bitorder="little").view(np.int32)

    def accept(self, token: int) -> bool:
        state = self._index.get_next_state(self._states[-1], token)
        if state is not None:
            self._states.append(state)
        return state is not None

    def rollback(self, count: int) -> None:
        del self._states[-count:]

    def fork(self) -> "_Source":
        return _Source(self._index, self._states.copy())


class OutlinesBackend:
    """Gets masks from outlines-core."""

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        # SGLang pins a release from before this interface.
        version = importlib.metadata.version("outlines-core")
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < (0, 2, 14):
            raise ConfigError(
                f"grammar_backend 'outlines' needs outlines-core 0.2.14, and {version} is "
                "installed. Upgrade it, or use grammar_backend='auto'."
            )
        # Three tokens of its own come after the last: the stop, the end and the start.
        self._start = len(token_bytes) + 2
        ids = {_END.encode(): [len(token_bytes) + 1], b"\0": [self._start]}
        for token, spelled in enumerate(token_bytes):
            if spelled:
                ids.setdefault(spelled, []).append(token)
        self._vocabulary = outlines_core.Vocabulary(len(token_bytes), ids)

    def compile(self, grammar: ExportedGrammar) -> Callable[[], _Source]:
        # The automaton also searches from every place, which a first byte that is rare keeps small.
        pattern = f"\\x00(?:{grammar.regex(_MOST_STATES)}){_END}"
        index = outlines_core.Index(pattern, self._vocabulary)
        return _Source(index, [index.get_next_state(index.get_initial_state(), self._start)]).fork
