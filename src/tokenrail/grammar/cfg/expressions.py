"""The right-hand side of a rule. The constructors fold whatever is regular into one term."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term
from tokenrail.pacing import checkpoint


@dataclass(frozen=True)
class Concatenation:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Alternation:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Repetition:
    body: "Expression"
    low: int
    high: int | None


# A string is the name of a rule.
Expression = Term | Symbol | str | Concatenation | Alternation | Repetition


def sequence(*parts: Expression) -> Expression:
    joined: list[Expression] = []
    for part in parts:
        for item in part.parts if isinstance(part, Concatenation) else (part,):
            if item is NOTHING:
                return NOTHING
            if item is not EMPTY:
                joined.append(item)
    checkpoint(len(joined) // 8)
    merged: list[Expression] = []
    for item in reversed(joined):
        if merged and isinstance(item, Term) and isinstance(merged[-1], Term):
            merged[-1] = terms.pair(item, merged[-1])
        else:
            merged.append(item)
    return Concatenation(tuple(merged[::-1])) if len(merged) > 1 else merged[0] if merged else EMPTY


def options(*parts: Expression) -> Expression:
    flat = [
        item
        for part in parts
        for item in (part.parts if isinstance(part, Alternation) else (part,))
    ]
    checkpoint(len(flat) // 8)
    if len(flat) == 2 and isinstance(flat[0], Term) and flat[1] is EMPTY:
        # As a count it can merge with its neighbours, such as the other `x?` of `x? x?`.
        return terms.optional(flat[0])
    regular = terms.either(*[item for item in flat if isinstance(item, Term)])
    others = [item for item in flat if not isinstance(item, Term)]
    merged = others if others and regular is NOTHING else [*others, regular]
    return Alternation(tuple(merged)) if len(merged) > 1 else merged[0]


def repetition(body: Expression, low: int = 0, high: int | None = None) -> Expression:
    if isinstance(body, Term):
        return terms.repeat(body, low, high)
    if high is not None and high <= 1:
        return options(body if high else NOTHING, NOTHING if low else EMPTY)
    return Repetition(body, low, high)


def substring(chunks: Iterable[str]) -> Term:
    """Any run of the chunks."""
    rests = [EMPTY]
    for chunk in reversed(list(chunks)):
        rests.append(terms.either(terms.pair(terms.literal(chunk), rests[-1]), EMPTY))
    return terms.either(*rests)


def leaves_of(expression: Expression) -> list[Term | Symbol | str]:
    """The terms, symbols and names of rules in `expression`."""
    leaves: list[Term | Symbol | str] = []
    pending, seen = [expression], set()
    for part in pending:
        if not isinstance(part, Concatenation | Alternation | Repetition):
            leaves.append(part)
        elif id(part) not in seen:
            seen.add(id(part))
            pending += [part.body] if isinstance(part, Repetition) else part.parts
    checkpoint(len(pending) // 8)
    return leaves


def _names_in(expression: Expression) -> set[str]:
    return {leaf for leaf in leaves_of(expression) if isinstance(leaf, str)}


def substitute(expression: Expression, known: dict[str, Term]) -> Expression:
    """`expression` with the `known` rules written out. Parts that it shares stay shared."""
    done: dict[int, Expression] = {}

    def rewritten(part: Expression) -> Expression:
        if not isinstance(part, Concatenation | Alternation | Repetition):
            return known.get(part, part) if isinstance(part, str) else part
        if id(part) not in done:
            checkpoint()
            if isinstance(part, Repetition):
                done[id(part)] = repetition(rewritten(part.body), part.low, part.high)
            else:
                combine = sequence if isinstance(part, Concatenation) else options
                done[id(part)] = combine(*map(rewritten, part.parts))
        return done[id(part)]

    return rewritten(expression)


def inline_regular_rules(definitions: dict[str, Expression]) -> dict[str, Term]:
    """Turn the regular rules into terms, and write them out where they are used. Returns them.

    Long lexemes make for cheap masks.
    """
    checkpoint(len(definitions) // 2)
    regular: dict[str, Term] = {}
    waiting = {name: _names_in(body) - {name} for name, body in definitions.items()}
    callers = defaultdict(list)
    for name, called in waiting.items():
        for other in called:
            callers[other].append(name)
    ready = [name for name, called in waiting.items() if not called]
    for name in ready:
        body = _as_loop(name, substitute(definitions[name], regular))
        if isinstance(body, Term):
            regular[name] = body
            for caller in callers[name]:
                waiting[caller].remove(name)
                ready += [] if waiting[caller] else [caller]
    for name, body in definitions.items():
        definitions[name] = substitute(body, regular)
    return regular


def _as_loop(name: str, expression: Expression) -> Expression:
    """A rule that calls itself first or last, as a repetition, which may make it regular."""
    if name in _names_in(expression):
        for is_last in (True, False):
            again, done = _split_at_call(name, expression, is_last)
            if name not in _names_in(again) | _names_in(done):
                loop = repetition(again)
                return sequence(loop, done) if is_last else sequence(done, loop)
    return expression


def _split_at_call(
    name: str, expression: Expression, is_last: bool
) -> tuple[Expression, Expression]:
    """What stands beside the call in the options that have it, and the other options."""
    checkpoint()
    if expression == name:
        return EMPTY, NOTHING
    if isinstance(expression, Alternation):
        again, done = zip(
            *[_split_at_call(name, p, is_last) for p in expression.parts], strict=True
        )
        return options(*again), options(*done)
    if isinstance(expression, Concatenation):
        parts = expression.parts
        with_call, without = _split_at_call(name, parts[-1 if is_last else 0], is_last)
        if is_last:
            return sequence(*parts[:-1], with_call), sequence(*parts[:-1], without)
        return sequence(with_call, *parts[1:]), sequence(without, *parts[1:])
    return NOTHING, expression
