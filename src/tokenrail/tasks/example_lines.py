"""Learn from the examples what the lines of a field look like, where it has lines to itself.

On a receipt or a form, a small model copies the first line or a heading. But the lines of one field
have letters in common from one document to the next, such as "Ltd", "Street" or a postcode's form.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import regex

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.source import MOST_MENTIONS
from tokenrail.tasks.excerpts import leaves_of
from tokenrail.tasks.findings import Field, overlaps, value_in
from tokenrail.types.results import Span

# In characters. A longer line is running text.
LONGEST_LINE = 72
_MOST_LINES, _MOST_EXAMPLES = 150, 32
# A text with fewer other lines than this does not show what a field's lines are not like.
_FEWEST_OTHERS = 2
_LINE = regex.compile(r"\S(?:[^\n]*\S)?")
_LETTER, _DIGIT = regex.compile(r"\p{L}"), regex.compile(r"\d")


def lines_of(text: str, bounds: Span) -> list[Span]:
    """The first lines of a range that are not blank, without the white space around them."""
    return [each.span() for each in itertools.islice(_LINE.finditer(text, *bounds), _MOST_LINES)]


class ExampleLines:
    """The lines of the examples, and which of them hold one field's value."""

    def __init__(self, field: Field, examples: list[tuple[str, Any]]) -> None:
        self.values: list[str] = []
        self._lines: list[str] = []
        self._are_own: list[bool] = []
        # For each value that stands in its text: how many lines it has to itself.
        self._counts: list[int] = []
        # In how many texts each form of a line stands with no field's value in it.
        self._uses: collections.Counter[str] = collections.Counter()
        # The items of a list are examples with the same text.
        records = collections.defaultdict(list)
        for text, record in examples:
            records[text].append(record)
        for text in itertools.islice(records, _MOST_EXAMPLES):
            self._add(text, records[text], field.name)
        for line in itertools.compress(self._lines, self._are_own):
            del self._uses[_form_of(line)]
        counts, others = self._counts, self._are_own.count(False)
        # Whether most values fill several lines.
        self.is_block = 2 * sum(count > 1 for count in counts) > len(counts)
        # Whether most values, and several, have lines of their own among others.
        filling = sum(map(bool, counts))
        self.can_teach = 2 * filling > max(len(counts), 2) and others >= _FEWEST_OTHERS * filling

    def _add(self, text: str, records: list[Any], name: str) -> None:
        lines, source = lines_of(text, (0, len(text))), Source.of(text)
        words = [text[slice(*line)] for line in lines]
        given = [str(each) for _, each in leaves_of(records) if each]
        unused = (line for line in words if not any(line in each or each in line for each in given))
        self._uses.update(set(map(_form_of, unused)))
        own: list[Span] = []
        for value in filter(None, (value_in(record, name) for record in records)):
            if spans := list(itertools.islice(source.spans(value), MOST_MENTIONS)):
                self.values.append(value)
                self._counts.append(max(_count_filled(text, lines, span) for span in spans))
                own += spans
        if own:
            self._lines += words
            self._are_own += [any(overlaps(line, span) for span in own) for line in lines]

    @property
    def share(self) -> float:
        """The field's share of the examples' lines. A line that is like none has this likeness."""
        return sum(self._are_own) / len(self._are_own)

    def is_fixed(self, line: str) -> bool:
        """Whether the line belongs to the layout: several examples have it, with no value in it."""
        return self.can_teach and self._uses[_form_of(line)] > 1

    def likeness_of(self, lines: Sequence[str]) -> list[float]:
        """For each line: near 1 if it is like the field's own, and near 0 if like the others."""
        return self._regression.predict(lines).tolist()

    @functools.cached_property
    def _regression(self) -> Any:
        # It takes a second to import.
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import Ridge
        from sklearn.pipeline import make_pipeline

        # Runs of letters serve any language.
        vectorizer = TfidfVectorizer(
            preprocessor=_form_of,
            analyzer="char_wb",
            ngram_range=(2, 4),
            sublinear_tf=True,
        )
        return make_pipeline(vectorizer, Ridge()).fit(self._lines, self._are_own)


def _form_of(line: str) -> str:
    """The line in lower case, with a 0 for each digit."""
    return _DIGIT.sub("0", line.casefold())


def _count_filled(text: str, lines: list[Span], span: Span) -> int:
    """How many lines the span is, or 0 unless they are whole and short, and have a letter."""
    own = [line for line in lines if overlaps(line, span)]
    is_whole = own and (own[0][0], own[-1][1]) == span and _LETTER.search(text, *span)
    return len(own) if is_whole and all(end - start <= LONGEST_LINE for start, end in own) else 0
