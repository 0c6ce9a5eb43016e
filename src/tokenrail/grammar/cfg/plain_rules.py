"""A grammar in which each option has just two items, for what has to be worked out rule by rule."""

import functools
from collections import defaultdict
from collections.abc import Callable

from tokenrail.grammar import limits
from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.regex import charsets
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.terms import EMPTY, Term
from tokenrail.pacing import checkpoint

_MOST_ROUNDS = 256


class PlainRules:
    """A grammar with two items in each option. An item is a term, a symbol or a rule's name."""

    def __init__(self, start: Expression, definitions: dict[str, Expression]) -> None:
        self.options: dict[str, list[tuple[Expression, Expression]]] = {}
        self._named: dict[str, str] = {}
        self._pending: list[str] = []
        self.start = self._rule((self._item(start), EMPTY))
        for name in self._pending:
            self.options[self._named[name]].append((self._item(definitions[name]), EMPTY))

    def _rule(self, *options: tuple[Expression, Expression]) -> str:
        checkpoint()
        name = str(len(self.options))
        self.options[name] = list(options)
        return name

    def _item(self, part: Expression) -> Expression:
        if isinstance(part, str):
            if part not in self._named:
                self._named[part] = self._rule()
                self._pending.append(part)
            return self._named[part]
        if isinstance(part, Alternation):
            return self._rule(*[(self._item(option), EMPTY) for option in part.parts])
        if isinstance(part, Concatenation):
            *others, rest = map(self._item, part.parts)
            for item in reversed(others):
                rest = self._rule((item, rest))
            return rest
        return self._repetition(part) if isinstance(part, Repetition) else part

    def _repetition(self, part: Repetition) -> Expression:
        limits.require(part.high or part.low, "a count beside an assertion", _MOST_ROUNDS)
        body = self._item(part.body)
        rest = self._rule((EMPTY, EMPTY))
        if part.high is None:
            self.options[rest].append((body, rest))
        for _ in range((part.high or 0) - part.low):
            rest = self._rule((EMPTY, EMPTY), (body, rest))
        for _ in range(part.low):
            rest = self._rule((body, rest))
        return rest

    def followers(self, first_of: Callable[[Term], Charset]) -> dict[Expression, Charset]:
        """For each term or symbol, a set with every character that may come right after it."""
        items = {each for options in self.options.values() for pair in options for each in pair}
        known = {
            item: first_of(item) if isinstance(item, Term) else charsets.ANY
            for item in items
            if not isinstance(item, str)
        }
        # Each distinct set is a bit, so that joining them is cheap.
        sets = {charset: at for at, charset in enumerate(dict.fromkeys(known.values()))}
        first: dict[Expression, int] = defaultdict(int)
        first.update((item, 1 << sets[charset]) for item, charset in known.items())
        follow: dict[Expression, int] = defaultdict(int)
        empty: set[Expression] = {
            item for item in known if isinstance(item, Term) and not item.least
        }
        size = -1
        while size != (size := len(empty) + sum(first.values()) + sum(follow.values())):
            for name, options in self.options.items():
                checkpoint(1 + len(options) * (1 + len(sets) // 4096) // 8)
                for head, tail in options:
                    if head in empty and tail in empty:
                        empty.add(name)
                    first[name] |= first[head] | (first[tail] if head in empty else 0)
                    follow[head] |= first[tail] | (follow[name] if tail in empty else 0)
                    follow[tail] |= follow[name]

        @functools.cache
        def united(bits: int) -> Charset:
            checkpoint(len(sets) // 16)
            return charsets.of(
                span for at, charset in enumerate(sets) if bits >> at & 1 for span in charset
            )

        return {item: united(follow[item]) for item in known}
