"""Terms in the form that other libraries can read: no intersection, complement or assertion."""

import functools

from tokenrail.grammar.core import encodings
from tokenrail.grammar.regex import charsets, derivatives, search, terms
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Kind, Term, chain
from tokenrail.pacing import checkpoint

_MOST_STATES = 200
_MOST_WRITTEN_PARTS = 20_000


def exactly(term: Term) -> Term | None:
    """An equal basic term, by eliminating the states of its automaton; None if it is too large."""
    if term.is_basic:
        return term
    paths: dict[Term | None, dict[Term | str, Term]] = {None: {term: EMPTY}}
    states = [term]
    for state in states:
        if len(states) > _MOST_STATES:
            return None
        if state.is_basic:
            paths[state] = {"end": state}
            continue
        paths[state] = {target: terms.chars(chars) for chars, target in search.live_edges(state)}
        states += [to for to in paths[state] if isinstance(to, Term) and to not in states]
        if derivatives.is_final(state):
            paths[state]["end"] = EMPTY
    for state in reversed(states):
        onward = paths.pop(state)
        loop = terms.repeat(onward.pop(state, NOTHING))
        for outgoing in paths.values():
            if (way_in := outgoing.pop(state, None)) is not None:
                checkpoint(len(onward) // 2)
                for target, way_out in onward.items():
                    through = terms.cat(way_in, loop, way_out)
                    outgoing[target] = terms.either(outgoing.get(target, NOTHING), through)
    equal = paths[None].get("end", NOTHING)
    return equal if _written_size(equal, {}) <= _MOST_WRITTEN_PARTS else None


def _written_size(term: Term, known: dict[Term, int]) -> int:
    """The number of parts in `term` once its shared parts are written out each time."""
    if term not in known:
        parts = chain(term) if term.kind is Kind.CAT else term.args
        known[term] = 1 + sum(_written_size(p, known) for p in parts if isinstance(p, Term))
    return known[term]


def _map(term: Term, change: "functools._lru_cache_wrapper[Term]") -> Term:
    checkpoint()
    if term.kind is Kind.REPEAT:
        return terms.repeat(change(term.args[0]), *term.args[1:])
    if term.kind is Kind.ALT:
        return terms.either(*map(change, term.args))
    return terms.cat(*map(change, chain(term)))


@functools.lru_cache(maxsize=16384)
def loosely(term: Term) -> Term:
    """A basic term that matches at least what `term` does."""
    if term.is_basic:
        return term
    if term.kind in (Kind.CAT, Kind.ALT, Kind.REPEAT):
        return _map(term, loosely)
    if term.kind is Kind.AND:
        return next((p for p in map(loosely, term.args) if p is not EVERYTHING), EVERYTHING)
    return EMPTY if term.kind in (Kind.AHEAD, Kind.BEHIND) else EVERYTHING


@functools.lru_cache(maxsize=16384)
def escaped(term: Term) -> Term:
    """The ways to write a basic term's matches inside a JSON string."""
    if term.kind is not Kind.CHARS:
        return term if term is EMPTY else _map(term, escaped)
    raw = charsets.intersect(
        term.args[0], charsets.complement(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
    )
    # An escape that is not needed only slows the other library down.
    moves = encodings.start(term.args, encodings.MINIMAL_JSON).moves
    escapes = [
        terms.pair(terms.literal("\\"), _rest(to)) for written, to in moves if written == b"\\"
    ]
    return terms.either(terms.chars(raw), *escapes)


@functools.lru_cache(maxsize=16384)
def _rest(node: encodings.CharacterState | int) -> Term:
    if isinstance(node, int):
        return EMPTY
    options = [(charsets.of_text(written.decode()), _rest(to)) for written, to in node.moves]
    return terms.either(*[terms.pair(terms.chars(charset), rest) for charset, rest in options])
