"""A constraint as GBNF in which a quote can only be a span of its source, for another server."""

import itertools
import json

from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.grammar.backends.lowering import Lowering
from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import Term, literal
from tokenrail.grammar.schema.layout import Layout
from tokenrail.grammar.schema.scalars import Shape, String

# A server's parser follows each word as a possible start, at every quote. Past this many words and
# marks, a quote is any string.
MOST_WORDS = 512
# A quote with a pattern or a length is a list of the spans that fit, which grows with the square.
MOST_WORDS_TO_LIST = 48
_QUOTE = literal('"')


def gbnf_with_quotes(symbol: Symbol) -> str:
    """Write `symbol` as GBNF in which each quote is a span of its source.

    It may allow more than the constraint does. Raises ConstraintError if it is too large.
    """
    return _QuotingGrammar(symbol).gbnf()


class _QuotingGrammar(ExportedGrammar):
    def _lower(self, is_flat: bool = False) -> Lowering:
        return _QuotingLowering(self._symbol, is_flat)


class _QuotingLowering(Lowering):
    def __init__(self, start: Symbol, is_flat: bool) -> None:
        self._any_span: dict[Source, str] = {}
        super().__init__(start, is_flat)

    def _shape(self, shape: Shape, gap: Term, layout: Layout) -> Expression:
        spans = self._spans(shape, shape.source) if shape.source else None
        if spans is None:
            return super()._shape(shape, gap, layout)
        return Concatenation((terms.cat(gap, _QUOTE), spans, _QUOTE))

    def _spans(self, shape: Shape, source: Source) -> Expression | None:
        """What stands between a quote's quotation marks, or None if that is not spelt out."""
        if not isinstance(shape, String) or not 0 < len(source.starts) <= MOST_WORDS:
            return None
        if shape.is_plain:
            if source not in self._any_span:
                self._any_span[source] = self._chain(source)
            return self._any_span[source]
        if len(source.starts) > MOST_WORDS_TO_LIST:
            return None
        fitting = filter(shape.admits, dict.fromkeys(source.quotes()))
        written = (json.dumps(quote, ensure_ascii=False)[1:-1] for quote in fitting)
        return terms.either(*map(literal, written))

    def _chain(self, source: Source) -> str:
        """A rule for each word, which may go on to the next word's, and one that starts at any."""
        names: list[str] = []
        bounds = list(itertools.pairwise([*source.starts, len(source.data)]))
        for start, following in reversed(bounds):
            end = source.is_end.find(True, start + 1)
            word: Expression = literal(source.data[start:end].decode())
            if names:
                onward = Concatenation((literal(source.data[end:following].decode()), names[-1]))
                word = Concatenation((word, Repetition(onward, 0, 1)))
            names.append(self._define(word))
        return self._define(Alternation(tuple(names)))
