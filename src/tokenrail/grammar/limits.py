"""How large a constraint may be. docs/limits.md lists these; keep it in step."""

from tokenrail.errors import ConstraintError

SOURCE_CHARACTERS = 16_000_000
PATTERN_CHARACTERS = 100_000
GRAMMAR_CHARACTERS = 1_000_000
# JSON levels of a schema, or open brackets of a regex or a grammar.
NESTING = 200
REPETITION = 1_000_000
PROPERTIES = 5_000
SHORTEST_OUTPUT_BYTES = 4_000_000
# The states that one search of a regex's automaton may visit.
SEARCH_STATES = 10_000
# The ways that one value's anyOf, oneOf, not and if may combine before a run-time check takes over.
ALTERNATIVES = 256
# Of processor time, for all of one schema.
COMPILE_SECONDS = 5
# The size of a grammar written out for another library.
EXPORT_RULES = 20_000
EXPORT_CHARACTERS = 2_000_000


class LimitError(ConstraintError):
    """A constraint is past one of the limits."""


def exceeded(what: str, limit: int, fix: str = "Make the constraint smaller.") -> LimitError:
    return LimitError(f"The constraint is past the limit on {what}, which is {limit:,}. {fix}")


def require(amount: int, what: str, limit: int) -> None:
    if amount > limit:
        raise exceeded(what, limit)
