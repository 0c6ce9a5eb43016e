"""A term with assertions, taken apart into all its states."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from tokenrail.grammar import limits
from tokenrail.grammar.regex import charsets, derivatives, search, terms
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.derivatives import Previous
from tokenrail.grammar.regex.terms import EVERYTHING, NOTHING, Kind, Term
from tokenrail.pacing import checkpoint

State = tuple[Term, Previous]
_MOST_STATES_TO_SIMPLIFY = 2000


class Automaton(NamedTuple):
    """A term's states, their transitions, and the conditions under which each may end."""

    # A state that is not here is plain: it needs no taking apart.
    edges: dict[State, list[tuple[Charset, State]]]
    # What the text after the term must match, if the term is to end in that state.
    conditions: dict[State, Term]

    def ending_in(self, finals: Collection[State]) -> dict[State, Term]:
        """A term for each state from which one of `finals` can be reached. It ends only there."""
        checkpoint(len(self.edges) // 2)
        sources = defaultdict(list)
        for state, edges in self.edges.items():
            for _, target in edges:
                sources[target].append(state)
        live = dict.fromkeys(finals)
        for state in (pending := list(live)):
            fresh = [source for source in dict.fromkeys(sources[state]) if source not in live]
            live |= dict.fromkeys(fresh)
            pending += fresh
        final = set(finals)
        kinds = self._alike({s: s in final if s in self.edges else s[0] for s in live})
        examples = {kind: state for state, kind in kinds.items()}
        term_of = {
            kind: terms.state(state in final) if state in self.edges else state[0]
            for kind, state in examples.items()
        }
        for kind, state in examples.items():
            if state in self.edges:
                terms.set_edges(
                    term_of[kind], [(c, term_of[to]) for to, c in self._moves(state, kinds)]
                )
        return {state: term_of[kind] for state, kind in kinds.items()}

    def _moves(self, state: State, kinds: dict[State, int]) -> tuple[tuple[int, Charset], ...]:
        spans = defaultdict(list)
        for charset, target in self.edges.get(state, ()):
            if target in kinds:
                spans[kinds[target]].append(charset)
        checkpoint(1 + len(spans) // 4)
        united = {
            to: sets[0] if len(sets) == 1 else charsets.of(sum(sets, ()))
            for to, sets in spans.items()
        }
        return tuple(sorted(united.items()))

    def _alike(self, marks: dict[State, object]) -> dict[State, int]:
        """Number the states, so that those which no text tells apart get the same number."""
        count = 0
        while True:
            numbers: dict[object, int] = {}
            kinds = {state: numbers.setdefault(mark, len(numbers)) for state, mark in marks.items()}
            if count == (count := len(numbers)):
                return kinds
            marks = {state: (kind, self._moves(state, kinds)) for state, kind in kinds.items()}


def explore(
    first: State,
    watched: tuple[Charset, ...],
    is_plain: Callable[[Term], bool],
    most_states: int = limits.SEARCH_STATES,
) -> Automaton:
    found, pending, seen = Automaton({}, {}), [first], {first}
    for state in pending:
        limits.require(len(seen), "states of a terminal beside an assertion", most_states)
        checkpoint()
        if is_plain(state[0]):
            found.conditions[state] = EVERYTHING
            continue
        edges, found.conditions[state] = derivatives.step(*state)
        split = derivatives.by_previous(edges, watched)
        found.edges[state] = [(charset, (to, holders)) for charset, to, holders in split]
        fresh = dict.fromkeys(to for _, to in found.edges[state] if to not in seen)
        seen.update(fresh)
        pending += fresh
    return found


def has_assertion(term: Term) -> bool:
    """Whether `term` has a lookahead or a lookbehind that may see outside it.

    A lookahead inside an intersection or a complement sees no further than that.
    """
    pending, seen = [term], {term}
    for part in pending:
        if part.behind or part.kind is Kind.AHEAD:
            return True
        if part.kind in (Kind.CAT, Kind.ALT, Kind.REPEAT) and not part.is_basic:
            checkpoint(1 + len(part.args) // 32)
            fresh = {each for each in part.args if isinstance(each, Term)} - seen
            seen |= fresh
            pending += fresh
    return False


def kinds_of_previous(watched: tuple[Charset, ...]) -> list[Previous]:
    parts = charsets.partition((*watched, charsets.ANY))
    return [None, *(frozenset(watched[at] for at in members[:-1]) for _, members in parts)]


def looks_behind(term: Term) -> bool:
    """Whether the character before `term` matters to it."""
    steps = [derivatives.step(term, each) for each in kinds_of_previous(tuple(term.behind))]
    return any(step != steps[0] for step in steps)


def settled(condition: Term) -> Term:
    """`condition`, or EVERYTHING or NOTHING if it always or never holds."""
    if condition.behind:
        return condition
    if not search.is_live(condition):
        return NOTHING
    return condition if search.is_live(terms.negate(condition)) else EVERYTHING


def self_contained(term: Term) -> Term | None:
    """An equal term without assertions, or None if it looks outside itself or is too large."""
    if term.is_basic or looks_behind(term):
        return term if term.is_basic else None
    try:
        automaton = explore(
            (term, None), tuple(term.behind), lambda t: t.is_basic, _MOST_STATES_TO_SIMPLIFY
        )
    except limits.LimitError:
        return None
    conditions = {state: settled(condition) for state, condition in automaton.conditions.items()}
    if not {EVERYTHING, NOTHING}.issuperset(conditions.values()):
        return None
    finals = [state for state, condition in conditions.items() if condition is EVERYTHING]
    return automaton.ending_in(finals).get((term, None), NOTHING)


def to_its_end(term: Term, letter: str) -> Term:
    """`term`, but where it could go on with `letter`, it ends only if it cannot go on at all."""
    if has_assertion(term):
        return term
    automaton = explore((term, None), (), lambda _: False)
    finals = defaultdict(list)
    for state, condition in automaton.conditions.items():
        if condition is EVERYTHING:
            onward = charsets.of(span for chars, _ in search.live_edges(state[0]) for span in chars)
            finals[onward if charsets.contains(onward, ord(letter)) else ()].append(state)
    if not any(finals):
        return term
    options = []
    for onward, states in finals.items():
        stop = terms.ahead(terms.negate(terms.pair(terms.chars(onward), EVERYTHING)))
        options.append(terms.pair(automaton.ending_in(states)[term, None], stop))
    return terms.either(*options)
