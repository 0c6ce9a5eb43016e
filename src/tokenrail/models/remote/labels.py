"""Score labels with a model that can only write: it picks one, and the others are estimated."""

import dataclasses
import math
from typing import Any

from tokenrail.errors import RequestError
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.written import Token, Written
from tokenrail.types.constraints import Choice
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Output
from tokenrail.types.sampling import SamplingParams


class LabelChoice:
    """`question` asks for one of a goal's labels."""

    def __init__(self, query: Query, goal: Scoring) -> None:
        if query.beginning:
            raise RequestError("This model cannot score labels after a beginning. Remove that.")
        self._labels, self._spellings = goal.labels, _spellings(goal, query.is_chat)
        asked = dataclasses.replace(
            query,
            constraint=Choice(self._spellings),
            sampling=SamplingParams(temperature=0, logprobs=0),
            is_from_task=True,
            goal=None,
        )
        self.question = Question.of(asked)

    def scores(self, output: Output[Any], written: Written) -> Output[Any]:
        """The goal's output, from the answer to `question`."""
        if not output.valid:
            return Output("", [], "error", error=f"the model gave no label: {output.error}")
        tokens = dataclasses.replace(written, text=output.text).tokens_of_text()
        if tokens == list(written.tokens[: len(tokens)]):
            # The stop token may have competed with a longer label.
            tokens += written.tokens[len(tokens) :][:1]
        masses = self._masses(self._spellings[output.text], tokens)
        scores = [math.log(masses[label]) if masses[label] else -math.inf for label in self._labels]
        return Output("", [], "stop", value=scores)

    def _masses(self, answer: str, tokens: list[Token]) -> dict[str, float]:
        """Each label's likelihood up to the token at which it leaves the answer.

        With no logprobs, the answer has all of it.
        """
        masses, reached = dict.fromkeys(self._labels, 0.0), 1.0
        # What remains of each spelling that the answer still follows.
        rests = [(text.encode(), label) for text, label in self._spellings.items()]
        for token in tokens:
            rivals = {label for _, label in rests} - {answer}
            if not (rivals and token.top and reached * math.exp(token.logprob) > 0):
                break
            listed = [each for each in token.top if each.data != token.data and each.logprob <= 0]
            for other in listed:
                led_to = {
                    label for rest, label in rests if other.data and rest.startswith(other.data)
                }
                for label in led_to:
                    masses[label] += reached * math.exp(other.logprob) / len(led_to)
            size = len(token.data)
            rests = [(r[size:], label) for r, label in rests if size and r.startswith(token.data)]
            # A label that no listed token leads to is less likely than any of those.
            unlisted = [each for each in rivals - {label for _, label in rests} if not masses[each]]
            least = reached * math.exp(min(each.logprob for each in [token, *listed]))
            masses |= dict.fromkeys(unlisted, least / (len(unlisted) + 1))
            reached *= math.exp(token.logprob)
        masses[answer] += reached
        return masses


def _spellings(goal: Scoring, is_chat: bool) -> dict[str, str]:
    """Each text that stands for a label, and that label."""
    spellings = {label: label for label in goal.labels}
    if goal.is_whole_answer:
        # A model begins its answer with a capital, and the next word of a text with a space.
        for label in goal.labels:
            spellings.setdefault(label[:1].upper() + label[1:], label)
        for text, label in () if is_chat else list(spellings.items()):
            spellings.setdefault(f" {text}", label)
    return spellings
