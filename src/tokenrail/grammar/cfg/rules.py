"""Expressions to the parser's symbols."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import assertions, expressions, runs
from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.core import lexemes
from tokenrail.grammar.core.machine import Continuation, InRule, Step, Symbol
from tokenrail.grammar.regex import search
from tokenrail.grammar.regex.terms import Term
from tokenrail.pacing import checkpoint

Item = Term | Symbol
# Each round of a body that can be empty is a step of the parser that reads nothing.
_MOST_EMPTY_ROUNDS = 1000
# Copying text is quick, but it also takes memory.
_BYTES_PER_UNIT = 512


def _readable(item: Item) -> lexemes.Lexeme | Symbol:
    if not isinstance(item, Term):
        return item
    known = item.memo.get("readable")
    return known or item.memo.setdefault("readable", _reader_of(runs.split(item)))


def _reader_of(part: Expression) -> lexemes.Lexeme | Symbol:
    """The lexeme of a term, or the symbol for the parts that one was split into."""
    if isinstance(part, Term):
        return runs.lexeme_of(part)
    return _build(part, {})


class Rule(Symbol):
    """A symbol that reads any of `options`, between `low` and `high` times."""

    __slots__ = ("_readers", "high", "low", "one_round", "options")

    def __init__(self, low: int = 1, high: int | None = 1) -> None:
        self.options: list[tuple[Item, ...]] = []
        self.low, self.high = low, high
        self.one_round: bytes | None = None
        self._readers: list[tuple[lexemes.Lexeme | Symbol, ...]] | None = None

    def start(self, then: Continuation) -> Iterable[Step]:
        return self.read_once(then) if self.high == 1 else [(None, _Rounds(self, 0, then))]

    def read_once(self, then: Continuation) -> list[Step]:
        if self._readers is None:
            self._readers = [tuple(map(_readable, option)) for option in self.options]
        return [
            (items[0], InRule(items, 1, then) if len(items) > 1 else then)
            for items in self._readers
        ]

    def shortest(self) -> bytes:
        return (self.one_round or b"") * self.low

    @property
    def reserve(self) -> int:
        return len(self.one_round or b"") * self.low


class _Rounds(Continuation):
    """What remains of a repeated rule after `count` rounds."""

    __slots__ = ("_count", "_rule", "_then")
    has_twins = True

    def __init__(self, rule: Rule, count: int, then: Continuation) -> None:
        self._rule, self._count, self._then = rule, count, then
        self.pending = then.pending

    def owed(self) -> tuple[int, Continuation]:
        return len(self._rule.one_round or b"") * max(self._rule.low - self._count, 0), self._then

    def rank(self) -> tuple[Hashable, int] | None:
        return ((self._rule, self._then), self._count) if self._count >= self._rule.low else None

    def follow(self, label: int) -> Iterator[Step]:
        rule, count = self._rule, self._count
        if count >= rule.low:
            yield None, self._then
        if rule.high is None and count >= rule.low:
            yield from rule.read_once(self)
        elif count != rule.high:
            yield from rule.read_once(_Rounds(rule, count + 1, self._then))

    def finish(self, label: int) -> Iterator[tuple[bytes, int, Continuation]]:
        yield (self._rule.one_round or b"") * (self._rule.low - self._count), 0, self._then


def build(
    start: Expression, given: dict[str, Expression] | None = None, sees_across: bool = False
) -> Rule:
    """The symbol for `start`, under the `given` rules. Whatever can match no text is left out.

    With `sees_across`, the assertions of a term see the text around it.
    """
    definitions = dict(given or {})
    whole = expressions.substitute(start, expressions.inline_regular_rules(definitions))
    # The rules as they were given have smaller terms to take apart.
    is_split = sees_across and not isinstance(whole, Term)
    if is_split and (rewritten := assertions.across_terms(start, given or {})):
        return build(*rewritten)
    return _build(whole, definitions)


def _build(start: Expression, definitions: dict[str, Expression]) -> Rule:
    rules: list[Rule] = []
    named: dict[str, Rule] = {}
    # A part that stands in several places is one rule.
    unnamed: dict[int, Rule] = {}
    pending: list[tuple[Rule, Expression]] = []

    def new_rule(body: Expression, low: int = 1, high: int | None = 1) -> Rule:
        rules.append(Rule(low, high))
        pending.append((rules[-1], body))
        return rules[-1]

    def item_for(part: Expression) -> Item:
        if isinstance(part, str):
            return named.get(part) or named.setdefault(part, new_rule(definitions[part]))
        if not isinstance(part, Concatenation | Alternation | Repetition):
            return part
        if id(part) not in unnamed:
            unnamed[id(part)] = (
                new_rule(part.body, part.low, part.high)
                if isinstance(part, Repetition)
                else new_rule(part)
            )
        return unnamed[id(part)]

    root = new_rule(start)
    for rule, body in pending:
        checkpoint()
        for option in body.parts if isinstance(body, Alternation) else (body,):
            parts = option.parts if isinstance(option, Concatenation) else (option,)
            checkpoint(len(parts) // 8)
            rule.options.append(tuple(map(item_for, parts)))
    _find_shortest(rules)
    if root.one_round is None:
        raise ConstraintError("No text can satisfy the constraint. Remove what contradicts itself.")
    return root


def _find_shortest(rules: list[Rule]) -> None:
    """Find each rule's shortest text, and drop the options that have none."""
    members = set(rules)
    callers = defaultdict(set)
    for rule in rules:
        for option in rule.options:
            for item in members.intersection(option):
                callers[item].add(rule)

    def spell(item: Item) -> bytes | None:
        if isinstance(item, Term):
            text = search.shortest(item)
            return None if text is None else text.encode()
        if isinstance(item, Rule) and item.low:
            if item.one_round is None:
                return None
            size = len(item.one_round) * item.low
            limits.require(size, "bytes of the shortest output", limits.SHORTEST_OUTPUT_BYTES)
        return item.shortest()

    def spell_all(option: tuple[Item, ...]) -> bytes | None:
        texts = []
        for item in option:
            if (text := spell(item)) is None:
                return None
            checkpoint(len(text) // _BYTES_PER_UNIT)
            texts.append(text)
        checkpoint(1 + len(option) // 8)
        return b"".join(texts)

    pending = dict.fromkeys(rules)
    while pending:
        checkpoint()
        rule = pending.popitem()[0]
        for option in rule.options:
            text = spell_all(option)
            if text is not None and (rule.one_round is None or len(text) < len(rule.one_round)):
                rule.one_round = text
                checkpoint(len(callers[rule]) // 64)
                pending |= dict.fromkeys(callers[rule])
    for rule in rules:
        rule.options = [option for option in rule.options if None not in map(spell, option)]
    for rule in rules:
        if rule.one_round == b"" and rule.high != 1:
            limits.require(rule.high or 0, "repetition of what can be empty", _MOST_EMPTY_ROUNDS)
            rule.low = 0
