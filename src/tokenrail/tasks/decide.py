"""Put questions with a few possible answers to a text, and find how likely each answer is."""

import heapq
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenrail.errors import MustReason, RequestError
from tokenrail.models.base import Abilities
from tokenrail.tasks.classify import shares_in
from tokenrail.tasks.driver import Task
from tokenrail.tasks.inputs import without_thinking
from tokenrail.types.constraints import Choice
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Output
from tokenrail.types.sampling import SamplingParams

_NO_CONTENT = "N/A"
# Of many options, one that cannot have this fraction of the best one's probability is estimated.
_TOLERANCE = 0.25
# So many of the labels that have stems are read whole.
_SHORTLIST = 5
# The prior of a label that is not in the prompt may truly be this small.
_LEAST_PRIOR = 1e-9
_GREEDY = SamplingParams(temperature=0)


class Question(NamedTuple):
    """What to ask of any text. The model answers with `beginning` and one of `spellings`."""

    values: Sequence[Any]
    spellings: tuple[str, ...]
    prompt_about: Callable[[str], str]
    beginning: str = ""
    # For labels that the prompt does not list: each one's first words, which no other has. They
    # are scored first, and only the likeliest few labels are then read whole.
    stems: tuple[str, ...] = ()
    # A second prompt, which does not list the labels. Both are scored, and count alike.
    unlisted: Callable[[str], str] | None = None
    # The power to which the prior is divided out.
    correction: float = 1.0


class Decision(NamedTuple):
    """The answer to a question. A model that wrote it gives no `probabilities`."""

    value: Any
    confidence: float | None
    probabilities: dict[Any, float] | None = None


class _Weights(NamedTuple):
    """The logs of what takes out the prior: in a question's first round, and of whole labels."""

    first: tuple[float, ...]
    whole: tuple[float, ...]


class Decider:
    """Asks the same questions of each text of a call."""

    def __init__(
        self,
        questions: Sequence[Question],
        template_options: Mapping[str, Any] | None = None,
        is_corrected: bool = True,
    ) -> None:
        self._questions, self._template_options = questions, without_thinking(template_options)
        # One with a single option needs no model.
        self._asked = [question for question in questions if len(question.values) > 1]
        self._scored = [each for question in self._asked for each in _wordings(question)]
        # One for each of those. None until the priors are measured.
        self._weights: list[_Weights] | None = None
        if not (is_corrected and self._asked):
            self._weights = [_Weights((), ())] * len(self._scored)

    def measure_priors(self, abilities: Abilities) -> Task[None]:
        """Find the model's liking of each option, from a text with no content.

        Run it before the texts. If it fails, each of them tries again, and fails or not alone.
        """
        if self._weights is not None or not abilities.can_score:
            return
        priors = yield from self._shares(_NO_CONTENT, [(q, _first_goal(q)) for q in self._scored])
        weights = []
        for question, prior in zip(self._scored, priors, strict=True):
            is_unlisted = question.prompt_about is question.unlisted
            # "No" or "other" may be right for an empty text too, so no option gains without bound.
            floor = _LEAST_PRIOR if is_unlisted else 0.25 / len(prior) ** 2
            first = whole = _log_weights(question, prior, floor)
            if question.stems:
                asked = [(question, Scoring(question.spellings))]
                (of_whole,) = yield from self._shares(_NO_CONTENT, asked)
                whole = _log_weights(question, of_whole, _LEAST_PRIOR)
            weights.append(_Weights(first, whole))
        self._weights = weights

    def decide(
        self, abilities: Abilities, text: str, sampling: SamplingParams = _GREEDY
    ) -> Task[list[Decision]]:
        """Answer each question: by scoring its options, or else by having the model write one."""
        if (decisions := (yield from self.score(abilities, text))) is not None:
            return decisions
        outputs = yield from self._write(text, sampling)
        return self._with_unasked(list(map(_written, self._asked, outputs)))

    def score(self, abilities: Abilities, text: str) -> Task[list[Decision] | None]:
        """Answer each question by scoring its options. None if the model cannot do that."""
        if not abilities.can_score:
            return None
        try:
            yield from self.measure_priors(abilities)
            pairs = list(zip(self._scored, self._weights or (), strict=True))
            goals = [(q, _first_goal(q, _TOLERANCE, weights.first)) for q, weights in pairs]
            every = yield from self._shares(text, goals)
        except MustReason:
            return None
        for at, (question, weights) in enumerate(pairs):
            if question.stems:
                every[at] = yield from self._with_shortlist(
                    text, question, weights.whole, every[at]
                )
        found = iter(every)
        means = [_geometric_mean([next(found) for _ in _wordings(each)]) for each in self._asked]
        return self._with_unasked(list(map(_likeliest, self._asked, means)))

    def _with_shortlist(
        self, text: str, question: Question, weights: tuple[float, ...], shares: list[float]
    ) -> Task[list[float]]:
        """Read the labels with the likeliest stems whole, and divide their shares anew."""
        best = heapq.nlargest(_SHORTLIST, range(len(shares)), key=shares.__getitem__)
        goal = Scoring(
            tuple(question.spellings[index] for index in best),
            log_weights=tuple(weights[index] for index in best) if weights else (),
        )
        (parts,) = yield from self._shares(text, [(question, goal)])
        total = sum(shares[index] for index in best)
        new = {index: total * part for index, part in zip(best, parts, strict=True)}
        return [new.get(index, share) for index, share in enumerate(shares)]

    def _shares(self, text: str, asked: list[tuple[Question, Scoring]]) -> Task[list[list[float]]]:
        results = yield [
            self._query(question.prompt_about(text), goal=goal, beginning=question.beginning)
            for question, goal in asked
        ]
        return [shares_in(result, goal) for result, (_, goal) in zip(results, asked, strict=True)]

    def _write(self, text: str, sampling: SamplingParams) -> Task[list[Output[Any]]]:
        results = yield [
            self._query(
                f"{question.prompt_about(text)}\n{_how_to_answer(question)}",
                constraint=Choice(question.spellings),
                sampling=sampling.model_copy(update={"logprobs": 0}),
            )
            for question in self._asked
        ]
        return [result.outputs[0] for result in results]

    def _query(self, prompt: str, **fields: Any) -> Query:
        return Query(
            [{"role": "user", "content": prompt}],
            is_chat=True,
            chat_template_kwargs=self._template_options,
            is_from_task=True,
            **fields,
        )

    def _with_unasked(self, decisions: list[Decision]) -> list[Decision]:
        made = iter(decisions)
        return [
            next(made) if len(question.values) > 1 else _likeliest(question, [1.0])
            for question in self._questions
        ]


def _wordings(question: Question) -> list[Question]:
    other = question.unlisted
    return [question, question._replace(prompt_about=other)] if other else [question]


def _geometric_mean(every: list[list[float]]) -> list[float]:
    """Of several lists of shares, as shares again."""
    means = [
        math.prod(max(share, sys.float_info.min) ** (1 / len(every)) for share in shares)
        for shares in zip(*every, strict=True)
    ]
    total = sum(means)
    return [mean / total for mean in means]


def _first_goal(
    question: Question, tolerance: float = 0.0, log_weights: tuple[float, ...] = ()
) -> Scoring:
    return Scoring(question.stems or question.spellings, not question.stems, tolerance, log_weights)


def _how_to_answer(question: Question) -> str:
    if question.stems:
        return f"Answer with one of these alone: {', '.join(question.spellings)}."
    return "Give the answer alone."


def _log_weights(question: Question, prior: list[float], floor: float) -> tuple[float, ...]:
    """What divides out the prior. None is left as it is, as it is right for an empty text."""
    values, power = question.values, question.correction
    shares = [share for value, share in zip(values, prior, strict=True) if value is not None]
    count, total = len(shares), sum(shares) or 1.0
    return tuple(
        0.0 if value is None else -power * math.log(count * max(share / total, floor))
        for value, share in zip(values, prior, strict=True)
    )


def _likeliest(question: Question, shares: list[float]) -> Decision:
    best = max(range(len(shares)), key=shares.__getitem__)
    probabilities = dict(zip(question.values, shares, strict=True))
    return Decision(question.values[best], shares[best], probabilities)


def _written(question: Question, output: Output[Any]) -> Decision:
    if not output.valid:
        raise RequestError(f"The model gave none of the labels: {output.error}.")
    total = sum(entry.constrained_logprob for entry in output.logprobs or ())
    confidence = math.exp(total) if output.logprobs and total <= 0 else None
    return Decision(question.values[question.spellings.index(output.value)], confidence)
