"""A grammar's texts as they stand inside a JSON string."""

from tokenrail.grammar.backends import basic_terms
from tokenrail.grammar.backends.lowering import Lowering
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex.terms import Term


def escaped(symbol: Symbol) -> Symbol:
    """The symbol for the texts of `symbol`, escaped for a JSON string.

    A lookahead may be lost on the way, so the result needs a judge.
    """
    definitions = Lowering(symbol, is_flat=False).definitions
    return rules.build("r0", {name: _escaped(body) for name, body in definitions.items()})


def _escaped(expression: Expression) -> Expression:
    if isinstance(expression, Alternation | Concatenation):
        return type(expression)(tuple(map(_escaped, expression.parts)))
    if isinstance(expression, Repetition):
        return Repetition(_escaped(expression.body), expression.low, expression.high)
    return basic_terms.escaped(expression) if isinstance(expression, Term) else expression
