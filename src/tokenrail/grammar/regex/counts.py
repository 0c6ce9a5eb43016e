"""Join options that differ only in a count.

After ten letters, `(\\w+\\s?){1,500}` may have made any of one to ten rounds. Without this, each
letter would lead to a larger state.
"""

from tokenrail.grammar.regex import charsets, terms
from tokenrail.grammar.regex.terms import EMPTY, Kind, Term
from tokenrail.pacing import checkpoint

# Counts are looked for among the first few parts of an option.
_MOST_PARTS = 8
_NO_LIMIT = 1 << 60

_Parts = tuple[Term, ...]


def _parts_of(term: Term) -> _Parts:
    parts: list[Term] = []
    pending = [term]
    while pending and len(parts) < _MOST_PARTS:
        if (part := pending.pop()).kind is Kind.CAT:
            pending += reversed(part.args)
        else:
            parts.append(part)
    return (*parts, *reversed(pending))


def _is_counted(term: Term) -> bool:
    return term.kind is Kind.REPEAT and term.is_basic and (term.args[2] or term.args[1]) > 1


def _without_counts(term: Term) -> _Parts:
    if "uncounted" not in term.memo:
        term.memo["uncounted"] = tuple(p.args[0] if _is_counted(p) else p for p in _parts_of(term))
    return term.memo["uncounted"]


def either(options: list[Term]) -> Term:
    """Like `terms.either`, but options that differ only in a count become one."""
    joined = terms.either(*options)
    if joined.kind is not Kind.ALT or sum(option.has_counts for option in joined.args) < 2:
        return joined
    counted = [option for option in joined.args if option.has_counts]
    if len(set(map(_without_counts, counted))) == len(counted):
        return joined
    known = {_parts_of(option): option for option in counted}
    kept = list(known)
    checkpoint(len(kept))
    for place in range(_MOST_PARTS):
        kept = _joined_at(kept, place)
    if len(kept) == len(known):
        return joined
    others = [option for option in joined.args if not option.has_counts]
    return terms.either(*others, *[known.get(parts) or terms.cat(*parts) for parts in kept])


def _joined_at(options: list[_Parts], place: int) -> list[_Parts]:
    """Join the options that differ only in the count at `place`."""
    kept: list[_Parts] = []
    alike: dict[tuple, list[tuple[int, int]]] = {}
    for parts in options:
        if place < len(parts) and _is_counted(parts[place]):
            body, low, high = parts[place].args
            key = (parts[:place], body, parts[place + 1 :])
            alike.setdefault(key, []).append((low, _NO_LIMIT if high is None else high))
        else:
            kept.append(parts)
    for (before, body, after), ranges in alike.items():
        for low, high in charsets.united(ranges):
            joined = terms.repeat(body, low, None if high == _NO_LIMIT else high)
            kept.append((*before, joined, *after) if joined is not EMPTY else (*before, *after))
    return kept
