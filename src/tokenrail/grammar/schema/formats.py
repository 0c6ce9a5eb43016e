"""What the values of `format` mean. Each is registered by the hook `register_formats`."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jsonschema_rs

from tokenrail.errors import ConstraintError
from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.regex import python
from tokenrail.grammar.regex.terms import Term
from tokenrail.registry.plugins import installed

# The validator has checks of its own for these.
_STANDARD = frozenset(jsonschema_rs.known_formats(jsonschema_rs.Draft202012))


class Format(NamedTuple):
    """The strings of a format: those that `pattern` matches whole, up to `longest` characters."""

    pattern: str
    longest: int | None = None
    # The pattern admits invalid strings too, so a run-time check follows it.
    is_loose: bool = False
    flags: int = re.ASCII

    @property
    def term(self) -> Term:
        return _term(self.pattern, self.flags)


def format_named(name: object) -> Format | None:
    """The format of that name. None if nothing has registered it, so it is only an annotation."""
    formats = installed().formats
    if not isinstance(name, str) or name not in formats.claims:
        return None
    match formats.resolve(name):
        case Format() as known:
            return known
        case str() as pattern:
            return Format(pattern)
        case re.Pattern(pattern=str() as pattern, flags=flags):
            return Format(pattern, flags=flags)
    raise _unusable(name, "It must be a regex, as a string or compiled.")


def added_formats() -> list[str]:
    """The names that plugins have registered, as against those that only the standard has."""
    claims = installed().formats.claims
    return [name for name in claims if name not in _STANDARD or len(claims[name]) > 1]


def check_for(name: str) -> Callable[[str], bool]:
    """The validator's check of an added format. Raises ConstraintError if masks cannot have it."""
    known = format_named(name)
    assert known is not None
    try:
        _term(known.pattern, known.flags)
    except LimitError:
        raise
    except ConstraintError as error:
        raise _unusable(name, str(error)) from None
    pattern = re.compile(python.portable(known.pattern), known.flags)
    return lambda text: pattern.fullmatch(text) is not None


def _unusable(name: str, reason: str) -> ConstraintError:
    package = installed().formats.claims[name][0].package
    return ConstraintError(f"The format {name!r} of {package} cannot be used. {reason}")


def ascii_term(pattern: str) -> Term:
    """The term of a pattern in which `\\d`, `\\w` and `\\s` are ASCII."""
    return _term(pattern, re.ASCII)


@functools.lru_cache(maxsize=256)
def _term(pattern: str, flags: int) -> Term:
    return python.parse(pattern, flags)
