"""The ways to go on from the start of a numeral so that it is a multiple of some step."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from tokenrail.grammar.schema import numbers
from tokenrail.pacing import checkpoint


def endings(written: str, step: Fraction, interval: numbers.Interval) -> Iterator[str]:
    """Yield the ways to end `written` as a multiple of `step`, short ones first.

    `written` has a digit, and no exponent.
    """
    is_negative, digits = written.startswith("-"), written.removeprefix("-")
    bounds = [bound and numbers.exact(bound[0]) for bound in interval]
    least, most = [b and -b for b in reversed(bounds)] if is_negative else bounds
    places = numbers.multiples_of(step)[1]
    for low, high in _magnitudes(digits):
        checkpoint(2)
        if most is not None and low > most:
            return
        for count in itertools.count(math.ceil(max(low, least or 0) / step)):
            value = count * step
            if value >= high or (most is not None and value > most):
                break
            whole, fraction = divmod(int(value * 10**places), 10**places)
            numeral = f"{whole}.{fraction:0{places}}".rstrip("0")
            if "." not in digits:
                yield numeral.removesuffix(".")[len(digits) :]
            else:
                yield numeral[len(digits) :] or ("0" if digits.endswith(".") else "")


def _magnitudes(digits: str) -> Iterator[tuple[Fraction, Fraction]]:
    """The half-open ranges of the numbers whose numerals begin with `digits`."""
    whole, point, fraction = digits.partition(".")
    low, width = Fraction(f"{whole}.{fraction}0"), Fraction(1, 10 ** len(fraction))
    yield low, low + width
    if low and not point:
        yield from ((low * 10**more, (low + 1) * 10**more) for more in itertools.count(1))
