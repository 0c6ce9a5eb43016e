"""Find the mentions of some types: the model marks them in the text, and then names their kinds."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

from tokenrail.errors import RequestError
from tokenrail.grammar.quotes import Source
from tokenrail.tasks import mention_kinds
from tokenrail.tasks.classify import scores_in
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.findings import Place
from tokenrail.tasks.marking_prompt import Example, MarkingPrompt
from tokenrail.tasks.mention_kinds import NO_CONTEXT, NOTHING
from tokenrail.tasks.parts import part_size
from tokenrail.tasks.splitting import split
from tokenrail.types.query import Mark, Marking, Query, Scoring
from tokenrail.types.results import Result, Span

# A passage has this share of a part's bytes, within a limit.
_PASSAGE, _LONGEST_PASSAGE = 0.1, 1600
# What a model takes into a mark after its words.
_STRAY = re.compile(r"""(?<=\w)[\s,;:"”]+\Z""")


class Mention(NamedTuple):
    span: Span
    # The chance that the words are a mention of each type. Without logprobs, it is 1 or 0.
    chances: dict[str, float]
    is_measured: bool


class Unfinished(RequestError):
    """The model could not copy a passage to its end."""


def passages_of(place: Place) -> list[tuple[int, str]]:
    """The pieces of the place's window that are marked one by one, each with its start."""
    start, end = place.bounds
    text = place.source[start:end]
    size = min(int(part_size(place.abilities) * _PASSAGE), _LONGEST_PASSAGE)
    pieces = ((start + a, text[a:b]) for a, b in split(text, size, 0))
    return [(at, passage) for at, passage in pieces if Source.of(passage).units()]


def marks_in(result: Result[Any]) -> list[Mark]:
    """The marks from the result of a `Marking`."""
    (output,) = result.outputs
    if output.value is None:
        raise RequestError(output.error) if output.error else Unfinished()
    return output.value


class MentionReader:
    """`types` has each label's description. With `is_named`, the labels say what the types are."""

    def __init__(
        self, types: dict[str, str], examples: list[Example], instructions: str, is_named: bool
    ) -> None:
        self._labels, self._is_named = list(types), is_named
        self._prompt = MarkingPrompt(types, examples, instructions)
        self._marking = Marking(self._prompt.labels, is_named and self._prompt.marks_names)
        self._kinds = Scoring(tuple(map(mention_kinds.kind_of, types)), is_whole_answer=False)
        self._prior: list[float] | None = None

    def read(self, place: Place) -> Task[list[Mention]]:
        """The mentions in the place's window, in order."""
        found = yield from together([self._of_passage(place, *each) for each in passages_of(place)])
        return [mention for mentions in found for mention in mentions]

    def _of_passage(self, place: Place, start: int, passage: str) -> Task[list[Mention]]:
        prompt, source = self._prompt, Source.of(passage)
        (result,) = yield [
            _query(place, prompt.message, self._marking, prompt.beginning(passage), passage)
        ]
        marks = [_trimmed(mark, passage) for mark in marks_in(result)]
        spellings = [source.spelling((mark.start, mark.end)) for mark in marks]
        fits = yield from self._fits(place, passage, list(dict.fromkeys(spellings)))
        mentions = []
        for mark, words in zip(marks, spellings, strict=True):
            chances = mention_kinds.chances_of(mark, passage, self._labels, fits.get(words))
            by_label = dict(zip(self._labels, chances, strict=True))
            mentions.append(
                Mention((start + mark.start, start + mark.end), by_label, mark.share is not None)
            )
        return mentions

    def _fits(
        self, place: Place, passage: str, spellings: list[str]
    ) -> Task[dict[str, list[float]]]:
        """How well each type fits each mention's words, if the model can score."""
        if not (spellings and self._is_named and place.abilities.can_score):
            return {}
        # A passage's topic makes its types likelier for any words at all.
        asked = [(passage, words) for words in [*spellings, NOTHING]]
        results = yield [
            _query(
                place,
                mention_kinds.question_about(text),
                self._kinds,
                mention_kinds.answer_about(words),
            )
            for text, words in asked + ([] if self._prior else [(NO_CONTEXT, NOTHING)])
        ]
        scores = list(map(scores_in, results))
        if not all(math.isfinite(score) for own in scores for score in own):
            raise RequestError("A mention's kind could not be scored: NaN.")
        self._prior = self._prior or scores[-1]
        return {
            words: mention_kinds.fits_of(own, self._prior, scores[len(spellings)])
            for words, own in zip(spellings, scores, strict=False)
        }


def _trimmed(mark: Mark, passage: str) -> Mark:
    """The mark without a comma, a colon or a closing quote at its end."""
    words = passage[mark.start : mark.end]
    stray = None if re.search('["“]\\w', words) else _STRAY.search(words)
    return dataclasses.replace(mark, end=mark.start + stray.start()) if stray else mark


def _query(
    place: Place, message: str, goal: Any, beginning: str, source: str | None = None
) -> Query:
    return Query(
        [{"role": "user", "content": message}],
        is_chat=True,
        sampling=place.query.sampling,
        chat_template_kwargs=place.query.chat_template_kwargs,
        source=source,
        is_from_task=True,
        goal=goal,
        beginning=beginning,
    )
