"""What a model may write for a `Marking` and how to read it, for the models and the tasks.

The model copies the text, and writes each mention as `[words](label)`. So it decides at each word
whether a mention starts there, and cannot pass over one or write one twice.
"""

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Iterable, Sequence

from tokenrail.errors import RequestError
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression, options, sequence
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.core.scope import Scope
from tokenrail.grammar.quotes.units import units
from tokenrail.grammar.regex import terms
from tokenrail.pacing import cached_property
from tokenrail.types.query import Mark, Marking, Query
from tokenrail.types.results import Logprob, Output, Span
from tokenrail.types.sampling import SamplingParams

# Left to itself, a small model copies on: it opens too few marks, and closes them too late. A name
# that it must mark shows it the way. Where there is none, these are added to its logits.
_OPENING_BIAS, _UNSPACED_OPENING_BIAS, _CLOSING_BIAS = 1.0, 3.5, 0.5
_CLOSING = "]("
MOST_WORDS = 2000
_NO_BRACKETS = str.maketrans("[]", "()")
# A tokenizer joins the space before a mark to it.
_MARK = re.compile(r"( ?)\[([^\]]*)\]\(([^)]*)\)")
_ENDS_A_SENTENCE = frozenset(".!?…")
# Capitals say nothing in a text that has fewer words in lower case than this for each.
_LEAST_LOWER_CASE = 0.1
# Words that often open a sentence, and name nothing. Any other there may be a name.
_OPENING_WORDS = """
    the an this that these those some any each every all both many most other another such no not
    he she it we you they his her its our your their my there here who what which when where why how
    in on at to by for of from with without as about after before during since until under over
    between among into through within despite like unlike and but or so if because although while
    however also then now today yesterday tomorrow later last next first finally meanwhile thus
    is are was were do does did has have had can could will would should please dear hi hello thanks
    one two three following according der die das ein eine im am le la les un une el los las en il
"""
_OPENERS = frozenset(_OPENING_WORDS.split())


class Copy:
    """A text as the model copies it: with one space or line break for each gap, and no brackets."""

    def __init__(self, text: str) -> None:
        self.units = list(units(text))
        self.words = [text[start:end].translate(_NO_BRACKETS) for start, end in self.units]
        gaps = [text[end:start] for (_, end), (start, _) in itertools.pairwise(self.units)]
        self.gaps = ["\n" if "\n" in gap else gap and " " for gap in gaps] + [""]

    def marked(self, mentions: Iterable[tuple[Span, str]] = ()) -> str:
        """The copy, with a label on each of some spans of the text that do not overlap."""
        mentions = list(mentions)
        starts = {start for (start, _), _ in mentions}
        closings = {end: f"{_CLOSING}{label})" for (_, end), label in mentions}
        return "".join(
            f"{'[' if start in starts else ''}{word}{closings.get(end, '')}{gap}"
            for (start, end), word, gap in zip(self.units, self.words, self.gaps, strict=False)
        )

    @staticmethod
    def unmarked(marked: str) -> str:
        return _MARK.sub(r"\1\2", marked)

    @cached_property
    def names(self) -> set[int]:
        """The indices of the words whose capitals show that they may be in names."""
        words, gaps = self.words, self.gaps
        capitals = {at for at, word in enumerate(words) if word[0].isupper() and len(word) > 1}
        if sum(word[0].islower() for word in words) < _LEAST_LOWER_CASE * len(capitals):
            return set()
        firsts = {at for at in capitals if not at or _ends_a_sentence(words[at - 1], gaps[at - 1])}
        return capitals - {at for at in firsts if words[at].lower() in _OPENERS}


class MarkedCopy:
    """The one answer to a `Marking`."""

    def __init__(self, query: Query, goal: Marking) -> None:
        self._goal, self._copy = goal, Copy(query.source or "")
        if not 0 < len(self._copy.words) <= MOST_WORDS:
            raise RequestError(f"A marking needs a source of 1 to {MOST_WORDS:,} words. Split it.")
        self._names = self._copy.names if goal.marks_names else set()
        self.recognizer = Recognizer(self._symbol(), lambda _: None, scope=Scope())
        # What to add to the logits of the tokens that begin these texts, where that can be done.
        self.biases = {} if query.is_trained else self._biases()
        self._logprob = operator.attrgetter(
            "constrained_logprob" if query.is_trained else "logprob"
        )
        longest = max(len(label.encode()) for label in goal.labels)
        # No token is smaller than a byte.
        most = len(self._copy.marked().encode()) + len(self._copy.words) * (longest + 4) + 1
        changes = {"max_tokens": most, "logprobs": 0, "stop": (), "min_tokens": 0}
        self.sampling: SamplingParams = query.sampling.model_copy(update=changes)

    def _biases(self) -> dict[str, float]:
        if _is_unspaced(self._copy):
            return {_CLOSING: _CLOSING_BIAS, "[": _UNSPACED_OPENING_BIAS}
        return {_CLOSING: _CLOSING_BIAS} | ({} if self._names else {" [": _OPENING_BIAS})

    def _symbol(self) -> Symbol:
        """A grammar with two rules for each word: one outside a mark, and one inside."""
        copy, literal = self._copy, terms.literal
        # As a symbol of its own, it keeps the rules from being folded into one deep term.
        label = rules.build(options(*(literal(f"{_CLOSING}{each})") for each in self._goal.labels)))
        given: dict[str, Expression] = {f"out{len(copy.words)}": terms.EMPTY}
        for index, (word, gap) in enumerate(zip(copy.words, copy.gaps, strict=True)):
            outside, inside = f"out{index + 1}", f"in{index + 1}"
            is_name, is_before_name = index in self._names, index + 1 in self._names and gap == " "
            ways = [] if is_name else [sequence(literal(word + gap), outside)]
            # A name's mark takes in no article before it, and does not end between its words.
            if is_name or (word[0].isalnum() and not (is_before_name and word[0].islower())):
                ways.append(sequence(literal("["), f"in{index}"))
            ends = [] if is_name and is_before_name else [sequence(label, literal(gap), outside)]
            ends += [sequence(literal(gap), inside)] if index + 1 < len(copy.words) else []
            given[f"out{index}"] = options(*ways)
            given[f"in{index}"] = sequence(literal(word), options(*ends))
        return rules.build("out0", given)

    def output(self, text: str, tokens: Sequence[tuple[bytes, Logprob]]) -> Output[list[Mark]]:
        """The goal's output, from what the model wrote. Without `tokens`, it has no chances."""
        end = self.recognizer.start.after(text.encode(errors="replace"), bytearray())
        if end is None or not end.is_final:
            return Output(text, [], "length")
        copy, offsets = self._copy, itertools.accumulate(len(data) for data, _ in tokens)
        entries = list(zip([0, *offsets], (entry for _, entry in tokens), strict=False))

        def between(start: int, end: int) -> list[Logprob]:
            first, last = len(text[:start].encode()), len(text[:end].encode())
            return [entry for offset, entry in entries if first <= offset < last]

        # The index of the word that starts at each place of the copy, and of the one that ends.
        lengths = [len(word + gap) for word, gap in zip(copy.words, copy.gaps, strict=True)]
        starts = {at: index for index, at in enumerate(itertools.accumulate(lengths, initial=0))}
        ends = {at + len(copy.words[index]): index for at, index in list(starts.items())[:-1]}
        marks, markup = [], 0
        for found in _MARK.finditer(text):
            first, last = starts[found.start(2) - 1 - markup], ends[found.end(2) - 1 - markup]
            markup += len(found[3]) + 4
            mark = Mark(copy.units[first][0], copy.units[last][1], found[3])
            if written := between(found.start(), found.start(3)):
                label = between(found.start(3), found.end(3))
                mark = dataclasses.replace(
                    mark,
                    opening=math.exp(self._logprob(written[0])),
                    extent=math.exp(sum(map(self._logprob, written[1:]))),
                    share=math.exp(sum(entry.constrained_logprob for entry in label)),
                )
            marks.append(mark)
        return Output(text, [], "stop", value=marks)


def _ends_a_sentence(word: str, gap: str) -> bool:
    """A line that ends with a word in lower case is taken to be wrapped."""
    return word in _ENDS_A_SENTENCE or (gap == "\n" and not word.islower())


def _is_unspaced(copy: Copy) -> bool:
    """Whether most words follow one another with nothing between, as in Chinese."""
    joined = sum(
        not gap and word.isalpha() and following.isalpha()
        for word, gap, following in zip(copy.words, copy.gaps, copy.words[1:], strict=False)
    )
    return 2 * joined > len(copy.words)
