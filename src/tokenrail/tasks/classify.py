"""`classify` and `score`: how likely each label is as the answer to the caller's own prompt."""

import math
from collections.abc import Mapping
from typing import Any

from tokenrail.chat.messages import is_chat
from tokenrail.errors import RequestError
from tokenrail.tasks.driver import Call, Task
from tokenrail.tasks.inputs import listed, without_thinking
from tokenrail.types.constraints import Choice
from tokenrail.types.query import Query, Scoring

_LEAST_SHARE = 1e-30


def shares_of(query: Query) -> Task[dict[str, float]]:
    """Each label's share of the labels' likelihood, for a query whose goal is a `Scoring`."""
    assert isinstance(query.goal, Scoring)
    ((output,),) = (result.outputs for result in (yield [query]))
    if output.error:
        raise RequestError(f"A label could not be scored: {output.error}.")
    best = max(output.value)
    weights = [math.exp(score - best) for score in output.value]
    return _normalised(dict(zip(query.goal.labels, weights, strict=True)))


def corrected(shares: dict[str, float], prior: Mapping[str, float]) -> dict[str, float]:
    """The shares with the model's liking of each label divided out."""
    return _normalised({k: share / max(prior[k], _LEAST_SHARE) for k, share in shares.items()})


def _normalised(weights: dict[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}


def _query(prompt: Any, goal: Scoring, template_options: Any) -> Query:
    return Query(prompt, is_chat(prompt), chat_template_kwargs=template_options, goal=goal)


def _choice(labels: Any) -> Choice:
    choice = Choice(labels)
    if "" in choice.values:
        raise RequestError("labels has an empty string, which has no tokens to score. Remove it.")
    return choice


def score(prompt: Any, labels: Any, template_options: Any) -> Task[dict[Any, float]]:
    """Score each label's own tokens, whatever may follow them."""
    choice = _choice(labels)
    goal = Scoring(choice.values, is_whole_answer=False)
    shares = yield from shares_of(_query(prompt, goal, template_options))
    return {choice.value_of(label): share for label, share in shares.items()}


def classify(
    given: Any, labels: Any, calibrate: Any, template_options: Any
) -> Call[list[dict[Any, float]]]:
    """Score each label as the whole answer to each prompt."""
    choice, prompts = _choice(labels), listed(given, "prompts")
    if is_chat(prompts) or (prompts and type(prompts[0]) is int):
        prompts = [prompts]
    if calibrate is True and len(prompts) == 1:
        raise RequestError(
            "calibrate=True takes the prior from the mean of many prompts, and there is one. Give "
            "calibrate the same prompt with no content, such as 'N/A' in place of the text."
        )
    neutral = [] if calibrate is None or isinstance(calibrate, bool) else [calibrate]
    goal, options = Scoring(choice.values), without_thinking(template_options)
    outcomes = yield [shares_of(_query(prompt, goal, options)) for prompt in [*prompts, *neutral]]
    every = [outcome.unwrap() for outcome in outcomes]
    # A prior needs no scale, so the sum serves as the mean.
    sources = [every.pop()] if neutral else every if calibrate else []
    if sources:
        prior = {label: sum(shares[label] for shares in sources) for label in choice.values}
        every = [corrected(shares, prior) for shares in every]
    return [{choice.value_of(label): share for label, share in each.items()} for each in every]
