"""A constraint as GBNF in which a quote can only be a span of its source, for another server."""

import collections
import itertools
import json

from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.grammar.backends.lowering import Lowering
from tokenrail.grammar.cfg.expressions import (
    Alternation,
    Concatenation,
    Expression,
    Repetition,
    options,
    sequence,
)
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
# It has room for two spellings of every span. Those that mix the two are exponentially many.
_MOST_SPELLINGS_TO_LIST = MOST_WORDS_TO_LIST * (MOST_WORDS_TO_LIST + 1)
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
        words = len(source.units())
        if not isinstance(shape, String) or not 0 < words <= MOST_WORDS:
            return None
        if shape.is_plain:
            if source not in self._any_span:
                self._any_span[source] = self._chain(source)
            return self._any_span[source]
        if words > MOST_WORDS_TO_LIST:
            return None
        quotes = dict.fromkeys(itertools.islice(source.quotes(), _MOST_SPELLINGS_TO_LIST))
        fitting = [_as_json(quote) for quote in quotes if shape.admits(quote)]
        return terms.either(*fitting) if fitting else None

    def _chain(self, source: Source) -> str:
        """A rule for each word, which may go on to the next word's, and one that starts at any."""
        starts, ends = map(set, zip(*source.units(), strict=True))
        forks = collections.defaultdict(list)
        for shortcut in source.shortcuts:
            forks[shortcut.start].append(shortcut)
        entered = starts | {shortcut.end for shortcut in source.shortcuts}
        # What reads on from each place at which something starts or ends.
        onward: dict[int, Expression] = {}
        for stop, start in itertools.pairwise(sorted({*entered, *ends, *forks}, reverse=True)):
            ways = [onward[stop]] if stop in onward else []
            ways += [sequence(literal(each.written), onward[each.end]) for each in forks[stop]]
            rest = options(*ways) if ways else terms.EMPTY
            if ways and stop in ends:
                rest = Repetition(rest, 0, 1)
            rule = sequence(_as_json(source.text[start:stop]), rest)
            onward[start] = self._define(rule) if start in entered else rule
        return self._define(Alternation(tuple(onward[start] for start in sorted(starts))))


def _as_json(text: str) -> Term:
    return literal(json.dumps(text, ensure_ascii=False)[1:-1])
