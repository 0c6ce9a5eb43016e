"""Take a counted run of a wide class, such as `[^\\n]{1,80}`, out of the term that holds it.

In a term, each count is another state, whose mask needs a walk of the whole vocabulary. As a lexeme
of its own, a run needs one walk for all counts and all constraints.
"""

from typing import NamedTuple

from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.core import lexemes
from tokenrail.grammar.regex import charsets, terms
from tokenrail.grammar.regex.terms import Kind, Term
from tokenrail.pacing import checkpoint

# Most tokens hold letters. A class with this one is taken to be wide.
_COMMONEST_LETTER = ord("t")
_SHORTEST_RUN = 4


class _Outline(NamedTuple):
    """Whether a term has a run, and how its parts meet the commonest letter."""

    has_run: bool
    # Whether a match may begin with that letter, and whether a whole match may go on with it.
    begins: bool
    goes_on: bool
    # Whether no part of it may both go on with that letter, and end before it.
    is_clean: bool = True


def _is_run(term: Term) -> bool:
    if term.kind is not Kind.REPEAT or term.args[0].kind is not Kind.CHARS:
        return False
    body, low, high = term.args
    return (high or low) >= _SHORTEST_RUN and charsets.contains(body.args[0], _COMMONEST_LETTER)


def lexeme_of(term: Term) -> lexemes.Lexeme:
    if _is_run(term):
        return lexemes.counted(lexemes.text(terms.repeat(term.args[0])), *term.args[1:])
    return lexemes.text(term)


def split(term: Term) -> Expression:
    """An equal expression in which each counted run is a term of its own.

    `term` stays whole where a token could end one of its parts almost anywhere.
    """
    if (
        not (term.is_basic and term.has_counts)
        or _is_run(term)
        or not (outline := _outline(term)).has_run
        or not outline.is_clean
    ):
        return term
    if term.kind is Kind.REPEAT:
        body, low, high = term.args
        return Alternation((body, terms.EMPTY)) if high == 1 else Repetition(body, low, high)
    if term.kind is Kind.ALT:
        others = [part for part in term.args if not _outline(part).has_run]
        with_runs = [part for part in term.args if _outline(part).has_run]
        return Alternation((*with_runs, terms.either(*others)) if others else tuple(with_runs))
    parts: list[Term] = []
    between: list[Term] = []
    for part in terms.chain(term):
        if _outline(part).has_run:
            parts += [terms.cat(*between), part]
            between = []
        else:
            between.append(part)
    return Concatenation(tuple(p for p in [*parts, terms.cat(*between)] if p is not terms.EMPTY))


def _outline(term: Term) -> _Outline:
    return term.memo.get("outline") or term.memo.setdefault("outline", _find_outline(term))


def _find_outline(term: Term) -> _Outline:
    if term.kind is Kind.CHARS:
        return _Outline(False, charsets.contains(term.args[0], _COMMONEST_LETTER), False)
    if term.kind is Kind.REPEAT:
        body, low, high = _outline(term.args[0]), *term.args[1:]
        has_run, may_split = (
            body.has_run or _is_run(term),
            high != 1 and body.begins and body.goes_on,
        )
        is_clean = body.is_clean and not (has_run and may_split)
        return _Outline(
            has_run, body.begins, body.goes_on or (body.begins and low != high), is_clean
        )
    parts = term.args if term.kind is not Kind.CAT else terms.chain(term)
    checkpoint(len(parts) // 8)
    outlines = list(map(_outline, parts))
    has_run, is_clean = any(o.has_run for o in outlines), all(o.is_clean for o in outlines)
    if term.kind is not Kind.CAT:
        begins = any(o.begins for o in outlines)
        goes_on = any(o.goes_on for o in outlines) or (begins and not term.least)
        return _Outline(has_run, begins, goes_on, is_clean)
    begins = goes_on = False
    is_empty_so_far = True
    for part, outline in zip(parts, outlines, strict=True):
        is_clean &= not (has_run and goes_on and outline.begins)
        begins |= is_empty_so_far and outline.begins
        goes_on = outline.goes_on or (goes_on and not part.least)
        is_empty_so_far &= not part.least
    return _Outline(has_run, begins, goes_on, is_clean)
