"""A recognizer and a tokenizer, made ready for matching."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from tokenrail.cursor.matcher import Lookahead, MaskSource
from tokenrail.errors import ConstraintError
from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.grammar.recognizer import Recognizer
from tokenrail.pacing import cached_property
from tokenrail.tokenizer.base import Tokenizer

_CACHED_CONSTRAINTS = 128


class GrammarBackend(Protocol):
    """A class that a plugin registers. One instance serves one vocabulary."""

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        """`token_bytes` is empty for each token that no mask may allow."""

    def compile(self, grammar: ExportedGrammar) -> Callable[[], MaskSource] | None:
        """What makes a matcher, or None to leave the masks to tokenrail's own parser."""


class CompiledConstraint:
    def __init__(
        self, recognizer: Recognizer, scanner: Scanner, name: str, backend: GrammarBackend
    ) -> None:
        self.grammar_backend = name
        self._recognizer, self._scanner = recognizer, scanner
        self._exported = ExportedGrammar(recognizer.symbol)
        try:
            self._new_source = backend.compile(self._exported)
        except Exception as error:
            raise ConstraintError(
                f"grammar_backend {name!r} cannot enforce this constraint: "
                f"{str(error).strip().rstrip('.')[:500]}. Use grammar_backend='auto'."
            ) from error

    def matcher(self) -> Lookahead:
        return Lookahead(self._recognizer, self._scanner, self._new_source and self._new_source())

    @cached_property
    def run_time_checks(self) -> list[str]:
        """The places in the schema that masks alone do not enforce, as JSON pointers."""
        return self._recognizer.run_time_checks() + ["#"] * self._exported.is_loose


class Compiler:
    """Everything that is worked out once for a tokenizer."""

    def __init__(self, tokenizer: Tokenizer, spells_markers: bool) -> None:
        token_bytes = tokenizer.reply_bytes if spells_markers else tokenizer.token_bytes
        self.vocabulary = Vocabulary(token_bytes, tokenizer.stop_ids)
        # The compilers are keyed weakly by their tokenizers, and must not keep them alive.
        self._tokenizer = weakref.proxy(tokenizer)
        self._scanner = Scanner(self.vocabulary)
        self._backend = functools.cache(self._make_backend)
        self.compile = functools.lru_cache(_CACHED_CONSTRAINTS)(self._compile)

    def _make_backend(self, backend_class: type[GrammarBackend]) -> GrammarBackend:
        return backend_class(self.vocabulary.token_bytes, self._tokenizer)

    def _compile(
        self, recognizer: Recognizer, name: str, backend_class: type[GrammarBackend]
    ) -> CompiledConstraint:
        return CompiledConstraint(recognizer, self._scanner, name, self._backend(backend_class))


_compilers: weakref.WeakKeyDictionary[Tokenizer, dict[bool, Compiler]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def compiler_for(tokenizer: Tokenizer, spells_markers: bool = False) -> Compiler:
    """With `spells_markers`, think and tool markers may be written even if they are control
    tokens."""
    spells_markers = spells_markers and tokenizer.reply_bytes is not tokenizer.token_bytes
    with _lock:
        known = _compilers.setdefault(tokenizer, {})
        if spells_markers not in known:
            known[spells_markers] = Compiler(tokenizer, spells_markers)
        return known[spells_markers]
