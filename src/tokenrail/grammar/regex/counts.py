"""Join options that differ only in a count.

After ten letters, `(\\w+\\s?){1,500}` may have made any of one to ten rounds. Without this, each
letter would lead to a larger state.
"""

from tokenrail.grammar.regex import charsets, terms
from tokenrail.grammar.regex.terms import Kind, Term
from tokenrail.pacing import checkpoint

# Counts are looked for among the first few parts of an option.
_MOST_PARTS = 8
_NO_LIMIT = 1 << 60

_Parts = tuple[Term, ...]


def _parts_of(term: Term) -> tuple[_Parts, _Parts]:
    """The first few parts of `term` and its rest; and the same without their counts."""
    if (known := term.memo.get("parts")) is not None:
        return known
    first: list[Term] = []
    pending = [term]
    while pending and len(first) < _MOST_PARTS:
        if (part := pending.pop()).kind is Kind.CAT:
            pending += part.args[::-1]
        else:
            first.append(part)
    parts = (*first, *reversed(pending))
    uncounted = tuple([p.args[0] if p.has_counts and _is_counted(p) else p for p in parts])
    term.memo["parts"] = parts, uncounted
    return parts, uncounted


def _is_counted(term: Term) -> bool:
    return term.kind is Kind.REPEAT and term.is_basic and (term.args[2] or term.args[1]) > 1


def either(options: list[Term]) -> Term:
    """Like `terms.either`, but options that differ only in a count become one."""
    joined = terms.either(*options)
    if joined.kind is not Kind.ALT or not joined.has_counts:
        return joined
    alike: dict[_Parts, list[Term]] = {}
    others = []
    for option in joined.args:
        if option.has_counts:
            alike.setdefault(_parts_of(option)[1], []).append(option)
        else:
            others.append(option)
    kept = others + [option for group in alike.values() for option in _joined(group)]
    return terms.either(*kept) if len(kept) < len(joined.args) else joined


def _joined(options: list[Term]) -> list[Term]:
    """Join as many as possible of `options`, which are equal but for their counts."""
    if len(options) == 1:
        return options
    checkpoint(len(options))
    known = {_parts_of(option)[0]: option for option in options}
    kept = list(known)
    for place, parts in enumerate(zip(*known, strict=True)):
        if parts.count(parts[0]) < len(parts):
            kept = _joined_at(kept, place)
    if len(kept) == len(options):
        return options
    return [known.get(parts) or terms.cat(*parts) for parts in kept]


def _joined_at(options: list[_Parts], place: int) -> list[_Parts]:
    """Join the options that differ only in the count at `place`."""
    kept: list[_Parts] = []
    alike: dict[tuple, list[tuple[int, int]]] = {}
    for parts in options:
        if _is_counted(parts[place]):
            body, low, high = parts[place].args
            key = (parts[:place], body, parts[place + 1 :])
            alike.setdefault(key, []).append((low, _NO_LIMIT if high is None else high))
        else:
            kept.append(parts)
    for (before, body, after), ranges in alike.items():
        for low, high in charsets.united(ranges):
            joined = terms.repeat(body, low, None if high == _NO_LIMIT else high)
            kept.append((*before, joined, *after))
    return kept
