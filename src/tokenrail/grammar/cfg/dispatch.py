"""Free text or tokens, in which a trigger must be followed by what its rule says."""

from collections.abc import Sequence

from tokenrail.grammar.cfg.context import Context, Reference
from tokenrail.grammar.cfg.expressions import Expression, options, repetition, sequence
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import ANY, EMPTY, EVERYTHING, NOTHING, Term, literal


def on_text(
    rules: Sequence[tuple[str, Expression]], excludes: Sequence[str], loops: bool, context: Context
) -> Expression:
    triggers = [trigger for trigger, _ in rules]
    free = terms.without(*triggers, *excludes)
    past_a_trigger = terms.cat(EVERYTHING, terms.either(*map(literal, triggers)), ANY, EVERYTHING)
    calls = []
    for trigger, body in rules:
        head: Expression = terms.both(
            terms.pair(free, literal(trigger)), terms.negate(past_a_trigger)
        )
        # Free text has no control token, so a trigger with one cannot begin any earlier.
        if not isinstance(written := context.text(trigger), Term):
            head = sequence(free, written)
        calls.append(sequence(head, body))
    return _around(options(NOTHING, *calls), free, loops)


def on_tokens(
    rules: Sequence[tuple[Reference, Expression]],
    excludes: Sequence[Reference],
    loops: bool,
    context: Context,
) -> Expression:
    free = repetition(context.other_than([*(trigger for trigger, _ in rules), *excludes]))
    calls = options(NOTHING, *[sequence(context.one_of([token]), body) for token, body in rules])
    if loops:
        return sequence(free, repetition(sequence(calls, free)))
    return sequence(free, options(calls, EMPTY))


def _around(call: Expression, free: Term, loops: bool) -> Expression:
    """Free text with one call in it, or any number if `loops`. `call` has its own leading text."""
    if call is NOTHING:
        return free
    return sequence(repetition(call), free) if loops else options(call, free)
