"""Masks for the facts that convert/pydantic_schema.py records about a string or a number.

A term may leave out an odd spelling that pydantic would take. It never allows one that pydantic
refuses, unless `problem` follows it as a run-time check.
"""

import re
import warnings
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import pydantic

from tokenrail.errors import ConstraintError
from tokenrail.grammar.regex import python, rust, terms
from tokenrail.grammar.regex.terms import EVERYTHING, Term
from tokenrail.grammar.schema import addresses, moments
from tokenrail.grammar.schema.formats import ascii_term
from tokenrail.grammar.schema.standard_formats import HEX

Facts = dict[str, Any]

_REAL = r"(?:0|[1-9]\d{0,15})(?:\.\d+)?"
# Past this many digits, the arithmetic of Decimal may round.
_EXACT_DIGITS = 15
_PATTERNS = {
    **addresses.NETWORKS,
    "complex": rf"-?{_REAL}(?:j|[-+]{_REAL}j)?",
    "fraction": rf"-?{_REAL}|-?\d{{1,30}}/[1-9]\d{{0,30}}",
    "byte-size": r"\d{1,15}(?:\.\d{1,9})? ?(?i:(?:[kmgtpe]i?)?b(?:it)?)?",
    "card": r"4\d{12}(?:\d{3}){0,2}|5[1-5]\d{14}|3[47]\d{13}|(?![4]|5[1-5]|3[47])\d{12,19}",
    "email": addresses.EMAIL,
    "name-email": rf"{addresses.EMAIL}|[a-zA-Z]+(?:[-' ][a-zA-Z]+)* <{addresses.EMAIL}>",
}
_TERMS: dict[str, Callable[[Facts], Term]] = {
    "date": moments.date_term,
    "time": moments.moment_term,
    "datetime": moments.moment_term,
    "timedelta": moments.duration_term,
}


class StringRule(NamedTuple):
    """What a pydantic type asks of a string. If `is_loose`, a run-time check follows the term."""

    term: Term
    longest: int | None = None
    is_loose: bool = False


def string_rule(facts: Facts) -> StringRule:
    name = facts["type"]
    if name == "str":
        return _text_rule(facts)
    if name in _PATTERNS:
        longest = addresses.LONGEST_EMAIL if name.endswith("email") else None
        return StringRule(ascii_term(_PATTERNS[name]), longest, is_loose=name == "card")
    if name in _TERMS:
        return StringRule(_TERMS[name](facts))
    if name in ("url", "multi-host-url"):
        return StringRule(ascii_term(addresses.url(facts)))
    if name == "uuid":
        third, fourth = (facts["version"], "[89abAB]") if facts.get("version") else (HEX, HEX)
        groups = [f"{HEX}{{8}}", f"{HEX}{{4}}", f"{third}{HEX}{{3}}", f"{fourth}{HEX}{{3}}"]
        return StringRule(ascii_term("-".join([*groups, f"{HEX}{{12}}"])))
    if name == "zoneinfo":
        return StringRule(terms.either(*map(terms.literal, sorted(zoneinfo.available_timezones()))))
    if "bytes" in facts:
        return StringRule(_encoded(facts.get("encoding") or name, *facts["bytes"]))
    if name == "bytes":
        # Its length counts bytes, and the schema's counts characters.
        return StringRule(ascii_term(r"[\x00-\x7f]*"))
    return StringRule(EVERYTHING, is_loose=True)


def _text_rule(facts: Facts) -> StringRule:
    parts, is_loose = [], False
    if "pattern" in facts:
        term = _searching(facts)
        parts, is_loose = [term or _searching(facts, loose=True) or EVERYTHING], term is None
    if facts.get("strip_whitespace"):
        # The other rules hold for what is left after stripping.
        parts.append(python.parse(r"(?s)(?:\S(?:.*\S)?)?"))
    if facts.get("ascii_only"):
        parts.append(ascii_term(r"[\x00-\x7f]*"))
    return StringRule(terms.both(*parts), is_loose=is_loose)


def _searching(facts: Facts, loose: bool = False) -> Term | None:
    if facts.get("regex_engine") != "python-re":
        return rust.parse(facts["pattern"])
    try:
        return python.parse(facts["pattern"], facts.get("flags", 0), search=True, loose=loose)
    except ConstraintError:
        return None


def _encoded(encoding: str, least: int, most: int | None) -> Term:
    """The term for `least` to `most` bytes in hex or base 64.

    For the sake of `Base64Str`, those of base 64 are ASCII.
    """
    if encoding == "hex":
        return terms.repeat(ascii_term(f"{HEX}{{2}}"), least, most)
    extra = "-_" if encoding == "base64url" else "+/"
    digits = f"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789{extra}"

    def without(bits: int) -> str:
        return f"[{re.escape(''.join(d for value, d in enumerate(digits) if not value & bits))}]"

    group = ascii_term(without(32) + without(8) + without(2) + without(0))
    tails = ["", f"{without(32)}{without(15)}==", f"{without(32)}{without(8)}{without(3)}="]
    options = []
    for size, tail in enumerate(tails):
        low, high = max(-((size - least) // 3), 0), None if most is None else (most - size) // 3
        if high is None or low <= high:
            options.append(terms.cat(terms.repeat(group, low, high), ascii_term(tail)))
    return terms.either(*options)


def numeral_term(facts: Facts, has_step: bool) -> Term:
    """The numerals within a Decimal's limits on digits. Zeros at the end do not count."""
    digits, places = facts.get("max_digits"), facts.get("decimal_places")
    if digits is None and places is None:
        return ascii_term(rf"-?\d{{1,{_EXACT_DIGITS}}}(?:\.\d+)?") if has_step else EVERYTHING
    if digits is None:
        wholes = f"{{1,{_EXACT_DIGITS}}}" if has_step else "+"
        return ascii_term(rf"-?\d{wholes}(?:\.(?=\d)\d{{0,{places}}}0*)?")
    options = []
    for whole in range(max(digits - (places or 0), 0) + 1):
        most = digits - whole if places is None else min(places, digits - whole)
        start = rf"[1-9]\d{{{whole - 1}}}" if whole else "0"
        fraction = rf"\.(?=\d)\d{{0,{most}}}0*"
        if whole or digits > (places or 0):
            options.append(f"{start}(?:{fraction})?")
        else:
            # A zero has a digit before the point, unless a text gives it some places.
            options.append(start + ("" if facts.get("is_text") else "(?=.*[1-9])") + fraction)
    return ascii_term(f"-?(?:{'|'.join(options)})")


def problem(facts: Facts, value: Any) -> str | None:
    """What pydantic has against a string of a type whose term is loose."""
    name = facts["type"]
    if not isinstance(value, str):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            if name == "regex":
                re.compile(value)
            elif name == "card":
                pydantic.PaymentCardNumber.validate_luhn_check_digit(value)
            elif "pattern" in facts and not _finds(facts, value):
                return f"{value!r} does not match {facts['pattern']!r}"
    except (ValueError, re.error, OverflowError, RecursionError) as error:
        return str(error)
    return None


def _finds(facts: Facts, value: str) -> bool:
    if facts.get("regex_engine") == "python-re":
        return bool(re.search(facts["pattern"], value, facts.get("flags", 0)))
    return rust.searcher(facts["pattern"])(value)
