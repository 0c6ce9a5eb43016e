"""`classify` and `score`: how likely each label is as the answer to the caller's own prompt."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from tokenrail.chat.messages import is_chat
from tokenrail.errors import RequestError, reason_of
from tokenrail.tasks.driver import Call, Task
from tokenrail.tasks.inputs import listed, without_thinking
from tokenrail.types.constraints import Choice
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Result, Shares

logger = logging.getLogger("tokenrail")

_LEAST_SHARE = 1e-30
# A label that cannot have more than this fraction of the best one's share is not read to its end.
_TOLERANCE = 1e-5


def scores_in(result: Result[Any]) -> list[float]:
    """The log of each label's likelihood, from the result of a `Scoring`."""
    (output,) = result.outputs
    if output.error:
        raise RequestError(f"A label could not be scored: {output.error}.")
    return output.value


def shares_in(result: Result[Any], goal: Scoring) -> list[float]:
    """Each label's share of the labels' likelihood, with the goal's weights."""
    scores = scores_in(result)
    if goal.log_weights:
        scores = [score + weight for score, weight in zip(scores, goal.log_weights, strict=True)]
    best = max(scores)
    if not math.isfinite(best) or any(map(math.isnan, scores)):
        raise RequestError(
            "The labels' scores are NaN, or all are 0. Check the model's weights and its dtype."
        )
    return _normalised([math.exp(score - best) for score in scores])


def _normalised(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _shares(prompt: Any, goal: Scoring, template_options: Any) -> Task[list[float]]:
    query = Query(prompt, is_chat(prompt), chat_template_kwargs=template_options, goal=goal)
    (result,) = yield [query]
    return shares_in(result, goal)


def _choice(labels: Any) -> Choice:
    choice = Choice(labels)
    if "" in choice.values:
        raise RequestError("labels has an empty string, which has no tokens to score. Remove it.")
    return choice


def _by_label(choice: Choice, shares: Sequence[float]) -> Shares:
    return Shares(zip(map(choice.value_of, choice.values), shares, strict=True))


def score(prompt: Any, labels: Any, template_options: Any) -> Task[dict[Any, float]]:
    """Score each label's own tokens, whatever may follow them."""
    choice = _choice(labels)
    goal = Scoring(choice.values, is_whole_answer=False, tolerance=_TOLERANCE)
    return _by_label(choice, (yield from _shares(prompt, goal, template_options)))


def classify(given: Any, labels: Any, calibrate: Any, template_options: Any) -> Call[list[Shares]]:
    """Score each label as the whole answer to each prompt.

    A prompt that cannot be scored fails alone, and raises only if no result would be lost.
    """
    choice, prompts = _choice(labels), listed(given, "prompts")
    if is_chat(prompts) or (prompts and type(prompts[0]) is int):
        prompts = [prompts]
    if calibrate is True and len(prompts) == 1:
        raise RequestError(
            "calibrate=True takes the prior from the mean of many prompts, and there is one. Give "
            "calibrate the same prompt with no content, such as 'N/A' in place of the text."
        )
    options, weights = without_thinking(template_options), []
    if prompts and not isinstance(calibrate, bool | None):
        (neutral,) = yield [_shares(calibrate, Scoring(choice.values), options)]
        if isinstance(neutral.error, RequestError):
            raise RequestError(f"The prompt of calibrate cannot be used. {neutral.error}")
        weights = [-math.log(max(share, _LEAST_SHARE)) for share in neutral.unwrap()]
    # Under a prior that is not yet known, any label may matter.
    goal = Scoring(choice.values, True, 0.0 if calibrate is True else _TOLERANCE, tuple(weights))
    outcomes = yield [_shares(prompt, goal, options) for prompt in prompts]
    scored = {index: each.unwrap() for index, each in enumerate(outcomes) if not each.error}
    # The mean of one prompt would make all its labels equal.
    if len(scored) < min(2 if calibrate is True else 1, len(prompts)):
        raise next(each.error for each in outcomes if each.error)
    if calibrate is True:
        scored = _without_mean(scored)
    return [
        _failed(index, each.error) if each.error else _by_label(choice, scored[index])
        for index, each in enumerate(outcomes)
    ]


def _without_mean(scored: dict[int, list[float]]) -> dict[int, list[float]]:
    """Divide each label's shares by their mean. A prior needs no scale, so the sum serves."""
    prior = [max(sum(each), _LEAST_SHARE) for each in zip(*scored.values(), strict=True)]
    return {
        index: _normalised([share / mean for share, mean in zip(shares, prior, strict=True)])
        for index, shares in scored.items()
    }


def _failed(index: int, error: Exception) -> Shares:
    shares = Shares()
    shares.error = reason_of(error)
    logger.warning("classify has no labels for prompt %d. %s", index + 1, shares.error)
    return shares
