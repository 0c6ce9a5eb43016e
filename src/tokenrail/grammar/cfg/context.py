"""What a grammar may refer to besides its own rules: tokens, and JSON Schemas."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg.expressions import Expression, options, sequence
from tokenrail.grammar.core.judged import Judged
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.core.tokens import TokenSet
from tokenrail.grammar.regex import terms
from tokenrail.pacing import checkpoint
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.token_names import TokenNames

# A token's name, its id, or some ids.
Reference = str | int | range


class Context:
    """Resolves a grammar's tokens and JSON Schemas, and records which it has used.

    Without `names` any token will do, which is enough to tell whether a grammar compiles.
    """

    def __init__(
        self, names: TokenNames | None, compile_schema: Callable[[JsonSchema], Recognizer]
    ) -> None:
        self._names, self._compile_schema = names, compile_schema
        self.has_tokens = False
        self.schemas: list[Recognizer] = []
        # Whether some part has a validator of its own.
        self.has_judges = False
        self._token_set = functools.cache(self._make_token_set)

    def schema(self, schema: JsonSchema) -> Recognizer:
        with limits.charged():
            self.schemas.append(self._compile_schema(schema))
        return self.schemas[-1]

    def json(self, schema: JsonSchema) -> Symbol:
        recognizer = self.schema(schema)
        # Whether the masks leave something to the final judge is known once all of it is compiled.
        with limits.charged():
            has_checks = bool(recognizer.run_time_checks())
        if has_checks and recognizer.needs_proof():
            return self.judged(recognizer.symbol, lambda text: recognizer.problem(text) is None)
        return recognizer.symbol

    def judged(self, symbol: Symbol, passes: Callable[[str], bool]) -> Symbol:
        self.has_judges = True
        return Judged(symbol, passes)

    def one_of(self, references: Iterable[Reference]) -> Expression:
        return self._token_set(tuple(references), False)

    def other_than(self, references: Iterable[Reference]) -> Expression:
        """Any one token that is neither among `references` nor a stop token."""
        return self._token_set(tuple(references), True)

    def _make_token_set(self, references: tuple[Reference, ...], is_negated: bool) -> Expression:
        self.has_tokens, names = True, self._names
        if names is None:
            return TokenSet(np.zeros(1, np.int32), 0)
        checkpoint(len(references) + len(names.spellings) // (256 if is_negated else 4096))
        chosen = np.zeros(len(names.spellings), bool)
        for reference in references:
            ids = _ids_of(reference, names)
            chosen[ids.start : ids.stop] = True
        if is_negated:
            chosen = ~chosen & np.fromiter(map(bool, names.spellings), bool)
            chosen[list(names.stop_ids)] = False
        members = np.flatnonzero(chosen).astype(np.int32)
        if not len(members):
            return terms.NOTHING
        checkpoint(len(members) // 256)
        plain = (
            token for token in map(int, members) if (names.token_bytes[token] or b"").isalpha()
        )
        return TokenSet(members, int(next(plain, members[0])))

    def text(self, text: str) -> Expression:
        """`text`, in which a control token may stand for its name."""
        if not self._names or not self._names.control:
            return terms.literal(text)
        parts = self._names.control_pattern.split(text)
        return sequence(
            *[
                options(self.one_of([part]), terms.literal(part)) if at % 2 else terms.literal(part)
                for at, part in enumerate(parts)
            ]
        )


def _ids_of(reference: Reference, names: TokenNames) -> range:
    token = names.id_of(reference) if isinstance(reference, str) else reference
    if token is None:
        raise ConstraintError(
            f"The constraint names the token {reference!r}, which the tokenizer lacks. Correct "
            "the name, or give it as text."
        )
    ids = token if isinstance(token, range) else range(token, token + 1)
    if not 0 <= ids.start < len(names.spellings):
        raise ConstraintError(
            f"The constraint names token {ids.start}. Use ids from 0 to {len(names.spellings) - 1}."
        )
    return ids
