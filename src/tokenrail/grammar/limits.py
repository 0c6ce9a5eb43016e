"""How large a constraint may be. docs/limits.md lists these; keep it in step."""

import contextlib
from collections.abc import Callable, Iterator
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
# The ways in which references and combinators may lead the validator to one part of a value.
ROUTES = 1_000_000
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
# For the plans and run-time checks of one mask, or for one search for a way to end.
PLAN_WORK = 400_000
# More is allowed for each token that a retreat may go back over, and each character that is judged.
WORK_PER_TOKEN_UNDONE, WORK_PER_CHARACTER_JUDGED = 200, 50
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
    except RecursionError:
        raise exceeded("nesting", NESTING) from None
    finally:
        meter.most_work = outer + meter.work - began


@contextlib.contextmanager
def charged() -> Iterator[None]:
    """Count the work inside against the limit around it, even if it has a limit of its own.

    So many parts cannot each use up a limit. They are charged afterwards, as a part is cached for
    all its users and must not depend on what one of them has left.
    """
    meter = pacing.current_meter()
    most = meter.most_work
    yield
    meter.most_work = most
    pacing.checkpoint()


def to_judge(text: str | bytes, judge: Callable[[], _Result]) -> _Result:
    """Call `judge`, within the limit for reading the whole of `text`."""
    most = PLAN_WORK + WORK_PER_CHARACTER_JUDGED * len(text)
    return within_work("to judge a text", most, judge)
