"""The engine's requests for a `Scoring`: one for each way to spell each label."""

import math
from typing import Any

from tokenrail.models.local.requests import RequestBuilder
from tokenrail.models.local.rounds import Rounds
from tokenrail.types.query import Scoring
from tokenrail.types.results import Output


def score_labels(
    builder: RequestBuilder, goal: Scoring, prompt: list[int], gaps: list[str]
) -> Rounds:
    """Find the log of each label's likelihood after `prompt` and one of `gaps`."""
    spellings = [
        (label, gap + spelling)
        for label in goal.labels
        for spelling in (_spellings(label, goal.labels) if goal.is_whole_answer else [label])
        for gap in gaps
    ]
    outputs = yield [builder.of_label(prompt, text, goal.is_whole_answer) for _, text in spellings]
    scores: dict[str, list[float]] = {label: [] for label in goal.labels}
    for (label, _), output in zip(spellings, outputs, strict=True):
        scores[label].append(_score(output, goal.is_whole_answer))
    return Output("", [], "stop", value=[_log_of_sum(each) for each in scores.values()])


def _spellings(label: str, labels: tuple[str, ...]) -> list[str]:
    """The label, and it with a capital, which is how a model begins its answer."""
    capitalised = label[:1].upper() + label[1:]
    return [label] if capitalised in labels else [label, capitalised]


def _score(output: Output[Any], has_end: bool) -> float:
    entries = output.logprobs or []
    total = sum(entry.logprob for entry in entries)
    # The last entry's mask allows just the tokens that end a label, so this leaves their mass.
    return total - entries[-1].constrained_logprob if has_end else total


def _log_of_sum(logs: list[float]) -> float:
    best = max(logs)
    return best + math.log(sum(math.exp(each - best) for each in logs))
