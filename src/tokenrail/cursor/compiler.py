"""A recognizer and a tokenizer, made ready for matching."""

import functools
import numbers
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from tokenrail.cursor.budget import Planner
from tokenrail.cursor.cursor import Cursor, Mode
from tokenrail.cursor.mask_source import MaskSource
from tokenrail.cursor.matcher import Matcher
from tokenrail.cursor.options import CursorOptions
from tokenrail.cursor.states import StateTable
from tokenrail.errors import ConstraintError, RequestError
from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.masks.scanner import Scanner, ScopedScanner
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.pacing import cached_property
from tokenrail.tokenizer.base import Tokenizer

_CACHED_CONSTRAINTS = 128
_LONGEST_SEARCHED_OUTPUT = 20_000


class GrammarBackend(Protocol):
    """A class that a plugin registers. One instance serves one vocabulary."""

    def __init__(self, token_bytes: list[bytes], tokenizer: Tokenizer) -> None:
        """Prepare for a vocabulary.

        `token_bytes` is empty for each token that no mask may allow.
        """

    def compile(self, grammar: ExportedGrammar) -> Callable[[], MaskSource] | None:
        """Return a function that makes matchers, or None to leave the masks to tokenrail."""


class CompiledConstraint:
    """A constraint made ready for one tokenizer, from which matchers are made."""

    def __init__(
        self, recognizer: Recognizer, scanner: Scanner, name: str, backend: GrammarBackend
    ) -> None:
        self.grammar_backend = name
        self.recognizer, self.vocabulary, self._scanner = recognizer, scanner.vocabulary, scanner
        self._planner = Planner(recognizer, self.vocabulary)
        # One for each set of options that change which tokens are forced.
        self._tables: dict[tuple[bool, int | None], StateTable] = {}
        self._exported = ExportedGrammar(recognizer.symbol)
        try:
            self._new_source = backend.compile(self._exported)
        except Exception as error:
            raise ConstraintError(
                f"grammar_backend {name!r} cannot enforce this constraint: "
                f"{str(error).strip().rstrip('.')[:500]}. Use grammar_backend='auto'."
            ) from error

    def matcher(self, max_tokens: int | None = None) -> Matcher:
        """Make a matcher for one output.

        With `max_tokens`, the masks allow only tokens after which the output can end in time.

        The stop token counts, unless the shortest output needs every token.
        """
        if max_tokens is None:
            return Matcher(self.cursor(CursorOptions()), self.vocabulary.words)
        is_count = isinstance(max_tokens, numbers.Integral) and not isinstance(max_tokens, bool)
        if not is_count or max_tokens < 1:
            raise RequestError(f"The budget is {max_tokens!r}. Give 1 or more tokens, or None.")
        # Most budgets are plainly enough, and need no plan before the first mask.
        is_ample = self.recognizer.symbol.reserve < max_tokens and not self.recognizer.needs_proof()
        needed = 0 if is_ample else self.plainly_needs(max_tokens)
        plan = None if is_ample or needed else self._shortest_plan
        if (needed := needed or len(plan or ())) > max_tokens:
            raise RequestError(
                f"The shortest output found for the constraint needs {needed} tokens, and the "
                f"budget is {max_tokens}. Raise it."
            )
        has_stop = bool(self.vocabulary.stop_ids) and needed < max_tokens
        cursor = self.cursor(CursorOptions(int(max_tokens) - int(has_stop)), Mode.CLOSING)
        cursor.remember(plan)
        return Matcher(cursor, self.vocabulary.words)

    def cursor(self, options: CursorOptions, mode: Mode = Mode.FREE) -> Cursor:
        # Another back end reads tokens, and text that is already begun has none.
        source = self._new_source() if self._new_source and not options.begun else None
        return Cursor(self._planner, self._scanner, self._table(options), source, options, mode)

    def _table(self, options: CursorOptions) -> StateTable:
        key = options.jumper is None, options.stop_token
        return self._tables.get(key) or self._tables.setdefault(key, StateTable(self.recognizer))

    def fewest_tokens(self, begun: bytes = b"") -> int:
        """The length of the shortest output that is found, or 0 if the model must find one."""
        plan = (
            self.cursor(CursorOptions(begun=begun)).shortest_plan()
            if begun
            else self._shortest_plan
        )
        return len(plan or ())

    @cached_property
    def _shortest_plan(self) -> list[int] | None:
        # No search would save more than a few tokens of so long an output.
        shortest = self.recognizer.symbol.shortest()
        if len(shortest) > _LONGEST_SEARCHED_OUTPUT and not self.recognizer.needs_proof():
            return self.vocabulary.fewest_tokens(shortest)
        return self._planner.shortest_plan(self.recognizer.start, bytearray())

    def plainly_needs(self, max_tokens: int) -> int:
        """A lower bound on any output's tokens if that is far over `max_tokens`, or else 0."""
        least = -(-len(self.recognizer.symbol.shortest()) // self.vocabulary.longest)
        return least if least > 2 * max_tokens else 0

    @cached_property
    def run_time_checks(self) -> list[str]:
        """The places in the schema that masks alone do not enforce, as JSON pointers."""
        places = self.recognizer.run_time_checks()
        return [*places, "#"] if self._exported.is_loose else places


class Compiler:
    """Compiles constraints for one tokenizer, and holds what they all share."""

    def __init__(self, tokenizer: Tokenizer, spells_markers: bool) -> None:
        token_bytes = tokenizer.reply_bytes if spells_markers else tokenizer.token_bytes
        self.vocabulary = Vocabulary(token_bytes, tokenizer.stop_ids)
        # The compilers are keyed weakly by their tokenizers, and must not keep them alive.
        self._tokenizer = weakref.proxy(tokenizer)
        self._scanner = Scanner(self.vocabulary)
        self._backend = functools.cache(self._make_backend)
        self._compile_shared = functools.lru_cache(_CACHED_CONSTRAINTS)(self.compile_once)

    def _make_backend(self, backend_class: type[GrammarBackend]) -> GrammarBackend:
        return backend_class(self.vocabulary.token_bytes, self._tokenizer)

    def compile(
        self, recognizer: Recognizer, name: str, backend_class: type[GrammarBackend]
    ) -> CompiledConstraint:
        """`compile_once`, cached for all requests, or else in the recognizer's scope."""
        if recognizer.scope:
            return recognizer.scope.cached(self.compile_once, recognizer, name, backend_class)
        return self._compile_shared(recognizer, name, backend_class)

    def compile_once(
        self, recognizer: Recognizer, name: str, backend_class: type[GrammarBackend]
    ) -> CompiledConstraint:
        scanner, scope = self._scanner, recognizer.scope
        if scope:
            scanner = scope.cached(ScopedScanner, scanner, scope.closures)
        return CompiledConstraint(recognizer, scanner, name, self._backend(backend_class))


_compilers: weakref.WeakKeyDictionary[Tokenizer, dict[bool, Compiler]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def compiler_for(tokenizer: Tokenizer, spells_markers: bool = False) -> Compiler:
    """The tokenizer's compiler, made on first use.

    With `spells_markers`, think and tool markers may be written even if they are control tokens.
    """
    spells_markers = spells_markers and tokenizer.reply_bytes is not tokenizer.token_bytes
    with _lock:
        known = _compilers.setdefault(tokenizer, {})
        if spells_markers not in known:
            known[spells_markers] = Compiler(tokenizer, spells_markers)
        return known[spells_markers]
