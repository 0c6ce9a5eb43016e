"""Let lookaheads, lookbehinds and word boundaries see past their terminal.

The parser reads each term alone. So where one looks outside itself, the rules are rewritten: each
is split by the *situation* in which it begins and ends. The result has the same texts, and none of
its terms depends on another, so masks and budgets stay exact.
"""

from collections import defaultdict
from typing import NamedTuple

from tokenrail.errors import ConstraintError
from tokenrail.grammar.cfg import expressions
from tokenrail.grammar.cfg.expressions import Expression
from tokenrail.grammar.cfg.plain_rules import PlainRules
from tokenrail.grammar.core.machine import Position, Symbol
from tokenrail.grammar.regex import automata, charsets, derivatives, terms
from tokenrail.grammar.regex.automata import State
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.derivatives import Previous
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Term
from tokenrail.pacing import checkpoint

# A term that could leave more conditions open than this must be followed by a character that
# settles them, as a lexer would have it.
_MOST_OPEN_CONDITIONS = 8


class _Situation(NamedTuple):
    """What the rest of the text must match, and what is known of the character before."""

    owed: Term
    previous: Previous


Definitions = dict[str, Expression]


def across_terms(
    start: Expression, definitions: Definitions
) -> tuple[Expression, Definitions] | None:
    """Rewrite the rules so that no term looks outside itself. None if they can stay as they are."""
    leaves = _leaves(start, definitions)
    if not any(map(automata.has_assertion, leaves)):
        return None
    rewriter = _Rewriter(PlainRules(start, definitions), leaves)
    return rewriter.result() if rewriter.is_needed() else None


def _leaves(start: Expression, definitions: Definitions) -> list[Term]:
    pending, seen = expressions.leaves_of(start), set()
    for leaf in pending:
        if isinstance(leaf, str) and leaf not in seen:
            seen.add(leaf)
            pending += expressions.leaves_of(definitions[leaf])
    return list(dict.fromkeys(leaf for leaf in pending if isinstance(leaf, Term)))


class _Rewriter:
    """Splits each rule by the situations in which it begins and ends."""

    def __init__(self, plain: PlainRules, leaves: list[Term]) -> None:
        self._plain, self._leaves = plain, leaves
        self._watched = tuple(sorted({charset for leaf in leaves for charset in leaf.behind}))
        self._looks_behind = any(map(automata.looks_behind, leaves))
        self._start = _Situation(EVERYTHING, None)
        self._followers = plain.followers(self._first_characters)
        self._of_terms: dict[tuple[Term, _Situation], dict[_Situation, Term]] = {}
        self._of_rules: dict[tuple[str, _Situation], dict[_Situation, list[Expression]]] = {}
        self._numbers: dict[_Situation, int] = {}
        self._is_narrowed = False

    def _first_characters(self, term: Term) -> Charset:
        steps = (
            derivatives.step(term, previous)[0]
            for previous in automata.kinds_of_previous(tuple(term.behind))
        )
        return charsets.of(span for edges in steps for chars, _ in edges for span in chars)

    def is_needed(self) -> bool:
        asserting = filter(automata.has_assertion, self._leaves)
        ends = {end for leaf in asserting for end in self._term(leaf, self._start)}
        return self._looks_behind or ends != {self._start} or self._is_narrowed

    def result(self) -> tuple[Expression, Definitions]:
        self._of_rules[self._plain.start, self._start] = {}
        size = -1
        while size != (size := sum(1 + len(ends) for ends in self._of_rules.values())):
            for key in list(self._of_rules)[::-1]:
                self._of_rules[key] = self._rule(*key)
        definitions = {
            self._name(name, begin, end): expressions.options(*options)
            for (name, begin), ends in self._of_rules.items()
            for end, options in ends.items()
        }
        ends = self._item(self._plain.start, self._start)
        whole = [name for end, name in ends.items() if derivatives.matches_end(*end)]
        return expressions.options(NOTHING, *whole), definitions

    def _name(self, name: str, *situations: _Situation) -> str:
        numbers = [self._numbers.setdefault(each, len(self._numbers)) for each in situations]
        return f"{name} {numbers}"

    def _rule(self, name: str, begin: _Situation) -> dict[_Situation, list[Expression]]:
        options = defaultdict(list)
        checkpoint(1 + len(self._plain.options[name]) // 4)
        for first, second in self._plain.options[name]:
            for middle, head in self._item(first, begin).items():
                checkpoint()
                for end, tail in self._item(second, middle).items():
                    options[end].append(expressions.sequence(head, tail))
        return options

    def _item(self, item: Expression, begin: _Situation) -> dict[_Situation, Expression]:
        if isinstance(item, str):
            ends = self._of_rules.setdefault((item, begin), {})
            checkpoint(len(ends) // 2)
            return {end: self._name(item, begin, end) for end in ends}
        if not isinstance(item, Term):
            return self._symbol(item, begin)
        return {begin: EMPTY} if item is EMPTY else {**self._term(item, begin)}

    def _symbol(self, item: Expression, begin: _Situation) -> dict[_Situation, Expression]:
        """Read a token or JSON, whose first character must settle any open assertion."""
        assert isinstance(item, Symbol)
        first = Position.start(item).next_bytes
        starts = charsets.of((byte, byte) for byte in range(128) if first >> byte & 1)
        edges = derivatives.step(*begin)[0]
        outcomes = {
            automata.settled(to) for chars, to in edges if charsets.intersect(chars, starts)
        }
        is_covered = not charsets.intersect(
            starts, charsets.complement(charsets.of(r for c, _ in edges for r in c))
        )
        if not self._looks_behind and begin.owed is not EVERYTHING and outcomes <= {NOTHING}:
            return {}
        if not self._looks_behind and outcomes <= {EVERYTHING} and is_covered:
            return {self._start: item}
        raise ConstraintError(
            "A lookahead, a lookbehind or a word boundary that sees past its terminal cannot look "
            "into tokens or JSON. Remove it."
        )

    def _term(self, term: Term, begin: _Situation) -> dict[_Situation, Term]:
        """The texts of `term` from `begin`, by the situation that they leave."""
        if (term, begin) not in self._of_terms:
            first = (terms.pair(terms.ahead(begin.owed), term), begin.previous)
            automaton = automata.explore(first, self._watched, self._is_plain)
            ends = self._situations(automaton.conditions, self._followers[term])
            finals = defaultdict(list)
            for state, end in ends.items():
                finals[end].append(state)
            by_end = {end: automaton.ending_in(states) for end, states in finals.items()}
            self._of_terms[term, begin] = {end: each[first] for end, each in by_end.items()}
        return self._of_terms[term, begin]

    def _is_plain(self, term: Term) -> bool:
        return not (self._looks_behind or automata.has_assertion(term))

    def _situations(
        self, conditions: dict[State, Term], follows: Charset
    ) -> dict[State, _Situation]:
        """The situation after each state in which a term may end.

        Conditions that the next character settles alike get one form.
        """
        verdicts = {}
        for state, condition in conditions.items():
            checkpoint(2)
            edges = [
                (chars, automata.settled(to))
                for chars, to in derivatives.step(condition, state[1])[0]
            ]
            allowed = charsets.of(r for chars, to in edges if to is EVERYTHING for r in chars)
            unsettled = charsets.of(
                r for chars, to in edges if to not in (EVERYTHING, NOTHING) for r in chars
            )
            verdicts[state] = [charsets.intersect(each, follows) for each in (allowed, unsettled)]
        is_coarse = len({conditions[s] for s in verdicts if verdicts[s][1]}) > _MOST_OPEN_CONDITIONS
        unsure = charsets.of(span for _, unsettled in verdicts.values() for span in unsettled)
        self._is_narrowed |= is_coarse
        situations = {}
        for state, (allowed, unsettled) in verdicts.items():
            owed, may_end = conditions[state], derivatives.matches_end(conditions[state], state[1])
            if unsettled and is_coarse:
                allowed = charsets.intersect(allowed, charsets.complement(unsure))
            if is_coarse or not unsettled:
                going_on = terms.pair(terms.chars(allowed), EVERYTHING)
                owed = terms.either(going_on, EMPTY if may_end else NOTHING)
                owed = EVERYTHING if may_end and allowed == follows else owed
            if owed is not NOTHING:
                is_watching = self._looks_behind or owed.behind
                situations[state] = _Situation(owed, state[1] if is_watching else None)
        return situations
