"""The numerals of a range of numbers, as a term."""

import functools
import math
import sys
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from tokenrail.grammar.regex import python, terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term, cat, either, literal, repeat
from tokenrail.pacing import checkpoint

# A value, and whether it is itself outside the range.
Bound = tuple[int | float, bool]

_DIGIT = terms.chars(((0x30, 0x39),))
_DIGITS = repeat(_DIGIT)
_POINT, _MINUS = literal("."), literal("-")
_MANTISSA = python.parse(r"[1-9](?:\.\d+)?[eE]")
# What a float can tell from every integer.
_FRACTIONAL = python.parse(r"-?\d{1,9}\.\d{0,5}[1-9]\d*")
_UNBOUNDED = python.parse(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,2})?")
_EXACT_FLOATS = 2**53
_FLOAT_DIGITS = 15
_EXPONENTS = range(-307, 308)
# Numbers nearer to zero than this are written with an exponent.
_TINY = Decimal("1e-40")


class Interval(NamedTuple):
    """A range of numbers, which may be open at either end."""

    low: Bound | None = None
    high: Bound | None = None

    def above(self, bound: Bound) -> "Interval":
        return self._replace(low=max(self.low or bound, bound))

    def below(self, bound: Bound) -> "Interval":
        return self._replace(high=min(self.high or bound, bound, key=lambda b: (b[0], not b[1])))

    def holds(self, value: int | float) -> bool:
        low, high = self
        is_above = low is None or value > low[0] or (value == low[0] and not low[1])
        return is_above and (high is None or value < high[0] or (value == high[0] and not high[1]))

    def without(self, values: list[int | float]) -> list["Interval"]:
        pieces, rest = [], self
        for value in sorted(filter(self.holds, values)):
            pieces.append(rest.below((value, True)))
            rest = rest.above((value, True))
        return [*pieces, rest]


def exact(number: int | float) -> Fraction:
    """The number that the schema's author wrote, which a float only comes near."""
    return Fraction(str(number))


def multiples_of(step: Fraction) -> tuple[int, int]:
    """`step` as a modulus and a number of decimal places."""
    places = 0
    while (step * 10**places).denominator > 1:
        checkpoint()
        places += 1
    return int(step * 10**places), places


@functools.lru_cache(maxsize=4096)
def integers(interval: Interval) -> Term:
    low, high = interval
    least = None if low is None else math.floor(low[0]) + 1 if low[1] else math.ceil(low[0])
    most = None if high is None else math.ceil(high[0]) - 1 if high[1] else math.floor(high[0])
    negative = _naturals(1 if most is None else max(1, -most), None if least is None else -least)
    return either(_naturals(max(least or 0, 0), most), cat(_MINUS, negative))


@functools.lru_cache(maxsize=4096)
def numbers(interval: Interval) -> Term:
    if interval == Interval():
        return either(_UNBOUNDED, _scientific(interval))
    return either(integers(interval), decimals(interval), _scientific(interval))


def fractions(interval: Interval) -> Term:
    return terms.both(decimals(interval), _FRACTIONAL)


def precise_decimals(interval: Interval, places: int) -> Term:
    """The decimals in `interval` whose digits up to `places` after the point survive in a float."""
    reach = 10 ** max(_FLOAT_DIGITS - places, 0)
    return decimals(interval.above((-reach, True)).below((reach, True)))


def decimals(interval: Interval) -> Term:
    """Numerals with a point, each of which stays in `interval` when it is read as a float."""
    low, high = _inside(interval.low, math.inf), _inside(interval.high, -math.inf)
    positive = _magnitudes(max(low or Decimal(), Decimal()), high)
    if low is not None and low >= 0:
        return positive
    negative = _magnitudes(max(-(high or Decimal()), Decimal()), None if low is None else -low)
    return either(positive, cat(_MINUS, negative))


def _inside(bound: Bound | None, inward: float) -> Decimal | None:
    if bound is None:
        return None
    value, is_exclusive = bound
    nearest = float(max(-sys.float_info.max, min(value, sys.float_info.max)))
    if is_exclusive or abs(value) > _EXACT_FLOATS:
        nearest = math.nextafter(nearest, inward)
    if 0 < abs(nearest) < _TINY:
        return _TINY.copy_sign(Decimal(nearest)) if nearest * inward > 0 else Decimal()
    return Decimal(repr(nearest))


def _scientific(interval: Interval) -> Term:
    """Numerals such as 2.5e-07, for each power of ten that lies wholly in `interval`."""
    checkpoint(len(_EXPONENTS) // 8)
    options = []
    for sign in (1, -1):
        inside = [interval.holds(sign * power) for power in _powers()]
        whole = [e for index, e in enumerate(_EXPONENTS) if inside[index] and inside[index + 1]]
        if whole:
            zero, low, high = terms.optional(literal("0")), whole[0], whole[-1]
            up = cat(terms.optional(literal("+")), zero, _naturals(max(low, 0), high))
            down = cat(_MINUS, zero, _naturals(max(-high, 1), -low))
            options.append(cat(EMPTY if sign > 0 else _MINUS, _MANTISSA, either(up, down)))
    return either(*options)


@functools.cache
def _powers() -> list[float]:
    return [float(f"1e{exponent}") for exponent in (*_EXPONENTS, _EXPONENTS.stop)]


def _digit_range(low: int, high: int) -> Term:
    return terms.chars(((0x30 + low, 0x30 + high),)) if low <= high else NOTHING


def _naturals(low: int, high: int | None) -> Term:
    if high is not None and high < low:
        return NOTHING
    first, last = str(low), "" if high is None else str(high)
    if len(first) == len(last):
        return _same_length(first, last)
    options = [_same_length(first, "9" * len(first))]
    if not last or len(last) > len(first) + 1:
        between = repeat(_DIGIT, len(first), len(last) - 2 if last else None)
        options.append(cat(_digit_range(1, 9), between))
    if last:
        options.append(_same_length("1".ljust(len(last), "0"), last))
    return either(*options)


def _same_length(first: str, last: str) -> Term:
    """The digit strings from `first` to `last`."""
    split = next((i for i in range(len(first)) if first[i] != last[i]), None)
    if split is None:
        return literal(first)
    checkpoint(len(first))
    at_least = at_most = rest = EMPTY
    for count, index in enumerate(range(len(first) - 1, split, -1), 1):
        low, high = int(first[index]), int(last[index])
        more = repeat(_DIGIT, count, count)
        at_least = more if (low, at_least) == (0, rest) else _pivot(low, at_least, low + 1, 9, rest)
        at_most = more if (high, at_most) == (9, rest) else _pivot(high, at_most, 0, high - 1, rest)
        rest = more
    low, high = int(first[split]), int(last[split])
    lower = _pivot(low, at_least, low + 1, high - 1, rest)
    return cat(literal(first[:split]), either(lower, cat(_digit_range(high, high), at_most)))


def _pivot(digit: int, after_digit: Term, low: int, high: int, after_range: Term) -> Term:
    same = cat(_digit_range(digit, digit), after_digit)
    return either(same, cat(_digit_range(low, high), after_range))


def _magnitudes(low: Decimal, high: Decimal | None) -> Term:
    if high is not None and high < low:
        return NOTHING

    def places(number: Decimal) -> str:
        return f"{number:f}".partition(".")[2].rstrip("0")

    def numerals(whole: int, first: str, last: str | None) -> Term:
        return cat(literal(f"{whole}."), _places(first, last, may_end=False))

    if high is not None and int(low) == int(high):
        return numerals(int(low), places(low), places(high))
    between = _naturals(int(low) + 1, None if high is None else int(high) - 1)
    return either(
        numerals(int(low), places(low), None),
        cat(between, _POINT, _DIGIT, _DIGITS),
        NOTHING if high is None else numerals(int(high), "", places(high)),
    )


def _places(first: str, last: str | None, may_end: bool = True) -> Term:
    """The digits after the point, from `0.first` up to `0.last`, or up to 1 for None."""
    checkpoint()
    if not first and not last:
        return repeat(_DIGIT if last is None else _digit_range(0, 0), 0 if may_end else 1)
    low, high = int(first[:1] or 0), 10 if last is None else int(last[:1] or 0)
    if last is not None and low == high:
        options = [cat(_digit_range(low, low), _places(first[1:], last[1:]))]
    else:
        options = [_pivot(low, _places(first[1:], None), low + 1, high - 1, _DIGITS)]
        if last is not None:
            options.append(cat(_digit_range(high, high), _places("", last[1:])))
    return either(*options, EMPTY if may_end and not first else NOTHING)
