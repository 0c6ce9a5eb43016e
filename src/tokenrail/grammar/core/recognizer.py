"""A constraint as a symbol of the parser, with the validator that judges a finished text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenrail.grammar import limits
from tokenrail.grammar.core import machine
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.core.scope import Scope
from tokenrail.pacing import cached_property
from tokenrail.types.token_names import TokenNames

# The keys and indices that lead to a JSON value, and a start and an end in a text.
Path = tuple[str | int, ...]
Span = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Recognizer:
    symbol: Symbol
    # What is wrong with a text that the parser has read whole, if anything.
    problem: Callable[[str], str | None]
    run_time_checks: Callable[[], list[str]] = list
    # Whether `problem` can refuse what the parser lets through, so that the matcher must ask it.
    is_judged_at_end: bool = False
    # Whether a text that is put together from each part's shortest one might be invalid. It can
    # turn True as more of a schema is compiled.
    needs_proof: Callable[[], bool] = bool
    # Where the quotes of a valid JSON value stand in their source.
    spans: Callable[[Any], dict[Path, Span]] = lambda _: {}
    # Whether some part reads a token by its id. A text alone can then not be judged.
    has_tokens: bool = False
    # Set if it does, once the constraint is for one tokenizer.
    token_names: TokenNames | None = None
    # Why some parts of a schema are never written, by their places.
    never_written: Callable[[], dict[str, str]] = dict
    # Set if it rests on one text. All that is worked out for it is then cached there.
    scope: Scope | None = None

    @cached_property
    def start(self) -> machine.Position:
        closures = self.scope.closures if self.scope else machine.SHARED_CLOSURES
        start = machine.Position.start
        return limits.within_work("to compile", limits.COMPILE_WORK, start, self.symbol, closures)

    def is_whole(self, position: machine.Position, text: bytearray) -> bool:
        """Whether `text`, which has led to `position`, is a valid output."""
        if not position.is_final or not self.is_judged_at_end:
            return position.is_final
        return self.problem(text.decode(errors="replace")) is None

    def first_fault(self, text: str) -> tuple[int, str] | None:
        """The index of the first character that breaks the constraint, and how."""
        return limits.to_judge(text, lambda: self._first_fault(text))

    def _first_fault(self, text: str) -> tuple[int, str] | None:
        position, read = self.start, bytearray()
        for index, character in enumerate(text):
            following = position.after(character.encode(errors="surrogatepass"), read)
            if following is None:
                expected = [chr(b) for b in range(128) if position.next_bytes >> b & 1]
                hint = (
                    f"; expected {' or '.join(map(repr, expected))}"
                    if 0 < len(expected) <= 12
                    else ""
                )
                return (
                    index,
                    f"{character!r} cannot come here{'' if character in expected else hint}",
                )
            position = following
        problem = self.problem(text) if position.is_final else "the text ends too early"
        return None if problem is None else (len(text), problem)
