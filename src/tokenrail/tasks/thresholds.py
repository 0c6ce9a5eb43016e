"""Find the confidence from which values are right often enough, with a guarantee.

The lowest confidence at which the cases happen to reach a precision promises too much. So this
tests thresholds in a fixed order, from the surest values down, and stops at the first that fails:
the method of "Learn then Test" (Angelopoulos et al., 2021).
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenrail.errors import RequestError

# The chance that a promise holds.
CERTAINTY = 0.95
# One early mistake would end a run of tests, so runs also start at these shares of the values.
_LATER_STARTS = (0.25, 0.5)
_RISK_OF_A_RUN = (1 - CERTAINTY) / (1 + len(_LATER_STARTS))
# Each test has this many times the values of the one before.
_STEP = 1.05
_MOST_NEEDED = 1_000_000


class Judged(NamedTuple):
    """A value that the model gave."""

    case: int
    confidence: float | None
    is_right: bool


@dataclass(frozen=True)
class Threshold:
    """Values with at least `confidence` have the `precision`, and are this `share` of all.

    If nothing can be promised, `confidence` is None and `reason` says why.
    """

    precision: float
    confidence: float | None
    share: float
    reason: str | None = None
    certainty: float = CERTAINTY

    def __str__(self) -> str:
        if self.confidence is None:
            return f"No threshold promises a precision of {self.precision * 100:g}%: {self.reason}."
        return (
            f"Values with a confidence of at least {self.confidence!r} are {self.share:.0%} of "
            f"all. On as many new texts like these, or more, at least {self.precision * 100:g}% of "
            f"them are right, with {self.certainty:.0%} certainty."
        )


def threshold_for(precision: float, values: Sequence[Judged]) -> Threshold:
    if not (isinstance(precision, int | float) and 0 < precision < 1):
        raise RequestError(f"precision is {precision!r}. Give one between 0 and 1, such as 0.95.")
    known = sorted(
        (v for v in values if v.confidence is not None), key=lambda v: -(v.confidence or 0)
    )
    if values and not known:
        return Threshold(precision, None, 0.0, "the model gives no confidence")
    counts = _growing(1, _MOST_NEEDED)
    needed = next((count for count in counts if _passes(precision, count, 0)), _MOST_NEEDED)
    if len(known) < needed:
        reason = f"the cases are too few. They gave {len(known)} values, and it takes {needed}"
        return Threshold(precision, None, 0.0, reason)
    confidences = np.array([value.confidence for value in known])
    starts = [needed, *(max(needed, int(share * len(known))) for share in _LATER_STARTS)]
    passed, correlation = 0, _correlation_in(known)
    for start in starts:
        for count in _growing(start, len(known)):
            # Equal confidences pass or fail together.
            count = int((confidences >= confidences[count - 1]).sum())
            if not _passes(precision, *_as_independent(known[:count], correlation)):
                break
            passed = max(passed, count)
    if not passed:
        reason = "even the surest values are wrong too often, or the cases are too few to tell"
        return Threshold(precision, None, 0.0, reason)
    return Threshold(precision, _rounded(confidences, passed), passed / len(values))


def _growing(first: int, last: int) -> list[int]:
    counts = [first]
    while counts[-1] < last:
        counts.append(min(math.ceil(counts[-1] * _STEP), last))
    return counts


def _passes(precision: float, count: int, wrong: float) -> bool:
    """Whether as many new values are all but sure to have the precision too.

    Their mistakes follow a beta-binomial distribution, so this allows both for the luck of the
    cases and for that of the new texts.
    """
    from scipy.stats import betabinom

    allowed = math.floor(count * (1 - precision) + 1e-9)
    return (
        wrong < count and betabinom.sf(allowed, count, wrong + 1, count - wrong) <= _RISK_OF_A_RUN
    )


def _as_independent(values: Sequence[Judged], correlation: float) -> tuple[int, float]:
    """How many independent values and mistakes these are worth, by Kish's design effect.

    Few mistakes cannot show their own correlation, so that of all the values is the least.
    """
    effect = 1 + max(correlation, _correlation_in(values)) * _companions(values)
    count = max(round(len(values) / effect), 1)
    return count, count * sum(not value.is_right for value in values) / len(values)


def _companions(values: Sequence[Judged]) -> float:
    """How many other values a value's case has, on average."""
    sizes = collections.Counter(value.case for value in values).values()
    return sum(size**2 for size in sizes) / len(values) - 1


def _correlation_in(values: Sequence[Judged]) -> float:
    """From 0 to 1: how much the values of one case go wrong together."""
    cases = np.unique([value.case for value in values], return_inverse=True)[1]
    is_wrong = np.array([not value.is_right for value in values])
    rate, companions = is_wrong.mean(), _companions(values)
    if rate in (0, 1) or not companions:
        return 0.0
    variance = (np.bincount(cases, is_wrong - rate) ** 2).sum() / len(values)
    return float(np.clip((variance / (rate * (1 - rate)) - 1) / companions, 0, 1))


def _rounded(confidences: np.ndarray, passed: int) -> float:
    """The shortest number that lets just so many pass, as a person will type it."""
    least = float(confidences[passed - 1])
    following = float(confidences[passed]) if passed < len(confidences) else least - 0.01
    shorter = (math.floor(least * 10**digits) / 10**digits for digits in range(2, 16))
    return next((each for each in shorter if following < each <= least), least)
