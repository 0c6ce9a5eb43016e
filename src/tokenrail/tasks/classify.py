"""`classify`: how likely each label is as the whole answer to each prompt."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenrail.chat.messages import is_chat
from tokenrail.engine.request import Request
from tokenrail.errors import RequestError
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.tasks.generate import Steps, without_thinking
from tokenrail.types.constraints import Choice
from tokenrail.types.results import Output, Result

_LEAST_SHARE = 1e-30


class Scoring:
    """The requests for one prompt: one for each way to spell each label."""

    def __init__(self, requests: RequestBuilder, prompt: Any, labels: Choice, options: Any) -> None:
        if "" in labels.values:
            raise RequestError("labels has an empty string, which has no tokens. Remove it.")
        if is_chat(prompt):
            ids, gaps = requests.encode_chat(prompt, None, without_thinking(options)), [""]
            if requests.opens_reasoning(ids):
                raise RequestError(
                    "The chat template has the model reason first, so no label can be scored. "
                    "Turn that off in chat_template_kwargs, or use chat with a Choice."
                )
            ids = requests.up_to_answer(ids)
        elif isinstance(prompt, str) and prompt.endswith(" ") and prompt[:-1]:
            # A tokenizer joins that space to the label.
            ids, gaps = requests.encode(prompt[:-1]), [" "]
        else:
            ids, gaps = requests.encode(prompt), ["", " "]
        self._labels = [
            (label, gap + spelling)
            for label in labels.values
            for spelling in _spellings(label, labels.values)
            for gap in gaps
        ]
        self.requests: list[Request] = [
            requests.of_label(ids, spelling, has_end=True) for _, spelling in self._labels
        ]

    def shares(self, results: Iterator[Result]) -> dict[str, float]:
        """It takes its own results from `results`."""
        outputs = [result.outputs[0] for result in itertools.islice(results, len(self.requests))]
        if error := next((output.error for output in outputs if output.error), None):
            raise RequestError(f"A label could not be scored: {error}.")
        scores = list(map(_score, outputs))
        weights = dict.fromkeys((label for label, _ in self._labels), 0.0)
        for (label, _), score in zip(self._labels, scores, strict=True):
            weights[label] += math.exp(score - max(scores))
        return _normalised(weights)


def _spellings(label: str, labels: tuple[str, ...]) -> list[str]:
    """A model begins its answer with a capital, whatever the label does."""
    capitalised = label[:1].upper() + label[1:]
    return [label] if capitalised in labels else [label, capitalised]


def _score(output: Output) -> float:
    *own, end = output.logprobs or []
    # The last entry's mask allows just the tokens that end a label, so this is their mass.
    return sum(entry.logprob for entry in own) + end.logprob - end.constrained_logprob


def _normalised(weights: dict[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}


def corrected(shares: dict[str, float], prior: Mapping[str, float]) -> dict[str, float]:
    return _normalised({k: share / max(prior[k], _LEAST_SHARE) for k, share in shares.items()})


def classify(
    requests: RequestBuilder, given: Any, labels: Any, calibrate: Any, options: Any
) -> Steps:
    choice, prompts = Choice(labels), _as_list(given)
    if calibrate is True and len(prompts) == 1:
        raise RequestError(
            "calibrate=True takes the prior from the mean of many prompts, and there is one. Give "
            "calibrate the same prompt with no content, such as 'N/A' in place of the text."
        )
    neutral = [] if calibrate is None or isinstance(calibrate, bool) else [calibrate]
    scorings = [Scoring(requests, prompt, choice, options) for prompt in [*prompts, *neutral]]
    results = iter((yield [request for scoring in scorings for request in scoring.requests]))
    every = [scoring.shares(results) for scoring in scorings]
    # A prior needs no scale, so the sum serves as the mean.
    sources = [every.pop()] if neutral else every if calibrate else []
    if sources:
        prior = {label: sum(shares[label] for shares in sources) for label in choice.values}
        every = [corrected(shares, prior) for shares in every]
    return [{choice.value_of(label): share for label, share in each.items()} for each in every]


def _as_list(given: Any) -> list[Any]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    prompts = list(given)
    return [prompts] if is_chat(prompts) or any(type(p) is int for p in prompts[:1]) else prompts
