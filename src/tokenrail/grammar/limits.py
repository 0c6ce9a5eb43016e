"""How large a constraint may be. docs/limits.md lists these; keep it in step."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tokenrail import pacing
from tokenrail.errors import ConstraintError

SOURCE_CHARACTERS = 16_000_000
PATTERN_CHARACTERS = 100_000
GRAMMAR_CHARACTERS = 1_000_000
# JSON levels of a schema, or open brackets of a regex or a grammar.
NESTING = 200
REPETITION = 1_000_000
REFERENCE_DEPTH = 5_000
TEMPLATE_USES = 2_000
PROPERTIES = 5_000
SHORTEST_OUTPUT_BYTES = 4_000_000
# The states that one search of a regex's automaton may visit.
SEARCH_STATES = 10_000
# The ways that one value's anyOf, oneOf, not and if may combine before a run-time check takes over.
ALTERNATIVES = 256
# In the units of `pacing.checkpoint`: for all of one constraint, and for one mask or token.
COMPILE_WORK, WORK_PER_CHARACTER = 600_000, 4
STEP_WORK = 200_000
# The size of a grammar written out for another library.
EXPORT_RULES = 20_000
EXPORT_CHARACTERS = 2_000_000


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class LimitError(ConstraintError):
    """A constraint is past one of the limits."""


def exceeded(what: str, limit: int, fix: str = "Make the constraint smaller.") -> LimitError:
    return LimitError(f"The constraint is past the limit on {what}, which is {limit:,}. {fix}")


def require(amount: int, what: str, limit: int) -> None:
    if amount > limit:
        raise exceeded(what, limit)


def too_much_work(what: str, limit: int) -> LimitError:
    fix = "Make the constraint smaller or less ambiguous, and its counts lower."
    return exceeded(f"units of work {what}", limit, fix)


def within_work(
    what: str,
    limit: int,
    function: Callable[_Arguments, _Result],
    /,
    *arguments: _Arguments.args,
    **options: _Arguments.kwargs,
) -> _Result:
    """Call `function`. Its work counts against `limit`, and against no limit around it."""
    meter = pacing.current_meter()
    began, outer = meter.work, meter.most_work
    meter.most_work = began + limit
    try:
        return function(*arguments, **options)
    except pacing.OutOfWork:
        raise too_much_work(what, limit) from None
    finally:
        meter.most_work = outer + meter.work - began
